"""Random numbers that are a function of what they are for, not of what was drawn before."""

import math
from collections.abc import Callable
from functools import cached_property

import numpy as np
from numpy.typing import ArrayLike, NDArray

from shardmill.store.hashing import hash_labels, scramble, unit_floats

# Up to this many numbers a sample cost less than the calls that draw them, so batches planned together share those.
_FEW_NUMBERS = 8


class Draws:
    """Random numbers for each sample of a batch, as NumPy arrays of shape (batch, *shape).

    They depend on seed, epoch, the sample's key, the step and `label` alone, so a label gives the
    same numbers each time: use one for each purpose. A longer first axis of `shape` extends a
    sample's numbers without changing them.
    """

    def __init__(self, sample_seeds: Callable[[], NDArray[np.uint64]], scope: str = "") -> None:
        self._source = _Source(sample_seeds)
        self._rows = slice(None)
        self._scope = scope

    def _within(self, scope: str) -> "Draws":
        return self._derived(self._rows, scope)

    def _between(self, start: int, stop: int) -> "Draws":
        first = self._rows.start or 0
        return self._derived(slice(first + start, first + stop), self._scope)

    def _derived(self, rows: slice, scope: str) -> "Draws":
        draws = Draws.__new__(Draws)
        draws._source, draws._rows, draws._scope = self._source, rows, scope
        return draws

    def uniform(
        self, label: str, low: ArrayLike = 0.0, high: ArrayLike = 1.0, *, shape: int | tuple[int, ...] = ()
    ) -> NDArray[np.float64]:
        """Return numbers in [low, high). The bounds broadcast against the result."""
        drawn: NDArray[np.float64] = self._units(label, shape) * np.subtract(high, low) + np.asarray(low)
        return drawn

    def integers(
        self, label: str, low: ArrayLike, high: ArrayLike, *, shape: int | tuple[int, ...] = ()
    ) -> NDArray[np.int64]:
        """Return whole numbers from `low` up to, but without, `high`."""
        steps: NDArray[np.int64] = (self._units(label, shape) * np.subtract(high, low)).astype(np.int64)
        return steps + np.asarray(low, np.int64)

    def chance(self, label: str, probability: ArrayLike, *, shape: int | tuple[int, ...] = ()) -> NDArray[np.bool_]:
        """Return True with this probability."""
        return np.less(self._units(label, shape), probability)

    def _units(self, label: str, shape: int | tuple[int, ...]) -> NDArray[np.float64]:
        shape = (shape,) if isinstance(shape, int) else shape
        units = self._source.units(self._scope, label, math.prod(shape), self._rows)
        return units.reshape(len(units), *shape)

    def normal(self, label: str, *, shape: int | tuple[int, ...] = ()) -> NDArray[np.float64]:
        """Return numbers from the standard normal distribution."""
        radius = np.sqrt(-2 * np.log1p(-self.uniform(f"{label}/radius", shape=shape)))
        drawn: NDArray[np.float64] = radius * np.cos(self.uniform(f"{label}/angle", 0, 2 * np.pi, shape=shape))
        return drawn


class _Source:
    """The numbers of all samples that were planned together."""

    def __init__(self, sample_seeds: Callable[[], NDArray[np.uint64]]) -> None:
        # A function, so that a batch that draws nothing does not hash its keys.
        self._make_seeds = sample_seeds
        self._drawn: dict[tuple[str, str, int], NDArray[np.float64]] = {}

    @cached_property
    def _seeds(self) -> NDArray[np.uint64]:
        return self._make_seeds()

    def units(self, scope: str, label: str, count: int, rows: slice) -> NDArray[np.float64]:
        """Return `count` numbers in [0, 1) for each of these samples. The caller must not change them."""
        if count > _FEW_NUMBERS:
            return _units(self._seeds[rows], scope, label, count)
        if (scope, label, count) not in self._drawn:
            self._drawn[scope, label, count] = _units(self._seeds, scope, label, count)
        return self._drawn[scope, label, count][rows]


def _units(seeds: NDArray[np.uint64], scope: str, label: str, count: int) -> NDArray[np.float64]:
    return unit_floats(scramble(np.arange(count), scramble(seeds, hash_labels(scope, label))[:, None]))
