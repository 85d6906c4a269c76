"""The header of a .npy file."""

import io
import tokenize
import warnings
from typing import IO, Any

import numpy as np
from numpy.lib import format as npy_format

# NumPy refuses a longer one too, but only after it has read as much as the file claims.
_MAX_HEADER_BYTES = 10_000


def read_npy_header(file: IO[bytes]) -> tuple[tuple[int, ...], bool, np.dtype[Any]]:
    """Return the shape, whether the values lie in Fortran order, and the dtype. Raises ValueError.

    The file is left at its first value.
    """
    version = npy_format.read_magic(file)
    if version not in ((1, 0), (2, 0), (3, 0)):
        raise ValueError(f"{version[0]}.{version[1]} is no version of the .npy format")
    length = file.read(2 if version == (1, 0) else 4)
    size = int.from_bytes(length, "little")
    if size > _MAX_HEADER_BYTES:
        raise ValueError(f"its header claims over {_MAX_HEADER_BYTES:,} bytes")
    parse = npy_format.read_array_header_1_0 if version == (1, 0) else npy_format.read_array_header_2_0
    try:
        with warnings.catch_warnings():
            # Of headers from Python 2, which are slow to parse, and of stray backslashes in damaged ones.
            warnings.simplefilter("ignore")
            shape, fortran_order, dtype = parse(io.BytesIO(length + file.read(size)))
    except (SyntaxError, TypeError, RecursionError, tokenize.TokenError):
        raise ValueError("its header cannot be parsed") from None
    if min(shape, default=0) < 0:
        raise ValueError(f"its header gives the shape {shape}")
    if version == (3, 0) and dtype.names:
        # This version differs from 2.0 only in that the names are UTF-8, not Latin-1.
        dtype.names = tuple(name.encode("latin-1").decode() for name in dtype.names)
    return shape, fortran_order, dtype
