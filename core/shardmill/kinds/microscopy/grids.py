"""The patch grid: where patches lie, how they are numbered, and cutting one that leaves its frame."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from shardmill.errors import DataError
from shardmill.kinds.microscopy.settings import PadMode, Tiling


@dataclass(frozen=True)
class Grid:
    """Methods work on any array of axis lengths, such as (frames, 2) for heights and widths."""

    patch: int
    step: int
    tiling: Tiling

    @property
    def margin(self) -> int:
        return (self.patch - self.step) // 2

    def counts(self, lengths: NDArray[np.int64]) -> NDArray[np.int64]:
        if self.tiling == "pad":
            return -(-lengths // self.step)
        inner = lengths - 2 * self.margin
        return inner // self.step if self.tiling == "trim" else -(-inner // self.step)

    def starts(self, numbers: NDArray[np.int64], lengths: NDArray[np.int64]) -> NDArray[np.int64]:
        if self.tiling == "pad":
            return numbers * self.step - self.margin
        return np.minimum(numbers * self.step, lengths - self.patch)

    def cells(
        self, starts: NDArray[np.int64], lengths: NDArray[np.int64]
    ) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
        """Return the first pixel that each patch writes when stitched, and the one after its last."""
        firsts, ends = starts + self.margin, np.minimum(starts + self.margin + self.step, lengths)
        if self.tiling == "shift":
            return np.where(starts == 0, 0, firsts), np.where(starts + self.patch == lengths, lengths, ends)
        return firsts, ends


class Numbering:
    """The patches of frames with these (height, width) sizes, numbered row by row and frame by frame."""

    def __init__(self, grid: Grid, sizes: NDArray[np.int64], frame_name: Callable[[int], str]) -> None:
        if grid.tiling != "pad":
            check_fit(sizes, grid.patch, frame_name, "Choose a smaller patch, or the tiling pad.")
        self.grid, self.sizes = grid, sizes
        self._counts = grid.counts(sizes)
        self.firsts = np.concatenate([[0], self._counts.prod(axis=1).cumsum()])

    def __len__(self) -> int:
        return int(self.firsts[-1])

    def frames(self, numbers: NDArray[np.int64]) -> NDArray[np.int64]:
        return self.firsts.searchsorted(numbers, "right") - 1

    def corners(self, numbers: NDArray[np.int64]) -> NDArray[np.int64]:
        """Return (y, x) of each patch within its frame."""
        frames = self.frames(numbers)
        places = np.stack(np.divmod(numbers - self.firsts[frames], self._counts[frames, 1]), axis=1)
        return self.grid.starts(places, self.sizes[frames])


def check_fit(sizes: NDArray[np.int64], patch: int, frame_name: Callable[[int], str], advice: str) -> None:
    if (small := np.flatnonzero(sizes.min(axis=1) < patch)).size:
        height, width = sizes[small[0]]
        raise DataError(f"{frame_name(int(small[0]))} is {height} x {width}, smaller than a patch of {patch}. {advice}")


def piece_inside(image: NDArray[Any], y: int, x: int, patch: int) -> NDArray[Any]:
    """Return the part of a patch that lies within the last two axes of `image`."""
    return image[..., max(y, 0) : y + patch, max(x, 0) : x + patch]


def padded(piece: NDArray[Any], y: int, x: int, patch: int, mode: PadMode) -> NDArray[Any]:
    """Fill up what `piece_inside` gave. The piece is padded, not the frame, so reflections stay within it."""
    height, width = piece.shape[-2:]
    if height == width == patch:
        return piece
    above, left = max(-y, 0), max(-x, 0)
    widths = [(0, 0)] * (piece.ndim - 2) + [(above, patch - above - height), (left, patch - left - width)]
    return np.pad(piece, widths, mode)
