"""`preprocess ecg`: one sample for each WFDB record."""

from collections.abc import Iterator, Sequence
from fractions import Fraction
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from shardmill.errors import DataError
from shardmill.inputs.folders import source_paths
from shardmill.kinds.ecg.annotations import DIAGNOSES, UNKNOWN, Annotations, af_episodes, diagnosis, read_annotations
from shardmill.kinds.ecg.filters import Cleaning, tap_count
from shardmill.kinds.ecg.header import MAX_SAMPLES, Header, read_header
from shardmill.kinds.ecg.listing import Record, list_records
from shardmill.kinds.ecg.settings import RecordSettings
from shardmill.kinds.ecg.signals import choose_channels, read_leads
from shardmill.pipeline.building import build, split_options
from shardmill.pipeline.job import Item, Job, Note, Source
from shardmill.pipeline.result import BuildResult
from shardmill.settings import PathLike, Progress
from shardmill.store.fields import FieldHint

_VERSION = 1
# The resampler's filter grows with the terms of the ratio.
_MAX_RATIO_TERM = 100_000

ROLES = {"group": "subject", "stratify": "diagnosis", "content": ["signal"]}


def preprocess(
    sources: PathLike | Sequence[PathLike], out: PathLike, *, progress: Progress | None = None, **options: Any
) -> BuildResult:
    """Store WFDB records, given as .hea files or folders. `options` are the flags of `preprocess ecg`."""
    settings, build_options = split_options(RecordSettings, options)

    def make_job() -> Job:
        paths = source_paths(sources)
        listing = list_records(paths, settings, build_options.limit)
        return Job(
            command="preprocess ecg",
            kind="ecg",
            version=_VERSION,
            inputs=paths,
            settings=settings,
            sources=listing.sources,
            read=partial(read_record, settings),
            fields={
                "diagnosis": FieldHint(classes=DIAGNOSES),
                "signal": FieldHint(unit="mV", varying=(1,)),
                "rpeaks": FieldHint(unit="samples", varying=(0,)),
                "af_intervals": FieldHint(unit="samples", varying=(0,)),
            },
            attrs=listing.attrs,
            roles=ROLES,
            warnings=listing.warnings,
        )

    return build(make_job, out, build_options, progress)


def read_record(settings: RecordSettings, source: Source) -> Iterator[Item]:
    record: Record = source.place
    header = read_header(record.header)
    leads = read_leads(header, choose_channels(header, settings.leads))
    cleaning = _cleaning(header, settings, len(leads[0].values))
    signal = np.empty((len(leads), cleaning.length(len(leads[0].values))), np.float32)
    with np.errstate(all="ignore"):
        for lead, row in zip(leads, signal, strict=True):
            cleaning.apply(lead, row)
        # One pass finds NaN and infinity alike.
        if not np.isfinite(signal.sum()):
            raise DataError(f"{header.path}: its gain gives values beyond any voltage. Mend the header.")
    yield Note("missing samples, filled in by straight lines", sum(len(lead.missing) for lead in leads))
    yield Note(
        "leads without any sample, stored as zeros", sum(len(lead.missing) == len(lead.values) for lead in leads)
    )
    yield Note(
        "leads that fail their header's checksum, so may be damaged", sum(lead.checksum_differs for lead in leads)
    )
    if settings.leads is None:
        yield Note("signals left out because they are not in mV", len(header.channels) - len(leads))

    def stored_times(times: Sequence[int] | NDArray[np.int64], annotations: Annotations) -> NDArray[np.int64]:
        scale = cleaning.rate_hz / (annotations.rate_hz or header.rate_hz)
        return np.array(np.rint(np.multiply(times, scale)), np.int64)

    length = signal.shape[1]
    beats, episodes = np.empty(0, np.int64), np.empty((0, 2), np.int64)
    if record.annotations:
        annotations = read_annotations(record.annotations)
        beats = stored_times(annotations.beats, annotations)
        times = stored_times([time for time, _ in annotations.rhythms], annotations).tolist()
        episodes = af_episodes(
            [(time, text) for time, (_, text) in zip(times, annotations.rhythms, strict=True)], length
        )
    if record.beat_annotations and not len(beats):
        annotations = read_annotations(record.beat_annotations)
        beats = stored_times(annotations.beats, annotations)
    # Rounding to a lower rate can put the last beat just past the end.
    if cleaning.ratio < 1:
        beats[beats == length] = length - 1
    inside = beats[(beats >= 0) & (beats < length)]
    yield Note("beats outside their record, left out", len(beats) - len(inside))
    yield Note(f"records without a .{settings.annotator} file, stored with diagnosis -1", not record.annotations)
    yield Note("records whose annotations have no beats", bool(record.annotations) and not len(inside))
    yield {
        "key": source.key,
        "subject": source.data["subject"],
        "diagnosis": np.int8(diagnosis(header.comments, episodes, inside, length) if record.annotations else UNKNOWN),
        "signal": signal,
        # Some files mark a beat once for each lead.
        "rpeaks": inside[np.diff(inside, prepend=-1) > 0],
        "af_intervals": episodes,
    }


def _cleaning(header: Header, settings: RecordSettings, file_length: int) -> Cleaning:
    rate_hz = settings.resample or header.rate_hz
    cleaning = Cleaning(settings, rate_hz, Fraction(str(rate_hz)) / Fraction(str(header.rate_hz)))
    length = cleaning.length(file_length)
    if max(cleaning.ratio.numerator, cleaning.ratio.denominator) > _MAX_RATIO_TERM or length > MAX_SAMPLES:
        raise DataError(
            f"{header.path}: {header.rate_hz} Hz cannot be brought to {rate_hz:g} Hz: the ratio is no simple "
            "fraction, or the record would be too long. Choose another --resample."
        )
    if not length:
        raise DataError(f"{header.path}: its signal has no samples. Copy the record again, or leave it out.")
    if settings.band_pass and length <= 3 * tap_count(rate_hz):
        raise DataError(
            f"{header.path}: {length:,} samples are too few for the band-pass, which needs more than "
            f"{3 * tap_count(rate_hz):,}. Leave the record out, or pass --no-band-pass."
        )
    return cleaning
