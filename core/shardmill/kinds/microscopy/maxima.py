"""The maximum of every window of a frame."""

from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from shardmill.errors import UsageError
from shardmill.kinds.microscopy.grids import check_fit

# Two strips of this size stay in a core's own cache.
_STRIP_BYTES = 256 * 1024


def window_max(frames: ArrayLike, window: int) -> NDArray[Any]:
    """Return M[n, y, x] = frames[n, y : y + window, x : x + window].max(), in the frames' dtype.

    `frames` is (N, H, W), and the result (N, H - window + 1, W - window + 1). Any other leading axes,
    or none, work alike. A window with a NaN gives NaN. Raises DataError if no window fits.
    """
    frames = np.asarray(frames)
    if frames.ndim < 2 or frames.dtype.kind not in "buif":
        raise UsageError(f"frames must be real numbers of shape (N, H, W), not {frames.dtype} of {frames.shape}.")
    if isinstance(window, bool) or not isinstance(window, int | np.integer) or window < 1:
        raise UsageError(f"window must be a whole number of at least 1, not {window!r}.")
    window = int(window)
    check_fit(np.array([frames.shape[-2:]]), window, lambda _: "Each frame", "Choose a smaller window.")
    height, width = frames.shape[-2:]
    dtype = frames.dtype.newbyteorder("=")
    maxima = np.empty((*frames.shape[:-2], height - window + 1, width - window + 1), dtype)
    rows = min(max(window, _STRIP_BYTES // (width * dtype.itemsize)), height - window + 1)
    buffers = list(np.empty((2, (rows + window - 1) * width), dtype))
    for index in np.ndindex(frames.shape[:-2]):
        frame, out = np.ascontiguousarray(frames[index], dtype), maxima[index]
        for top in range(0, len(out), rows):
            count = min(rows, len(out) - top)
            values = frame[top : top + count + window - 1].reshape(-1)
            values = _running_max(_running_max(values, window, width, buffers), window, 1, buffers)
            out[top : top + count] = np.ndarray(
                (count, out.shape[1]), dtype, values, strides=(width * dtype.itemsize, dtype.itemsize)
            )
    return maxima


def _running_max(values: NDArray[Any], window: int, stride: int, buffers: list[NDArray[Any]]) -> NDArray[Any]:
    covered = 1
    while covered < window:
        step = min(covered, window - covered)
        shift = step * stride
        buffers.reverse()
        values = np.maximum(values[:-shift], values[shift:], out=buffers[0][: len(values) - shift])
        covered += step
    return values
