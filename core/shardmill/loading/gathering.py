"""Carrying out a `Copy` with torch: one call that needs no interpreter, on any device and on all of torch's threads."""

from collections.abc import Callable
from functools import partial

import torch

from shardmill.store.copies import Copy

# From this width on, a slice for each run costs less than a mask over all values.
_WIDE_RUN_BYTES = 16_384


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
    if kept is not None and copy.width >= _WIDE_RUN_BYTES:
        padding = words[zeros // size :]
        padding = padding if len(padding) >= width else words.new_zeros(width)
        runs = zip(starts.tolist(), kept.tolist(), strict=True)
        pieces = [piece for start, real in runs for piece in (words[start : start + real], padding[: width - real])]
        return partial(_join, pieces, target)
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


def _join(pieces: list[torch.Tensor], target: torch.Tensor) -> None:
    with torch.inference_mode():
        torch.cat(pieces, out=target)
