"""Drawing the masks of a batch. An utterance's masks depend on no other's.

It has a dozen spans or so: too few for NumPy to be faster than plain Python.
"""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

from shardmill.loading.draws import Draws

ZERO_BELOW, REPLACE_BELOW = 0.8, 0.9


class Spans(NamedTuple):
    """One utterance's spans. `dice` says whether they are zeroed, replaced by those at `sources`, or left."""

    width: int
    starts: Sequence[int]
    dice: float
    sources: Sequence[int]


class Frames(NamedTuple):
    """Frames of a padded batch, numbered through all its utterances."""

    labelled: list[int]
    zeroed: list[int]
    source_of: dict[int, int]


def span_count(length: int, proportion: float, width: int) -> int:
    return round(length * proportion / width)


def draw_spans(
    draws: Draws, lengths: Sequence[int], proportion: float, least: int, most: int, bucket_ratio: float | None
) -> list[Spans]:
    """With a `bucket_ratio`, spans start on a grid that many widths apart; without, anywhere."""
    numbers = draws.uniform("spans", shape=3 + 2 * span_count(max(lengths), proportion, least)).tolist()
    drawn = []
    for length, (for_width, for_offset, dice, *for_places) in zip(lengths, numbers, strict=True):
        width = least + int(for_width * (most - least + 1))
        anywhere = allowed = range(max(length - width, 1))
        if bucket_ratio is not None:
            offset = int(for_offset * min(width + 1, len(anywhere)))
            allowed = anywhere[offset :: max(round(width * bucket_ratio), 1)]
        count = min(span_count(length, proportion, width), len(allowed))
        sources = _distinct(anywhere, for_places[1 : 2 * count : 2]) if ZERO_BELOW <= dice < REPLACE_BELOW else []
        drawn.append(Spans(width, _distinct(allowed, for_places[: 2 * count : 2]), dice, sources))
    return drawn


def frames_of(spans: Iterable[Spans], lengths: Iterable[int], padded_length: int) -> Frames:
    frames = Frames([], [], {})
    for row, ((width, starts, dice, sources), length) in enumerate(zip(spans, lengths, strict=True)):
        # A span that is longer than its utterance starts at 0.
        chosen, replacements = (_expanded(one, row * padded_length, min(width, length)) for one in (starts, sources))
        frames.labelled.extend(chosen)
        if dice < ZERO_BELOW:
            frames.zeroed.extend(chosen)
        elif dice < REPLACE_BELOW:
            frames.source_of.update(zip(chosen, replacements, strict=True))
    return frames


def draw_bands(draws: Draws, columns: int, proportion: float) -> list[slice]:
    """Return each utterance's band of columns."""
    bands = []
    for for_width, for_start in draws.uniform("band", shape=2).tolist():
        width = int(for_width * (int(columns * proportion) + 1))
        start = int(for_start * (columns - width))
        bands.append(slice(start, start + width))
    return bands


def _distinct(choices: range, numbers: Iterable[float]) -> list[int]:
    """Return a different choice for each number in [0, 1): the first steps of a Fisher-Yates shuffle."""
    moved: dict[int, int] = {}
    drawn = []
    for step, number in enumerate(numbers):
        pick = step + int(number * (len(choices) - step))
        drawn.append(choices[moved.get(pick, pick)])
        moved[pick] = moved.get(step, step)
    return drawn


def _expanded(starts: Iterable[int], first_frame: int, width: int) -> list[int]:
    frames: list[int] = []
    for start in starts:
        frames += range(first_frame + start, first_frame + start + width)
    return frames
