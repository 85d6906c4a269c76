"""HDF5 files. Nothing that leads out of the file is followed: a build could not tell when it changes."""

import os
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from typing import Any

import h5py
import numpy as np

from shardmill.errors import DataError
from shardmill.kinds.arrays.stored import Contents, Refused, Stored

# HDF5 reads unwritten values as zeros, so a tiny file can claim any size. No compression comes near this.
_MOST_EXPANSION = 100_000
_ALWAYS_PLAUSIBLE_BYTES = 100_000_000


def hdf5_contents(path: str, stack: ExitStack) -> Contents:
    return walk(path, stack, lambda node: plain_dataset(node) if isinstance(node, h5py.Dataset) else None)


def plain_dataset(dataset: h5py.Dataset) -> Stored | Refused:
    if h5py.check_string_dtype(dataset.dtype):
        return Stored(dataset.shape, dataset.dtype, lambda rows: np.asarray(dataset[rows], object))
    if dataset.dtype.kind == "O":
        return Refused("holds references or lists of varying length. Save arrays of numbers or texts")
    return Stored((*dataset.shape, *dataset.dtype.shape), dataset.dtype.base, dataset.__getitem__)


def walk(path: str, stack: ExitStack, describe: Callable[[Any], Stored | Refused | None]) -> Contents:
    """Return the arrays by their paths, with dots for slashes. `describe` gives None for a group to enter."""
    # Without locking, which network and read-only disks may refuse.
    file = stack.enter_context(h5py.File(path, "r", locking=False))
    most_bytes = max(_ALWAYS_PLAUSIBLE_BYTES, _MOST_EXPANSION * os.path.getsize(path))
    entered = {file["/"].id}

    def members(group: h5py.Group, prefix: str) -> Iterator[tuple[str, Stored | Refused]]:
        # MATLAB keeps its own affairs under names such as #refs#.
        for name in sorted(name for name in group if not name[0] == name[-1] == "#"):
            link = group.get(name, getlink=True)
            if isinstance(link, h5py.ExternalLink):
                yield prefix + name, Refused("is a link to another file. Copy its values into this one")
            # A soft link is a second name for something that is found anyway.
            elif isinstance(link, h5py.HardLink):
                node = group[name]
                if found := _refusal(node, most_bytes) or describe(node):
                    yield prefix + name, found
                elif isinstance(node, h5py.Group) and node.id not in entered:
                    entered.add(node.id)
                    yield from members(node, f"{prefix}{name}.")

    contents: Contents = {}
    for name, found in members(file, ""):
        if name in contents:
            raise DataError(f"{path}: two arrays would both be named {name!r}. Rename one.")
        contents[name] = found
    return contents


def _refusal(node: Any, most_bytes: int) -> Refused | None:
    if not isinstance(node, h5py.Dataset):
        return None
    # Before the shape: asking a virtual dataset for it may open the other files.
    if node.is_virtual or node.external:
        return Refused("keeps its values in other files. Copy them into this one")
    if node.shape is None:
        return Refused("has no shape and no values. Remove it")
    if node.size * node.dtype.itemsize > most_bytes:
        return Refused(f"claims the shape {node.shape}, which was never written. Write the file again")
    return None
