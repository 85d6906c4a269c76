"""`slice speech`: chunks of long utterances."""

from collections.abc import Iterator
from functools import partial
from typing import Any

import numpy as np

from shardmill.kinds.speech.extraction import FIELDS, roles
from shardmill.kinds.speech.settings import ChunkSettings
from shardmill.pipeline.building import split_options
from shardmill.pipeline.job import Item, Note, Skip
from shardmill.pipeline.result import BuildResult
from shardmill.pipeline.slicing import Slicer, slice_dataset
from shardmill.settings import PathLike, Progress
from shardmill.store.dataset import Dataset, require_fields
from shardmill.store.fields import FieldHint
from shardmill.store.rows import Sample

_VERSION = 1


def slice_chunks(dataset: PathLike, out: PathLike, *, progress: Progress | None = None, **options: Any) -> BuildResult:
    """Cut a dataset of utterances into chunks. `options` are the flags of `slice speech`."""
    settings, build_options = split_options(ChunkSettings, options)

    def make_slicer(utterances: Dataset) -> Slicer:
        require_fields(utterances, "speech", ["features"], "preprocess speech")
        return Slicer(
            command="slice speech",
            version=_VERSION,
            settings=settings,
            cut=partial(_cut, settings),
            # Not the text: nothing says which of its words a chunk holds.
            carried=["speaker", "gender", "recording"],
            growth=settings.frames / (settings.frames - settings.overlap),
            fields={**FIELDS, "interval": FieldHint(unit="frames")},
            attrs=dict(utterances.attrs),
            roles={"group": "parent", **roles(list(utterances.fields))},
        )

    return slice_dataset(make_slicer, dataset, out, build_options, progress)


def chunk_intervals(count: int, settings: ChunkSettings) -> list[tuple[int, int]]:
    """Return each chunk's [start, stop) in an utterance of `count` frames."""
    size, stride = settings.frames, settings.frames - settings.overlap
    intervals = [(start, start + size) for start in range(0, count - size + 1, stride)]
    if settings.tail == "drop" or (intervals and intervals[-1][1] == count):
        return intervals
    start = max(0, count - size) if settings.tail == "shift" else len(intervals) * stride
    return [*intervals, (start, count)] if count - start >= settings.min_frames else intervals


def _cut(settings: ChunkSettings, utterance: Sample) -> Iterator[Item]:
    features = utterance["features"]
    intervals = chunk_intervals(len(features), settings)
    if not intervals:
        least = settings.frames if settings.tail == "drop" else settings.min_frames
        yield Skip(utterance["key"], f"{len(features):,} frames are too few for a chunk of {least:,}")
        return
    yield Note("frames left out at the ends of utterances", len(features) - intervals[-1][1])
    for start, stop in intervals:
        yield {"interval": np.array([start, stop], np.int64), "features": features[start:stop]}
