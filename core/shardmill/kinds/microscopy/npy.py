"""Reading a stack from a .npy file."""

import math
import os

from shardmill.errors import DataError
from shardmill.inputs.npy import read_npy_header
from shardmill.kinds.microscopy.layout import Stack, cut_off_error, fit_axes, mapped_reader


def npy_stack(path: str, axes: str | None) -> Stack:
    with open(path, "rb") as file:
        try:
            shape, fortran_order, dtype = read_npy_header(file)
        except ValueError:
            raise cut_off_error(path, "its header cannot be read") from None
        offset = file.tell()
    if dtype.hasobject:
        raise DataError(f"{path}: holds pickled Python objects, which are never loaded. Save an array of numbers.")
    if len(shape) < 2:
        raise DataError(f"{path}: its shape {shape} is no image. Leave the file out.")
    if axes is None and len(shape) > 2:
        raise DataError(
            f"{path}: a .npy file does not say what the axes of its shape {shape} are. Name them with --axes: "
            f"Y, X, C for channels and any other letter for frames, as in {'PTZCYX'[-len(shape) :]}."
        )
    size, promised = os.path.getsize(path), offset + math.prod(shape) * dtype.itemsize
    if size < promised:
        raise cut_off_error(path, f"it has {size:,} bytes, but its header promises {promised:,}")
    shape = fit_axes(path, axes or "YX", shape)
    read = mapped_reader(path, offset, shape, dtype, fortran_order=fortran_order)
    return Stack(path, axes or "YX", shape, dtype, read)
