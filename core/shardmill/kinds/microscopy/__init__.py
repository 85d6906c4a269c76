"""Microscopy: stacks to frames and patches, empty windows, and batches for channel splitting."""

from typing import TYPE_CHECKING

from shardmill.lazy import lazy_exports

if TYPE_CHECKING:
    from shardmill.kinds.microscopy.empties import EmptyPatches
    from shardmill.kinds.microscopy.maxima import window_max
    from shardmill.kinds.microscopy.patches import slice_patches
    from shardmill.kinds.microscopy.stacks import preprocess
    from shardmill.kinds.microscopy.stitching import stitch
    from shardmill.kinds.microscopy.tasks import Splitting
else:
    __getattr__ = lazy_exports(
        __name__,
        {
            "empties": ["EmptyPatches"],
            "maxima": ["window_max"],
            "patches": ["slice_patches"],
            "stacks": ["preprocess"],
            "stitching": ["stitch"],
            "tasks": ["Splitting"],
        },
    )

__all__ = ["EmptyPatches", "Splitting", "preprocess", "slice_patches", "stitch", "window_max"]
