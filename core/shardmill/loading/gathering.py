"""Carrying out a `Copy` with torch: one call that needs no interpreter, on any device."""

import ctypes
from collections.abc import Callable
from functools import partial

import numpy as np
import torch
from numpy.typing import NDArray

from shardmill.store.copies import WIDE_RUN, Copy

# Rows of this width are worth joining into stretches, where most of them are padding.
_WIDE_ROW_BYTES = 2048


def work_alone() -> None:
    """Keep this thread's torch calls off OpenMP's helper threads.

    A second team beside the caller's fights it for the cores, and meets at a barrier after every large
    sample. `torch.set_num_threads` would reach other threads too; OpenMP's own setting does not.
    """
    # Torch sets a thread's count on first use, which must not come later.
    torch.get_num_threads()
    if set_threads := getattr(ctypes.PyDLL(torch._C.__file__), "omp_set_num_threads", None):
        set_threads(1)


def gathering(copy: Copy, words: torch.Tensor, target: torch.Tensor, zeros: int) -> Callable[[], object]:
    """Return the call that fills the flat `target` from `words`, all shards as integers of the target's type.

    `zeros` is the address from which on they read as 0.
    """
    size = words.itemsize
    width, starts = copy.width // size, copy.addresses.reshape(-1) >> (size.bit_length() - 1)
    kept = None if copy.kept is None else copy.kept.reshape(-1) * (copy.dtype.itemsize // size)
    # The view that `_select` takes must have fewer elements than this. Runs that are too wide for it are few.
    if len(words) * width >= 2**63 and kept is None:
        return partial(_join, [words[start : start + width] for start in starts.tolist()], target)
    if kept is not None and copy.width >= WIDE_RUN:
        padding = words[zeros // size :]
        padding = padding if len(padding) >= width else words.new_zeros(width)
        runs = zip(starts.tolist(), kept.tolist(), strict=True)
        pieces = [piece for start, real in runs for piece in (words[start : start + real], padding[: width - real])]
        return partial(_join, pieces, target)
    # Clearing memory is twice as fast as copying zeros.
    if kept is None and copy.width >= _WIDE_ROW_BYTES and words.is_cpu:
        real = np.flatnonzero(starts < zeros // size)
        if 0 < 2 * len(real) < len(starts):
            return partial(_clear_and_copy, target, *_stretches(words, target, starts[real], real * width, width))
    index = torch.from_numpy(starts).to(words.device, non_blocking=True)
    lengths = None if kept is None else torch.from_numpy(kept[:, None]).to(words.device, non_blocking=True)
    rows = words.as_strided((len(words) - width + 1, width), (1, 1))
    return partial(_select, rows, index, lengths, target.view(-1, width))


def _select(rows: torch.Tensor, index: torch.Tensor, lengths: torch.Tensor | None, target: torch.Tensor) -> None:
    """`rows` is a view with a row that starts at every stored item."""
    # The mode is the thread's own, and the target may have been made under the caller's.
    with torch.inference_mode():
        torch.index_select(rows, 0, index, out=target)
        if lengths is not None:
            target.masked_fill_(torch.arange(target.shape[1], device=target.device) >= lengths, 0)


def _stretches(
    words: torch.Tensor, target: torch.Tensor, starts: NDArray[np.int64], places: NDArray[np.int64], width: int
) -> tuple[list[torch.Tensor], list[torch.Tensor]]:
    """Return slices of `target` and their sources. Rows that are neighbours on both sides share a slice."""
    firsts = np.flatnonzero(np.append(True, (np.diff(starts) != width) | (np.diff(places) != width)))
    lengths = (np.diff(firsts, append=len(starts)) * width).tolist()
    return (
        [target[place : place + length] for place, length in zip(places[firsts].tolist(), lengths, strict=True)],
        [words[start : start + length] for start, length in zip(starts[firsts].tolist(), lengths, strict=True)],
    )


def _clear_and_copy(target: torch.Tensor, slices: list[torch.Tensor], sources: list[torch.Tensor]) -> None:
    # NumPy's fill of bytes is a memset; torch's zero_ is not.
    target.numpy().view(np.uint8).fill(0)
    with torch.inference_mode():
        torch._foreach_copy_(slices, sources)


def _join(pieces: list[torch.Tensor], target: torch.Tensor) -> None:
    with torch.inference_mode():
        torch.cat(pieces, out=target)
