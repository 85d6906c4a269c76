"""Taking back what a model made of a Loader's batches."""

from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from shardmill.errors import UsageError


def as_array(values: Any) -> NDArray[Any]:
    """Return an array, or a tensor on any device, as a NumPy array."""
    if isinstance(values, list) and len({getattr(value, "shape", None) for value in values}) > 1:
        raise UsageError("The list holds arrays of unequal shape. If they are batches, join them with torch.cat.")
    if hasattr(values, "detach"):
        values = values.detach().cpu()
        # NumPy has no bfloat16.
        values = (values.float() if str(values.dtype) == "torch.bfloat16" else values).numpy()
    return np.asarray(values)


def predicted_positions(index: ArrayLike | None, given: int, total: int, expected: str) -> NDArray[np.int64]:
    """Return the sample that each of `given` predictions is for. `expected` says why there are `total` samples."""
    if index is None:
        if given != total:
            raise UsageError(f"There are {given:,} predictions, but {expected}. Check that, or pass index.")
        return np.arange(total)
    positions = as_array(index)
    if positions.shape != (given,) or positions.dtype.kind not in "iu":
        raise UsageError(f"index must have a whole number for each of the {given:,} predictions.")
    if given and not 0 <= positions.min() <= positions.max() < total:
        raise UsageError(f"index runs from {positions.min()} to {positions.max()}, but {expected}. Check that.")
    return positions.astype(np.int64)
