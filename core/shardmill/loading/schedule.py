"""Dealing an epoch's slots out to steps and ranks. Every rank works out the same schedule alone."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from shardmill.loading.order import permutation
from shardmill.store.hashing import hash_labels, scramble, unit_floats

# Sorting more batches together pads less, but mixes less.
_BATCHES_SORTED = 100
# Lengths this close change places from epoch to epoch, so that a small corpus gets new batches too.
_LENGTH_JITTER = 0.03


class Batching(NamedTuple):
    """How slots are dealt. A resumed epoch may change any of this."""

    world_size: int
    batch_size: int | None
    max_frames: int | None
    by_length: str | None
    sort: bool
    drop_last: bool
    equal_steps: bool


@dataclass(frozen=True)
class Schedule:
    """At step s, rank r takes `slots[starts[s, r] : stops[s, r]]`, then repeats up to `min_size` samples."""

    slots: NDArray[np.int64]
    starts: NDArray[np.int64]
    stops: NDArray[np.int64]
    min_size: int
    repeats_last: bool

    def steps(self, rank: int) -> int:
        return len(self.starts) if self.min_size else int((self.stops[:, rank] > self.starts[:, rank]).sum())

    def batches(self, steps: range, rank: int) -> tuple[NDArray[np.int64], NDArray[np.bool_], list[int]]:
        """Return the slots of these steps end to end, which of them are repeats, and the batches' bounds."""
        starts, stops = (edges[steps.start : steps.stop, rank].tolist() for edges in (self.starts, self.stops))
        pieces, repeats, bounds = [], [], [0]
        for start, stop in zip(starts, stops, strict=True):
            pieces.append(self.slots[start:stop])
            bounds.append(bounds[-1] + max(stop - start, self.min_size))
            if (missing := self.min_size - (stop - start)) > 0:
                places = np.full(missing, -1) if self.repeats_last else np.arange(missing) + rank * self.min_size
                pieces.append(self.slots.take(places, mode="wrap"))
                repeats.append(slice(bounds[-1] - missing, bounds[-1]))
        is_repeat = np.zeros(bounds[-1], bool)
        for repeat in repeats:
            is_repeat[repeat] = True
        return np.concatenate(pieces), is_repeat, bounds

    def left_after(self, steps: int) -> NDArray[np.int64]:
        """Return the slots that no rank has had in the first `steps`, in order."""
        edges = np.zeros(len(self.slots) + 1, np.int8)
        np.add.at(edges, self.starts[:steps].reshape(-1), 1)
        np.add.at(edges, self.stops[:steps].reshape(-1), -1)
        left: NDArray[np.int64] = self.slots[edges[:-1].cumsum(dtype=np.int8) == 0]
        return left


def by_count(slots: NDArray[np.int64], batching: Batching, *, shuffled: bool) -> Schedule:
    """Shuffled, the ranks take turns along the order; unshuffled, each reads one block of it."""
    world, size = batching.world_size, batching.batch_size or 1
    steps = len(slots) // (world * size) if batching.drop_last else -(-len(slots) // (world * size))
    firsts = np.arange(steps * world) * size
    starts = firsts.reshape(steps, world) if shuffled else firsts.reshape(world, steps).T
    min_size = size if world > 1 and batching.equal_steps else 0
    return Schedule(slots, starts.clip(max=len(slots)), (starts + size).clip(max=len(slots)), min_size, not shuffled)


def by_length(slots: NDArray[np.int64], lengths: NDArray[np.int64], batching: Batching, seed: int | None) -> Schedule:
    """Make batches of similar length, or within a budget of frames. `lengths[i]` is that of `slots[i]`.

    Without a `seed` nothing is shuffled. The ranks of one step get neighbouring batches, so that
    none waits long for another.
    """
    world, size, budget = batching.world_size, batching.batch_size, batching.max_frames
    dropped = slots[:0]
    if batching.drop_last and size and not budget:
        # Before sorting, or the longest samples would be the ones dropped.
        whole = len(slots) // (world * size) * world * size
        slots, lengths, dropped = slots[:whole], lengths[:whole], slots[whole:]
    typical = max(1, budget * len(slots) // max(1, int(lengths.sum()))) if budget else size or 1
    pool = min(typical, size or typical) * world * _BATCHES_SORTED
    if batching.sort:
        noise = 0 if seed is None else _LENGTH_JITTER * unit_floats(scramble(slots, seed))
        order = np.lexsort((lengths * (1 + noise), np.arange(len(slots)) // pool))
        slots, lengths = slots[order], lengths[order]
    bounds = _budget_bounds(lengths, budget, size) if budget else [*range(0, len(slots), size or 1), len(slots)]
    batches = len(bounds) - 1
    full_steps = batches // world
    steps = full_steps if batching.drop_last else -(-batches // world)
    edges = np.array(bounds + [len(slots)] * world, np.int64)
    numbers = np.arange(steps * world).reshape(steps, world)
    if batching.sort and seed is not None:
        if batching.drop_last:
            # Any neighbours but always the last, which hold the longest samples.
            numbers[hash_labels(seed, "dropped") % (steps + 1) :] += batches % world
        # Only within a pool, which keeps the reads of a block shuffle together.
        ranks = permutation(full_steps, hash_labels(seed, "steps"))
        numbers[:full_steps] = numbers[np.lexsort((ranks, edges[numbers[:full_steps, 0]] // pool))]
    # What was dropped stays among the slots, because a resume with other batches may have room for it.
    return Schedule(np.append(slots, dropped), edges[numbers], edges[numbers + 1], int(batching.equal_steps), True)


def _budget_bounds(lengths: NDArray[np.int64], budget: int, most: int | None) -> list[int]:
    """Add samples while count * longest <= budget. One that exceeds it alone is a batch of its own."""
    bounds = [0]
    while (start := bounds[-1]) < len(lengths):
        room = min(budget // max(1, int(lengths[start])), most or budget)
        longest = np.maximum.accumulate(lengths[start : start + room])
        bounds.append(start + max(1, int((longest * np.arange(1, len(longest) + 1) <= budget).sum())))
    return bounds
