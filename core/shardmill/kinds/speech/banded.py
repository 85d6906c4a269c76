"""Products with a matrix whose columns each touch only a few neighbouring rows."""

from collections.abc import Iterable
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

# OpenBLAS keeps a product of up to this many terms on one thread. Threads would fight the other
# workers for cores, and could make the last bit depend on how many cores there are.
_ONE_THREAD_TERMS = 2**18


class Band(NamedTuple):
    """The part of a matrix that starts at this row and column."""

    row: int
    column: int
    weights: NDArray[np.float32]


def bands_of(matrix: NDArray[np.float64], columns: int) -> list[Band]:
    """Cut a matrix into bands of so many columns, without the rows of zeros above and below each."""
    bands = []
    for column in range(0, matrix.shape[1], columns):
        part = matrix[:, column : column + columns]
        used = np.flatnonzero(part.any(axis=1))
        first, last = (int(used[0]), int(used[-1])) if len(used) else (0, 0)
        bands.append(Band(first, column, np.ascontiguousarray(part[first : last + 1], np.float32)))
    return bands


def multiply(rows: NDArray[np.float32], bands: Iterable[Band], out: NDArray[np.float32]) -> None:
    """Set `out` to `rows` times the matrix."""
    for row, column, weights in bands:
        inputs, outputs = rows[:, row : row + len(weights)], out[:, column : column + weights.shape[1]]
        step = max(2, _ONE_THREAD_TERMS // weights.size)
        for start in range(0, len(rows), step):
            np.matmul(inputs[start : start + step], weights, out=outputs[start : start + step])
