"""Random numbers that are a function of what they are for, not of what was drawn before."""

import math
from collections.abc import Callable

import numpy as np
from numpy.typing import ArrayLike, NDArray

from shardmill.store.hashing import hash_labels, scramble, unit_floats


class Draws:
    """Random numbers for each sample of a batch, as NumPy arrays of shape (batch, *shape).

    They depend on seed, epoch, the sample's key, the step and `label` alone, so a label gives the
    same numbers each time: use one for each purpose. A longer first axis of `shape` extends a
    sample's numbers without changing them.
    """

    def __init__(self, sample_seeds: Callable[[], NDArray[np.uint64]], scope: str = "") -> None:
        # A function, so that a batch that draws nothing does not hash its keys.
        self._make_seeds = sample_seeds
        self._seeds: NDArray[np.uint64] | None = None
        self._scope = scope

    def _sample_seeds(self) -> NDArray[np.uint64]:
        if self._seeds is None:
            self._seeds = self._make_seeds()
        return self._seeds

    def _within(self, scope: str) -> "Draws":
        return Draws(self._sample_seeds, scope)

    def _between(self, start: int, stop: int) -> "Draws":
        return Draws(lambda: self._sample_seeds()[start:stop])

    def uniform(
        self, label: str, low: ArrayLike = 0.0, high: ArrayLike = 1.0, *, shape: int | tuple[int, ...] = ()
    ) -> NDArray[np.float64]:
        """Return numbers in [low, high). The bounds broadcast against the result."""
        shape = (shape,) if isinstance(shape, int) else shape
        seeds = scramble(self._sample_seeds(), hash_labels(self._scope, label))
        unit = unit_floats(scramble(np.arange(math.prod(shape)), seeds[:, None])).reshape(len(seeds), *shape)
        drawn: NDArray[np.float64] = unit * np.subtract(high, low) + np.asarray(low)
        return drawn

    def integers(
        self, label: str, low: ArrayLike, high: ArrayLike, *, shape: int | tuple[int, ...] = ()
    ) -> NDArray[np.int64]:
        """Return whole numbers from `low` up to, but without, `high`."""
        steps = self.uniform(label, 0, np.subtract(high, low), shape=shape).astype(np.int64)
        return steps + np.asarray(low, np.int64)

    def chance(self, label: str, probability: ArrayLike, *, shape: int | tuple[int, ...] = ()) -> NDArray[np.bool_]:
        """Return True with this probability."""
        return np.less(self.uniform(label, shape=shape), probability)

    def normal(self, label: str, *, shape: int | tuple[int, ...] = ()) -> NDArray[np.float64]:
        """Return numbers from the standard normal distribution."""
        radius = np.sqrt(-2 * np.log1p(-self.uniform(f"{label}/radius", shape=shape)))
        drawn: NDArray[np.float64] = radius * np.cos(self.uniform(f"{label}/angle", 0, 2 * np.pi, shape=shape))
        return drawn
