"""Anyone's own arrays: .npy, .npz, .mat and HDF5 files, with labels from a table."""

from typing import TYPE_CHECKING

from shardmill.lazy import lazy_exports

if TYPE_CHECKING:
    from shardmill.kinds.arrays.samples import preprocess
else:
    __getattr__ = lazy_exports(__name__, {"samples": ["preprocess"]})

__all__ = ["preprocess"]
