"""A stored array with named axes, read as frames of (C, H, W)."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from shardmill.errors import DataError

Index: TypeAlias = tuple[int | slice, ...]

MAX_FRAME_BYTES = 16 * 2**30
_WITHIN_FRAME = "CSYX"
# tifffile's letters for an axis that the file does not name.
_UNNAMED = "QI"
_NARROW = 8


@dataclass(frozen=True)
class Stack:
    """`read(index)` returns part of the array, and holds no more than that part in memory."""

    path: str
    axes: str
    shape: tuple[int, ...]
    dtype: np.dtype[Any]
    read: Callable[[Index], NDArray[Any]]

    def __post_init__(self) -> None:
        if self.dtype.kind not in "buif" or self.dtype.itemsize > 8:
            raise DataError(f"{self.path}: holds {self.dtype} values. Save intensities as integers or floats.")
        if not {"Y", "X"} <= set(self.axes):
            raise DataError(f"{self.path}: its axes {self.axes} lack Y or X. Name them with --axes.")
        if 0 in self.shape:
            raise DataError(f"{self.path}: its shape {self.shape} holds no pixel. Leave the file out.")
        if math.prod(self.nchw[1:]) * self.dtype.itemsize > MAX_FRAME_BYTES:
            raise DataError(
                f"{self.path}: a frame of {self.nchw[1:]} is above the limit of 16 GiB. "
                "Check --axes, or save it as smaller tiles."
            )

    @property
    def nchw(self) -> tuple[int, int, int, int]:
        channels, height, width = (
            math.prod(size for axis, size in zip(self.axes, self.shape, strict=True) if axis in wanted)
            for wanted in ("CS", "Y", "X")
        )
        return math.prod(self.shape) // (channels * height * width), channels, height, width

    @property
    def may_hide_channels(self) -> bool:
        """Whether this looks like an (N, C, H, W) or (H, W, C) array that was saved without naming its axes."""
        unnamed = [size for axis, size in zip(self.axes, self.shape, strict=True) if axis in _UNNAMED and size > 1]
        _, channels, _, width = self.nchw
        return channels == 1 and len(unnamed) > (0 if width <= _NARROW else 1)

    def frames(self) -> Iterator[NDArray[Any]]:
        """Yield each frame as a fresh array in native byte order."""
        within = [axis for axis in self.axes if axis in _WITHIN_FRAME]
        order = [within.index(axis) for axis in _WITHIN_FRAME if axis in within]
        dtype = np.dtype(np.uint8) if self.dtype.kind == "b" else self.dtype.newbyteorder("=")
        counts = [1 if axis in within else size for axis, size in zip(self.axes, self.shape, strict=True)]
        for place in np.ndindex(*counts):
            index = tuple(slice(None) if axis in within else at for axis, at in zip(self.axes, place, strict=True))
            yield np.array(self.read(index).transpose(order), dtype, order="C").reshape(self.nchw[1:])


def fit_axes(path: str, axes: str, *shapes: tuple[int, ...]) -> tuple[int, ...]:
    """Return the first of an array's equivalent shapes that has a size for each of the user's axes."""
    for shape in (*shapes, tuple(size for size in shapes[0] if size > 1)):
        if len(shape) == len(axes):
            return shape
    raise DataError(
        f"{path}: has the shape {shapes[0]}, which --axes {axes} does not fit. Give one letter for each axis."
    )


def mapped_reader(
    path: str, offset: int, shape: tuple[int, ...], dtype: np.dtype[Any], *, fortran_order: bool = False
) -> Callable[[Index], NDArray[Any]]:
    """Read an uncompressed array. Each part gets a map of its own, so that its pages are let go with it."""
    return lambda index: np.memmap(path, dtype, "r", offset, shape, "F" if fortran_order else "C")[index]


def cut_off_error(path: str, evidence: str) -> DataError:
    return DataError(f"{path}: is cut off or damaged: {evidence}. Copy or export it again.")
