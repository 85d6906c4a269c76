"""`preprocess microscopy`: one sample for each frame of each stack."""

from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, nullcontext
from functools import partial
from typing import Any

import numpy as np

from shardmill.errors import DataError
from shardmill.inputs.folders import source_paths
from shardmill.kinds.microscopy.frames import NOT_FINITE, ROLES
from shardmill.kinds.microscopy.layout import Stack
from shardmill.kinds.microscopy.listing import list_stacks
from shardmill.kinds.microscopy.npy import npy_stack
from shardmill.kinds.microscopy.settings import StackSettings
from shardmill.kinds.microscopy.tiff import tiff_stacks
from shardmill.pipeline.building import build, split_options
from shardmill.pipeline.job import Item, Job, Note, Source
from shardmill.pipeline.result import BuildResult
from shardmill.settings import PathLike, Progress

_VERSION = 1
_UNNAMED_AXES = "stacks whose unnamed axes were read as frames; if one is the channels, pass --axes"


def preprocess(
    sources: PathLike | Sequence[PathLike], out: PathLike, *, progress: Progress | None = None, **options: Any
) -> BuildResult:
    """Store TIFF and .npy stacks, given as files or folders. `options` are the flags of `preprocess microscopy`."""
    settings, build_options = split_options(StackSettings, options)

    def make_job() -> Job:
        paths = source_paths(sources)
        stacks, warnings = list_stacks(paths, settings.channel_files)
        return Job(
            command="preprocess microscopy",
            kind="microscopy",
            version=_VERSION,
            inputs=paths,
            settings=settings,
            sources=stacks,
            read=partial(read_frames, settings),
            roles=ROLES,
            warnings=warnings,
        )

    return build(make_job, out, build_options, progress)


def read_frames(settings: StackSettings, source: Source) -> Iterator[Item]:
    with ExitStack() as opened:
        files = [opened.enter_context(_open_stacks(path, settings.axes)) for path in source.place]
        for stacks in files[1:]:
            if _described(stacks) != _described(files[0]):
                raise DataError(
                    f"{stacks[0].path}: holds {_described(stacks)}, but {files[0][0].path} holds "
                    f"{_described(files[0])}. Channel files must agree: check --channel-files."
                )
        for series, channels in enumerate(zip(*files, strict=True)):
            name = source.key if len(files[0]) == 1 else f"{source.key}#{series}"
            if settings.axes is None:
                yield Note(_UNNAMED_AXES, any(stack.may_hide_channels for stack in channels))
            for number, parts in enumerate(zip(*(stack.frames() for stack in channels), strict=True)):
                image = parts[0] if len(parts) == 1 else np.concatenate(parts)
                if image.dtype.kind == "f" and not (finite := np.isfinite(image)).all():
                    if settings.fill_nan is None:
                        yield Note(NOT_FINITE)
                    elif abs(settings.fill_nan) > float(np.finfo(image.dtype).max):
                        raise DataError(f"{source.place[0]}: its {image.dtype} cannot hold --fill-nan. Lower that.")
                    else:
                        image[~finite] = settings.fill_nan
                        yield Note("NaN or infinite values, replaced", int(finite.size - np.count_nonzero(finite)))
                yield {"key": f"{name}/{number}", "stack": name, "frame": np.int32(number), "image": image}


def _open_stacks(path: str, axes: str | None) -> AbstractContextManager[list[Stack]]:
    with open(path, "rb") as file:
        start = file.read(6)
    if start == b"\x93NUMPY":
        return nullcontext([npy_stack(path, axes)])
    if start[:4] in (b"II*\0", b"MM\0*", b"II+\0", b"MM\0+"):
        return tiff_stacks(path, axes)
    if not start:
        raise DataError(f"{path}: is empty. Copy it again, or leave it out.")
    raise DataError(f"{path}: is neither TIFF nor .npy. Convert it to OME-TIFF, or leave it out.")


def _described(stacks: list[Stack]) -> str:
    return " and ".join(
        f"{stack.nchw[0]} frame(s) of {stack.nchw[2]} x {stack.nchw[3]} {stack.dtype.name}" for stack in stacks
    )
