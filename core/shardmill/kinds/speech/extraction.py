"""`preprocess speech`: one sample for each utterance."""

from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import closing
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from shardmill.errors import DataError
from shardmill.inputs.folders import source_paths
from shardmill.kinds.speech.audio import OutsideError, Recording, Samples, must_be_read_in_order
from shardmill.kinds.speech.corpora import list_utterances, suffix
from shardmill.kinds.speech.features import static_features
from shardmill.kinds.speech.filters import mel_weights
from shardmill.kinds.speech.normalizing import final_features
from shardmill.kinds.speech.resampling import resample
from shardmill.kinds.speech.settings import FeatureSettings
from shardmill.kinds.speech.utterances import Remarks, Segment, Utterance
from shardmill.pipeline.building import build, split_options
from shardmill.pipeline.job import Item, Job, Note, Skip, Source
from shardmill.pipeline.result import BuildResult
from shardmill.settings import PathLike, Progress
from shardmill.store.fields import FieldHint

_VERSION = 1
_LABELS = ("speaker", "gender", "text", "subset", "recording")
# Typical of speech corpora. They only place the shard boundaries.
_FILE_BYTES_A_SECOND = {"flac": 18_000, "mp3": 6000, "ogg": 6000, "oga": 6000, "opus": 4000}
_PCM_BYTES_A_SECOND = 32_000

FIELDS = {"features": FieldHint(varying=(0,))}


def roles(fields: Sequence[str]) -> dict[str, Any]:
    """Without speakers, at least the segments of one recording stay together."""
    group = "recording" if "recording" in fields and "speaker" not in fields else "speaker"
    return {"content": ["features"], **({"group": group} if group in fields else {})}


def preprocess(
    sources: PathLike | Sequence[PathLike], out: PathLike, *, progress: Progress | None = None, **options: Any
) -> BuildResult:
    """Store the features of audio folders, LibriSpeech trees, Kaldi folders or CSV and TSV lists.

    `options` are the flags of `preprocess speech`.
    """
    settings, build_options = split_options(FeatureSettings, options)

    def make_job() -> Job:
        paths, remarks = source_paths(sources), Remarks(_filter_warnings(settings))
        utterances = list_utterances(paths, settings, remarks)
        labels = [name for name in _LABELS if any(getattr(one, name) is not None for one in utterances)]
        return Job(
            command="preprocess speech",
            kind="speech",
            version=_VERSION,
            inputs=paths,
            settings=settings,
            sources=_sources(utterances, labels),
            read=partial(_read_source, settings, labels),
            estimate=partial(_estimate, settings),
            identity=labels,
            fields=FIELDS,
            attrs={
                "feat_type": settings.feat_type,
                "sample_rate": settings.sample_rate,
                "frame_rate_hz": settings.sample_rate / settings.shift_samples,
                "delta_order": settings.delta_order,
                "use_cmvn": settings.use_cmvn,
            },
            roles=roles(labels),
            warnings=remarks.warnings,
            consulted=remarks.consulted,
        )

    return build(make_job, out, build_options, progress)


def _filter_warnings(settings: FeatureSettings) -> list[str]:
    empty = int((~mel_weights(settings).any(axis=0)).sum()) if settings.feat_type in ("fbank", "mfcc") else 0
    message = (
        f"Mel filters that cover no FFT bin, and so carry nothing: {empty} of {settings.mel_bins}. "
        "Lower --num-mel-bins, or raise --frame-length."
    )
    return [message] if empty else []


def _sources(utterances: Sequence[Utterance], labels: Sequence[str]) -> list[Source]:
    """Make a source of each utterance, but one of all the segments of a file in which we cannot seek.

    Its `data` has a row for each utterance: key, segment, and the labels.
    """
    uses = Counter(one.path for one in utterances if not one.error)
    joined: dict[str, list[Any]] = {
        path: [] for path, count in uses.items() if count > 1 and must_be_read_in_order(path)
    }
    sources = []
    for one in utterances:
        if one.error:
            sources.append(Source(one.key, error=one.error))
            continue
        rows = joined.get(one.path, [])
        rows.append((one.key, one.segment, *(getattr(one, name) for name in labels)))
        if len(rows) == 1:
            sources.append(Source(one.key, (one.path,), rows))
    return sources


def _estimate(settings: FeatureSettings, source: Source, file_bytes: int) -> float:
    whole = file_bytes / _FILE_BYTES_A_SECOND.get(suffix(source.files[0]), _PCM_BYTES_A_SECOND)
    seconds = 0.0
    for _, (start, end, in_samples, _), *_ in source.data:
        seconds += whole if end is None else min(whole, max(0, end - start) / (16_000 if in_samples else 1))
    columns = settings.static_columns * (1 + (settings.delta_order or 0))
    return seconds * settings.sample_rate / settings.shift_samples * columns * (2 if settings.dtype == "float16" else 4)


def _read_source(settings: FeatureSettings, labels: Sequence[str], source: Source) -> Iterator[Item]:
    path = source.files[0]
    with closing(Recording(path)) as recording:
        for key, segment, *values in sorted(source.data, key=lambda row: Segment(*row[1]).bounds(recording.rate_hz)[0]):
            try:
                samples = recording.read(Segment(*segment), settings.channel_reduction)
            except OutsideError as cause:
                yield Skip(key, str(cause))
                continue
            with np.errstate(all="ignore"):
                samples = resample(samples, recording.rate_hz, settings.sample_rate)
            if not settings.frame_count(len(samples)):
                yield Skip(key, f"{len(samples):,} samples are too few for a frame of {settings.window_samples:,}")
                continue
            features, constant = _features(samples, settings, key, path)
            known = dict(zip(labels, values, strict=True))
            if constant:
                yield Note("utterances with a constant column, which CMVN sets to 0")
            if known.get("speaker") is None:
                yield Note("utterances without a speaker, whose voices a split cannot keep apart (--speaker-pattern)")
            if "text" in known and known["text"] is None:
                yield Note("utterances without a transcript, stored with an empty text")
            # One name for all unknown speakers would tie them to one part.
            unknown = {"speaker": known.get("recording") or key, "recording": key}
            yield {
                "key": key,
                "features": features,
                **{name: unknown.get(name, "") if value is None else value for name, value in known.items()},
            }


def _features(samples: Samples, settings: FeatureSettings, key: str, path: str) -> tuple[NDArray[Any], int]:
    with np.errstate(all="ignore"):
        static = static_features(samples, settings, key)
        features, constant = final_features(
            static, settings.delta_order or 0, settings.delta_win_length, bool(settings.use_cmvn)
        )
    largest = max(-float(features.min()), float(features.max()))
    if not largest <= float(np.finfo(settings.dtype).max):
        way_out = "Use --dtype float32." if np.isfinite(largest) else "Check its level, and --sample-scale."
        raise DataError(f"{path}: gives values beyond the range of {settings.dtype}. {way_out}")
    return features.astype(settings.dtype, copy=False), constant
