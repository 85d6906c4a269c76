"""Bringing images to the stored form: uint8 (channels, height, width), in the colours and size asked for."""

import math

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from shardmill.kinds.images.settings import ImageSettings

Shape = tuple[int, int, int]

# Bounds the memory that a file of many images takes on its way into a shard.
_BLOCK_BYTES = 32_000_000


def stored_shape(shape: Shape, settings: ImageSettings) -> Shape:
    channels = {None: shape[0], "rgb": 3, "grey": 1}[settings.color]
    return channels, settings.size or shape[1], settings.size or shape[2]


def stored_bytes(shape: Shape, settings: ImageSettings) -> int:
    return math.prod(stored_shape(shape, settings))


def images_at_once(shape: Shape, settings: ImageSettings) -> int:
    return max(1, _BLOCK_BYTES // max(math.prod(shape), stored_bytes(shape, settings)))


def scaled_sides(width: int, height: int, size: int) -> tuple[int, int]:
    """Return the width and height once the shorter of them is `size`."""
    shorter = min(width, height)
    return size * width // shorter, size * height // shorter


def conform(image: Image.Image, channels: int, size: int | None) -> NDArray[np.uint8]:
    """Convert, scale and cut as torchvision's loader, Resize and CenterCrop do."""
    mode = "RGB" if channels == 3 else "L"
    if image.mode != mode:
        image = image.convert(mode)
    if size is not None and image.size != (size, size):
        width, height = scaled_sides(*image.size, size)
        left, top = round((width - size) / 2), round((height - size) / 2)
        image = image.resize((width, height), Image.Resampling.BILINEAR).crop((left, top, left + size, top + size))
    planes = b"".join(image.tobytes("raw", band) for band in mode)
    return np.frombuffer(planes, np.uint8).reshape(channels, image.height, image.width)


def conform_all(images: NDArray[np.uint8], settings: ImageSettings) -> NDArray[np.uint8]:
    """Conform (N, C, H, W) images. Those that are as asked already are not copied."""
    _, channels, height, width = images.shape
    shape = stored_shape((channels, height, width), settings)
    if shape == images.shape[1:]:
        return images
    conformed = np.empty((len(images), *shape), np.uint8)
    for image, target in zip(images, conformed, strict=True):
        pixels = image[0] if channels == 1 else image.transpose(1, 2, 0)
        target[...] = conform(Image.fromarray(pixels), shape[0], settings.size)
    return conformed
