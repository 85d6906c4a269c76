""".npy and .npz files, read piece by piece and never unpickled."""

import math
import os
import zipfile
from contextlib import ExitStack
from functools import cache
from typing import IO, Any

import numpy as np
from numpy.typing import NDArray

from shardmill.errors import DataError
from shardmill.inputs.npy import read_npy_header
from shardmill.kinds.arrays.stored import Contents, Refused, Stored

NPY_FIELD = "data"
MAGIC = b"\x93NUMPY"


def npy_contents(path: str, stack: ExitStack) -> Contents:
    file = stack.enter_context(open(path, "rb"))  # noqa: SIM115
    return {NPY_FIELD: _stored(path, file, os.fstat(file.fileno()).st_size, may_map=True)}


def npz_contents(path: str, stack: ExitStack) -> Contents:
    archive = stack.enter_context(zipfile.ZipFile(path))
    contents: Contents = {}
    for member in archive.infolist():
        if member.filename.endswith(".npy") and not member.filename.startswith("__MACOSX/"):
            file = stack.enter_context(archive.open(member))
            name = member.filename.removesuffix(".npy").replace("/", ".")
            if name in contents:
                raise DataError(f"{path}: two arrays are named {name!r}. Save it again with one.")
            contents[name] = _stored(path, file, member.file_size, may_map=False)
    return contents


def _stored(path: str, file: IO[bytes], size: int, *, may_map: bool) -> Stored | Refused:
    shape, by_columns, dtype = read_npy_header(file)
    if dtype.hasobject:
        return Refused("is an object array, and loading one could run code. Save arrays of numbers or texts")
    promised, found = math.prod(shape) * dtype.itemsize, size - file.tell()
    if promised > found:
        raise DataError(f"{path}: {found:,} bytes of values, but its header promises {promised:,}. Copy it again.")
    # numpy.load reads only the first of the arrays that were saved to one open file.
    if may_map and found > promised and os.pread(file.fileno(), len(MAGIC), file.tell() + promised) == MAGIC:
        raise DataError(f"{path}: holds several arrays, one after another. Join them, or save each as its own file.")

    def following(shape: tuple[int, ...]) -> NDArray[Any]:
        return np.ndarray(shape, dtype, file.read(math.prod(shape) * dtype.itemsize))

    @cache
    def transposed() -> NDArray[Any]:
        if may_map and promised:
            return np.memmap(path, dtype, "r", file.tell(), shape, "F")
        return following(shape[::-1]).T

    def read(rows: Any) -> NDArray[Any]:
        if by_columns:
            return np.array(transposed()[rows], order="C")
        return following(shape if rows is ... else (rows.stop - rows.start, *shape[1:]))

    return Stored(shape, dtype, read)
