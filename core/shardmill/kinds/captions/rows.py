"""From seconds to rows of features. The order of the float operations is part of the result."""

import math

import numpy as np
from numpy.typing import NDArray


def frames_per_row(corpus: str, seconds: float, frames: int) -> int:
    """Return the step of the corpus's feature extractor, or 0 where its rule gives none."""
    if corpus == "youcook2":
        return math.ceil(frames / seconds * 0.5) if seconds > 0 else 0
    return int(frames / int(seconds) * 0.5) if seconds >= 1 else 0


def seconds_per_row(corpus: str, seconds: float, frames: int) -> float | None:
    step = frames_per_row(corpus, seconds, frames)
    return seconds * step / frames if step else None


def row_range(start_seconds: float, end_seconds: float, row_seconds: float, count: int) -> tuple[int, int]:
    """Return a clip's first and last row among `count`. They differ unless there is only one row."""
    last = min(math.ceil(end_seconds / row_seconds), count - 1)
    first = min(math.floor(start_seconds / row_seconds), last - 1)
    return (first, last) if first >= 0 else (0, min(max(last, 1), count - 1))


def chosen_rows(first: int, last: int, room: int) -> NDArray[np.int32]:
    """Return the rows from `first` to `last`, or `room` evenly spaced ones if there are more."""
    if last - first < room:
        return np.arange(first, last + 1, dtype=np.int32)
    return _spaced(first, last, room)


def detection_rows(
    timestamp: tuple[float, float], row_seconds: float, feature_count: int, count: int, room: int
) -> NDArray[np.int32]:
    """Return a clip's rows among `count` rows of detections, which may end before the features do."""
    first, last = row_range(*timestamp, row_seconds, feature_count)
    if last - first >= room and 0 < count <= last:
        return _spaced(*row_range(*timestamp, row_seconds, count), room)
    rows = chosen_rows(first, last, room)
    return rows[rows < count]


def _spaced(first: int, last: int, count: int) -> NDArray[np.int32]:
    return np.linspace(first, last, count).astype(np.int32)
