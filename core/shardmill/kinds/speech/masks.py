"""Drawing the masks of a batch, in NumPy. Each row is one utterance, and depends on no other."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from shardmill.loading.draws import Draws

Integers = NDArray[np.int64]

ZERO_BELOW, REPLACE_BELOW = 0.8, 0.9


class Spans(NamedTuple):
    """Each utterance has `counts` spans of `widths` frames, at the first of its `starts`.

    Its `dice` says whether they are zeroed, replaced by the spans at `sources`, or left.
    """

    widths: Integers
    counts: Integers
    starts: Integers
    dice: NDArray[np.float64]
    sources: Integers


class Frames(NamedTuple):
    """Frames of a padded batch, numbered through all its utterances."""

    labelled: Integers
    zeroed: Integers
    replaced: Integers
    replacements: Integers


def span_counts(lengths: Integers, proportion: float, widths: Integers | int) -> Integers:
    counts: Integers = np.rint(lengths * proportion / widths).astype(np.int64)
    return counts


def draw_spans(
    draws: Draws, lengths: Integers, proportion: float, least: int, most: int, bucket_ratio: float | None
) -> Spans:
    """With a `bucket_ratio`, spans start on a grid that many widths apart; without, anywhere."""
    widths = draws.integers("width", least, most + 1)
    last_start = np.maximum(lengths - widths - 1, 0)
    offsets, spacing = np.zeros_like(widths), np.ones_like(widths)
    if bucket_ratio is not None:
        offsets = draws.integers("offset", 0, np.minimum(widths, last_start) + 1)
        spacing = np.maximum(np.rint(widths * bucket_ratio).astype(np.int64), 1)
    choices = (last_start - offsets) // spacing + 1
    counts = np.minimum(span_counts(lengths, proportion, widths), choices)
    starts = offsets[:, None] + spacing[:, None] * _distinct(draws, "starts", choices, counts)
    dice = draws.uniform("dice")
    return Spans(widths, counts, starts, dice, _distinct(draws, "sources", last_start + 1, counts * _replaces(dice)))


def frames_of(spans: Spans, lengths: Integers, padded_length: int) -> Frames:
    steps = np.arange(spans.widths.max())
    places = spans.starts[:, :, None] + steps
    real = (
        (np.arange(places.shape[1]) < spans.counts[:, None])[:, :, None]
        & (steps < spans.widths[:, None, None])
        & (places < lengths[:, None, None])
    )
    rows, numbers, offsets = np.nonzero(real)
    labelled = places[real] + rows * padded_length
    # Backwards, because where spans overlap the later one wins, and `unique` finds the first.
    chosen = np.flatnonzero(_replaces(spans.dice)[rows])[::-1]
    replaced, firsts = np.unique(labelled[chosen], return_index=True)
    chosen = chosen[firsts]
    replacements = spans.sources[rows[chosen], numbers[chosen]] + offsets[chosen] + rows[chosen] * padded_length
    return Frames(labelled, labelled[spans.dice[rows] < ZERO_BELOW], replaced, replacements)


def draw_bands(draws: Draws, columns: int, proportion: float) -> tuple[Integers, Integers]:
    """Return the [start, stop) of each utterance's band of columns."""
    widths = draws.integers("width", 0, int(columns * proportion) + 1)
    starts = draws.integers("start", 0, np.maximum(columns - widths, 1))
    return starts, starts + widths


def _replaces(dice: NDArray[np.float64]) -> NDArray[np.bool_]:
    return (dice >= ZERO_BELOW) & (dice < REPLACE_BELOW)


def _distinct(draws: Draws, label: str, choices: Integers, counts: Integers) -> Integers:
    """Return rows that begin with `counts` different numbers below `choices`, in random order.

    These are the first steps of a Fisher-Yates shuffle, so the work grows with the spans, not the frames.
    """
    steps = np.arange(counts.max())
    picks = draws.integers(label, steps, np.maximum(choices[:, None], steps + 1), shape=len(steps))
    for row in np.flatnonzero(counts > 1).tolist():
        moved: dict[int, int] = {}
        drawn = []
        for step, pick in enumerate(picks[row, : counts[row]].tolist()):
            drawn.append(moved.get(pick, pick))
            moved[pick] = moved.get(step, step)
        picks[row, : len(drawn)] = drawn
    return picks
