"""Pad and crop, and flip, for a whole batch (B, C, H, W) on any device.

Torch indexes element by element, but `index_select` copies whole rows. So each function picks rows
from a view that has one starting at every element.
"""

from functools import lru_cache

import numpy as np
import torch
from numpy.typing import NDArray
from torch.nn.functional import pad as padded

_MOST_MASK_BYTES = 16_000_000


def pad_and_crop(images: torch.Tensor, offsets: NDArray[np.int64], pad: int, mode: str, fill: int) -> torch.Tensor:
    """Return the images padded on all sides, and cut to their own size at `offsets`: (B, 2) of (dy, dx)."""
    _, _, height, width = images.shape
    if mode == "constant" and images.dtype == torch.uint8 and (2 * pad + 1) ** 2 * height * width <= _MOST_MASK_BYTES:
        return _shift_and_mask(images, offsets, pad, fill)
    return crop(padded(images, (pad,) * 4, mode, fill if mode == "constant" else None), offsets, height, width)


def crop(images: torch.Tensor, offsets: NDArray[np.int64], height: int, width: int) -> torch.Tensor:
    count, channels, full_height, full_width = images.shape
    corners = _on(images, (np.arange(count) * channels * full_height + offsets[:, 0]) * full_width + offsets[:, 1])
    lines = _on(images, (np.arange(channels)[:, None] * full_height + np.arange(height)).ravel() * full_width)
    return _runs(images.reshape(-1), (corners[:, None] + lines).view(-1), width).view(count, channels, height, width)


def flip(images: torch.Tensor, flipped: NDArray[np.bool_]) -> torch.Tensor:
    """Return the images, mirrored left to right where `flipped` is true. `images` may be overwritten."""
    chosen = np.flatnonzero(flipped)
    mirrored = images.index_select(0, _on(images, chosen)).flip(-1)
    if images.is_cpu and images.dtype == torch.uint8:
        # NumPy puts whole images back, several times as fast as `index_copy_`.
        images.numpy()[chosen] = mirrored.numpy()
        return images
    return images.index_copy_(0, _on(images, chosen), mirrored)


def _shift_and_mask(images: torch.Tensor, offsets: NDArray[np.int64], pad: int, fill: int) -> torch.Tensor:
    """Move each image as one run of bytes, then blank what has come in from its neighbours."""
    count, channels, height, width = images.shape
    size = channels * height * width
    margin = images.new_empty(pad * width + pad)
    starts = np.arange(count) * size + offsets[:, 0] * width + offsets[:, 1]
    moved = _runs(torch.cat([margin, images.reshape(-1), margin]), _on(images, starts), size)
    masks = _masks(height, width, pad, images.device)
    inside = masks.index_select(0, _on(images, offsets[:, 0] * (2 * pad + 1) + offsets[:, 1]))[:, None]
    planes = moved.view(count, channels, -1).bitwise_and_(inside)
    if fill:
        planes.bitwise_or_(inside.bitwise_not_().bitwise_and_(fill))
    return planes.view(images.shape)


@lru_cache(maxsize=4)
def _masks(height: int, width: int, pad: int, device: torch.device) -> torch.Tensor:
    """Return a row for each (dy, dx), which is 255 on the image and 0 on its padding."""
    whole = np.pad(np.full((height, width), 255, np.uint8), pad)
    windows = np.lib.stride_tricks.sliding_window_view(whole, (height, width))
    return torch.from_numpy(windows.copy().reshape(-1, height * width)).to(device)


def _runs(flat: torch.Tensor, starts: torch.Tensor, length: int) -> torch.Tensor:
    return flat.unfold(0, length, 1).index_select(0, starts)


def _on(images: torch.Tensor, indices: NDArray[np.int64]) -> torch.Tensor:
    return torch.from_numpy(indices).to(images.device, non_blocking=True)
