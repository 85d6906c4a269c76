"""Decoding one image file with Pillow."""

import math
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import IO, NamedTuple, cast

import numpy as np
from numpy.typing import NDArray
from PIL import ExifTags, Image, ImageOps, UnidentifiedImageError

from shardmill.errors import DataError
from shardmill.kinds.images.downloads import opened
from shardmill.kinds.images.pixels import conform, scaled_sides
from shardmill.kinds.images.settings import MAX_PIXELS, ImageSettings

# Not all that Pillow knows: it would hand PostScript, which is a program, to Ghostscript.
_FORMATS = ("JPEG", "PNG", "BMP", "PPM", "GIF", "TIFF", "WEBP", "AVIF")
_TURNED = range(2, 9)
_TURNED_SIDEWAYS = range(5, 9)


class Decoded(NamedTuple):
    pixels: NDArray[np.uint8]
    has_orientation: bool
    has_more_frames: bool


def decode(file: str, settings: ImageSettings) -> Decoded:
    """Return a file's first frame as (channels, height, width), or raise DataError."""
    with _image(file, settings) as image:
        has_more_frames = image.format != "MPO" and getattr(image, "is_animated", False)
        image.load()
        has_orientation = _orientation(image) in _TURNED
        if has_orientation and settings.exif_orientation:
            ImageOps.exif_transpose(image, in_place=True)
        pixels = conform(_eight_bits(image, file), 1 if settings.color == "grey" else 3, settings.size)
        return Decoded(pixels, has_orientation, has_more_frames)


def sides(file: str, settings: ImageSettings) -> tuple[int, int]:
    """Return the height and width that a file decodes to, from its header where that tells."""
    with _image(file, settings) as image:
        # Pillow turns a TIFF by itself, and its size says so.
        turns = settings.exif_orientation and image.format != "TIFF" and _orientation(image) in _TURNED_SIDEWAYS
        return (image.width, image.height) if turns else (image.height, image.width)


@contextmanager
def _image(file: str, settings: ImageSettings) -> Iterator[Image.Image]:
    # Pillow warns of things that change nothing here, such as a palette's transparency.
    with opened(file) as stream, warnings.catch_warnings(action="ignore"):
        try:
            with Image.open(cast(IO[bytes], stream), formats=_FORMATS) as image:
                if max(math.prod(image.size), math.prod(scaled_sides(*image.size, settings.size or 1))) > MAX_PIXELS:
                    raise _too_large(file, f"{image.width:,} x {image.height:,}")
                yield image
        except Image.DecompressionBombError as error:
            raise _too_large(file, str(error).partition("(")[2].partition(" ")[0]) from None
        except UnidentifiedImageError:
            raise DataError(f"{file}: is damaged, or not an image in a known format. Replace or remove it.") from None
        except (OSError, ValueError, SyntaxError, EOFError) as error:
            state = "cut short" if "truncated" in str(error).lower() else f"damaged ({error})"
            raise DataError(f"{file}: is {state}. Replace or remove it.") from None


def _too_large(file: str, pixels: str) -> DataError:
    return DataError(
        f"{file}: declares {pixels} pixels, and the limit is {MAX_PIXELS:,}, before and after --size. "
        "Shrink or remove it."
    )


def _orientation(image: Image.Image) -> object:
    try:
        return image.getexif().get(ExifTags.Base.Orientation)
    # Broken metadata is common, and leaves the pixels sound.
    except Exception:
        return None


def _eight_bits(image: Image.Image, file: str) -> Image.Image:
    # Pillow opens a 16-bit PGM in the mode of 32-bit integers.
    if image.mode.startswith("I;16") or (image.mode == "I" and image.format == "PPM"):
        return Image.fromarray((np.asarray(image) >> 8).astype(np.uint8))
    if image.mode in ("I", "F"):
        raise DataError(
            f"{file}: has signed, 32-bit or float pixels, which have no one way into 0 to 255. "
            "Save it with 8 or 16 unsigned bits, or use `preprocess microscopy`."
        )
    return image
