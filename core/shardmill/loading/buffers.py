"""Reusing large host buffers, whose page faults cost more than filling them."""

import threading
import weakref

import numpy as np
from numpy.typing import NDArray

# Below this, the system's allocator reuses memory well enough.
_POOLED_BYTES = 256 * 1024
_MOST_BUFFERS = 32
_ALIGNMENT = 64


class BufferPool:
    """Lends a buffer again only when no array or tensor refers to it, so a kept batch stays valid."""

    def __init__(self) -> None:
        self._loans: list[tuple[NDArray[np.uint8], weakref.ref[NDArray[np.uint8]]]] = []
        self._lock = threading.Lock()

    def __reduce__(self) -> tuple[type, tuple[()]]:
        return BufferPool, ()

    def take(self, size: int) -> NDArray[np.uint8]:
        if size < _POOLED_BYTES:
            return np.empty(size, np.uint8)
        with self._lock:
            free = [place for place, (_, loan) in enumerate(self._loans) if loan() is None]
            # The one used last is the likeliest to be in the processor's cache.
            fitting = [place for place in free if size <= len(self._loans[place][0]) <= 4 * size]
            if fitting:
                buffer = self._loans.pop(fitting[-1])[0]
            else:
                outgrown = [place for place in free if size // 2 <= len(self._loans[place][0]) < size]
                if outgrown or len(self._loans) >= _MOST_BUFFERS:
                    del self._loans[(outgrown or free or [0])[0]]
                # Untouched pages cost nothing, and the next batch may be a little longer.
                buffer = np.empty(size + size // 4 + _ALIGNMENT, np.uint8)
                buffer = buffer[-buffer.ctypes.data % _ALIGNMENT :]
            # Through a memoryview, so that every view of the loan has the loan as its base.
            loan = np.frombuffer(buffer.data, np.uint8, size)
            self._loans.append((buffer, weakref.ref(loan)))
            return loan
