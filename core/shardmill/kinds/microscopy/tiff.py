"""Reading the stacks of a TIFF file, page by page.

tifffile fills what is missing with zeros and only logs it, and logging can be switched off. So
whatever would lose data is checked here.
"""

import glob
import logging
import math
import os
import struct
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import lru_cache
from importlib.util import find_spec
from typing import Any
from xml.etree import ElementTree

import numpy as np
import tifffile
from numpy.typing import NDArray

from shardmill.errors import DataError, some
from shardmill.kinds.microscopy.layout import Index, Stack, cut_off_error, fit_axes, mapped_reader

_UNLABELLED = ("generic", "uniform")
_DESCRIPTION_TAG = 270


def sibling_files(path: str) -> list[str]:
    """Return the other files of a data set that spans several, whether they exist or not."""
    try:
        with _opened(path) as tiff:
            return _siblings(path, tiff)
    # Reading the file will say what is wrong with it.
    except Exception:
        return []


@contextmanager
def tiff_stacks(path: str, axes: str | None) -> Iterator[list[Stack]]:
    """Open a file, and yield each of its series at full resolution."""
    with ExitStack() as files:
        with _damage_named(path):
            tiff = files.enter_context(_opened(path))
            if missing := [file for file in _siblings(path, tiff) if not os.path.exists(file)]:
                raise DataError(
                    f"{path}: its metadata name the sibling {some(map(os.path.basename, missing))}, which is "
                    "missing. Put all files of the set into one folder, under their first names."
                )
            if _is_written_page_by_page(tiff):
                tiff = files.enter_context(_opened(path, is_shaped=False))
            elif axes is not None and tiff.is_imagej and _unread_pages(tiff):
                tiff = files.enter_context(_opened(path, is_imagej=False))
            found = _full_size_series(tiff)
            _check_complete(path, tiff, found, axes)
            stacks = [_stack(path, series, axes) for series in found]
        yield stacks


@contextmanager
def _damage_named(path: str) -> Iterator[None]:
    """tifffile computes with a garbled tag's value, and fails wherever that happens to lead."""
    try:
        yield
    except (tifffile.TiffFileError, struct.error) as error:
        raise cut_off_error(path, str(error)) from None
    except (ArithmeticError, LookupError, RuntimeError, TypeError, ValueError):
        raise cut_off_error(path, "its header does not describe an image") from None


@contextmanager
def _opened(path: str, **flags: Any) -> Iterator[tifffile.TiffFile]:
    def drop(record: logging.LogRecord) -> bool:
        return False

    logger = logging.getLogger("tifffile")
    logger.addFilter(drop)
    try:
        with tifffile.TiffFile(path, **flags) as tiff:
            yield tiff
    finally:
        logger.removeFilter(drop)


def _ome_root(tiff: tifffile.TiffFile) -> ElementTree.Element:
    try:
        return ElementTree.fromstring(tiff.ome_metadata or "")
    except ElementTree.ParseError:
        return ElementTree.Element("OME")


def _siblings(path: str, tiff: tifffile.TiffFile) -> list[str]:
    if not len(tiff.pages):
        return []
    folder, own_name = os.path.split(path)
    root = _ome_root(tiff)
    named = {uuid.text: uuid.get("FileName", own_name) for uuid in root.iterfind(".//{*}TiffData/{*}UUID")}
    # A file that stands alone may have been renamed since.
    names = {name for uuid, name in named.items() if uuid != root.get("UUID")} if len(named) > 1 else set()
    if tiff.is_mmstack and "_MMStack" in own_name and tiff.series[0].is_multifile:
        names.update(glob.glob(f"{glob.escape(own_name.split('_MMStack')[0])}_MMStack*.tif", root_dir=folder or "."))
    return [os.path.join(folder, name) for name in sorted(names - {own_name})]


def _is_written_page_by_page(tiff: tifffile.TiffFile) -> bool:
    """A loop of `write` calls makes each page a series, though they are the frames of one stack."""
    return len(tiff.series) > 1 and all(series.kind == "shaped" and len(series) == 1 for series in tiff.series)


def _unread_pages(tiff: tifffile.TiffFile) -> int:
    """Count the pages in no series. Tools that append pages often keep the first one's ImageJ description."""
    levels = [level for series in tiff.series for level in series.levels]
    return max(0, len(tiff.pages) - sum(math.prod(level.shape) // level.keyframe.size for level in levels))


def _full_size_series(tiff: tifffile.TiffFile) -> list[tifffile.TiffPageSeries]:
    found = []
    for series in tiff.series:
        # tifffile takes any page of half the size for a pyramid level, marked so or not.
        smaller = series.levels[1:] if series.kind == "generic" else []
        found += [series, *(level for level in smaller if not level.keyframe.is_subifd)]
    return [series for series in found if not series.keyframe.is_reduced] or found


def _check_complete(path: str, tiff: tifffile.TiffFile, found: list[tifffile.TiffPageSeries], axes: str | None) -> None:
    if not found:
        raise cut_off_error(path, "it has no image")
    if axes is None and _has_lost_description(tiff):
        raise cut_off_error(path, "the description that names its axes lies beyond its end")
    kind = found[0].kind
    if kind in (*_UNLABELLED, "shaped") and (link := tiff.pages.next_page_offset) is not None:
        tiff.filehandle.seek(link)
        if any(tiff.filehandle.read(tiff.tiff.offsetsize)):
            raise cut_off_error(path, f"the page after number {len(tiff.pages):,} is missing")
    if kind in (*_UNLABELLED, "imagej") and (unread := _unread_pages(tiff)):
        otherwise = ", or read the pages as frames with --axes ZYX" if kind == "imagej" else ""
        raise DataError(
            f"{path}: its metadata leave out {unread:,} of its {len(tiff.pages):,} pages. Export it again{otherwise}."
        )
    planes = sum(math.prod(series.shape) // series.keyframe.size for series in found)
    promised = (tiff.imagej_metadata or {}).get("images", 1)
    if kind in _UNLABELLED and planes < promised:
        raise cut_off_error(path, f"it has {planes:,} of the {promised:,} images that it promises")
    if kind in _UNLABELLED and tiff.is_ome and planes > 1 and axes is None:
        raise DataError(
            f"{path}: its OME metadata are damaged or lie in another file, so the axes of its shape "
            f"{found[0].shape} are unknown. Name them with --axes, or export it as one OME-TIFF."
        )
    if kind == "ome" and len(found) < (images := len(_ome_root(tiff).findall("{*}Image/{*}Pixels/{*}TiffData/.."))):
        raise cut_off_error(path, f"only {len(found):,} of its {images:,} series can be read")


def _has_lost_description(tiff: tifffile.TiffFile) -> bool:
    """OME metadata come last in a file, and tifffile leaves out a tag whose value it cannot reach."""
    layout, page = tiff.tiff, tiff.pages.first
    tiff.filehandle.seek(page.offset)
    (count,) = struct.unpack(layout.tagnoformat, tiff.filehandle.read(layout.tagnosize))
    entries = tiff.filehandle.read(count * layout.tagsize)
    codes = np.frombuffer(entries, f"{tiff.byteorder}u2")[:: layout.tagsize // 2]
    return _DESCRIPTION_TAG in codes and _DESCRIPTION_TAG not in page.tags


def _stack(path: str, series: tifffile.TiffPageSeries, axes: str | None) -> Stack:
    shape = series.shape
    if axes is not None:
        # The full shape ends in a samples axis of 1, which would pass for X if the user named an axis too many.
        keeps_plane = series.get_axes(squeeze=False).find("YX") == axes.find("YX")
        shape = fit_axes(path, axes, shape, *([series.get_shape(squeeze=False)] if keeps_plane else []))
    if series.dataoffset is None or series.is_multifile or series.transform is not None:
        return Stack(path, axes or series.axes, shape, series.dtype, _page_reader(path, series, shape))
    holder = series.keyframe.parent
    size, promised = holder.filehandle.size, series.dataoffset + series.nbytes
    if size < promised:
        raise cut_off_error(holder.filehandle.path, f"it has {size:,} bytes, but its header promises {promised:,}")
    read = mapped_reader(holder.filehandle.path, series.dataoffset, shape, series.dtype.newbyteorder(holder.byteorder))
    return Stack(path, axes or series.axes, shape, series.dtype, read)


def _page_reader(path: str, series: tifffile.TiffPageSeries, shape: tuple[int, ...]) -> Callable[[Index], NDArray[Any]]:
    pages = [page for page in series if page is not None and any(page.databytecounts)]
    promised = math.prod(shape) // series.keyframe.size
    if len(pages) < promised:
        raise cut_off_error(path, f"it has {len(pages):,} of the {promised:,} planes that it promises")
    # The first axes count pages, and the others lie within a page.
    split = next((axis for axis in range(len(shape)) if math.prod(shape[axis:]) == series.keyframe.size), None)
    if split is None:
        raise DataError(f"{path}: its pages do not divide its shape {shape}. Export it again as OME-TIFF.")
    numbers = np.arange(promised).reshape(shape[:split])

    @lru_cache(maxsize=1)
    def decoded(number: int) -> NDArray[Any]:
        with _damage_named(path):
            values = _decode(pages[number])
            return (values if series.transform is None else series.transform(values)).reshape(shape[split:])

    def read(index: Index) -> NDArray[Any]:
        wanted = np.asarray(numbers[index[:split]])
        parts = [decoded(number)[index[split:]] for number in wanted.reshape(-1).tolist()]
        return (np.stack(parts) if len(parts) > 1 else parts[0]).reshape(wanted.shape + parts[0].shape)

    return read


def _decode(page: tifffile.TiffPage | tifffile.TiffFrame) -> NDArray[Any]:
    file = page.parent.filehandle
    end = max(offset + count for offset, count in zip(page.dataoffsets, page.databytecounts, strict=False))
    if end > file.size:
        raise cut_off_error(file.path, f"it has {file.size:,} bytes, but a page ends at {end:,}")
    # tifffile leaves a set's other files closed.
    was_closed = file.closed
    file.open()
    try:
        return page.asarray(maxworkers=1)
    except (ValueError, RuntimeError, ImportError) as error:
        if "imagecodecs" in str(error) and find_spec("imagecodecs") is None:
            raise DataError(f"{file.path}: its compression needs the package imagecodecs. Install it.") from None
        raise cut_off_error(file.path, f"a page cannot be decoded ({error})") from None
    finally:
        if was_closed:
            file.close()
