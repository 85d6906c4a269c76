"""`slice rr`: sequences of the intervals between a record's beats."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import numpy as np

from shardmill.kinds.ecg.annotations import UNKNOWN, is_inside
from shardmill.kinds.ecg.placement import Spacing, record_random, starts
from shardmill.kinds.ecg.records import ROLES
from shardmill.kinds.ecg.settings import RrSettings
from shardmill.pipeline.building import split_options
from shardmill.pipeline.job import Item, Skip
from shardmill.pipeline.result import BuildResult
from shardmill.pipeline.slicing import Slicer, slice_dataset
from shardmill.settings import PathLike, Progress
from shardmill.store.dataset import Dataset, require_fields
from shardmill.store.fields import FieldHint
from shardmill.store.rows import Block, Sample

_VERSION = 1
# A beat takes about this many bytes in a sequence, and a record has about 1.3 a second.
_BYTES_A_SECOND = 10


def slice_rr(dataset: PathLike, out: PathLike, *, progress: Progress | None = None, **options: Any) -> BuildResult:
    """Cut a dataset of ECG records into RR sequences. `options` are the flags of `slice rr`."""
    settings, build_options = split_options(RrSettings, options)
    spacing = Spacing.from_overlaps(settings.input_len, settings.overlap_len, settings.critical_overlap_len)

    def make_slicer(records: Dataset) -> Slicer:
        require_fields(records, "ecg", ["af_intervals"], "preprocess ecg")
        rate_hz = records.attrs["rate_hz"]
        parent_bytes_a_second = 4 * (records.fields["signal"].shape[0] or 1) * rate_hz
        return Slicer(
            command="slice rr",
            version=_VERSION,
            settings=settings,
            cut=partial(_cut, settings, spacing, rate_hz),
            carried=["subject", "diagnosis"],
            growth=spacing.length / spacing.stride * _BYTES_A_SECOND / parent_bytes_a_second,
            identity=rate_hz,
            fields={"interval": FieldHint(unit="beats"), "rr": FieldHint(unit="s")},
            attrs=records.attrs,
            roles={**ROLES, "content": ["rr"]},
        )

    return slice_dataset(make_slicer, dataset, out, build_options, progress)


def _cut(settings: RrSettings, spacing: Spacing, rate_hz: float, record: Sample) -> Iterator[Item]:
    intervals = max(0, len(record["rpeaks"]) - 1)
    if record["diagnosis"] == UNKNOWN and not intervals:
        yield Skip(record["key"], "has no annotation file, so its beats are unknown")
    elif intervals < spacing.length:
        yield Skip(record["key"], f"{intervals} RR intervals are fewer than a sequence of {spacing.length}")
    else:
        draws = record_random(settings.seed, record["key"], "rr")
        step = partial(draws.randint, max(1, spacing.critical_stride - 2), spacing.critical_stride)
        yield rr_sequences(record, spacing, rate_hz, None if settings.plain else step)


def rr_sequences(record: Sample, spacing: Spacing, rate_hz: float, step: Callable[[], int] | None) -> Block:
    """Return a record's sequences; without `step`, no critical ones. An interval has its first beat's label."""
    rr = (np.diff(record["rpeaks"]) / rate_hz).astype(np.float32)
    labels = is_inside(record["rpeaks"][:-1], record["af_intervals"]).astype(np.int8)
    boundaries = np.flatnonzero(np.diff(labels)).tolist() if step else []
    placed = starts(len(rr), spacing, boundaries, step or int)
    firsts = np.array([start.position for start in placed], np.int64)[:, None]
    members = firsts + np.arange(spacing.length)
    return Block(
        {
            "interval": firsts + np.array([0, spacing.length]),
            "origin": [start.origin for start in placed],
            "rr": rr[members],
            "af_mask": labels[members],
        }
    )
