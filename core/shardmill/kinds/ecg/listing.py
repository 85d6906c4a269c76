"""Finding the records under SRC, and checking from their headers that they belong together."""

import os
import re
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from shardmill.errors import DataError, UsageError, counted, some
from shardmill.inputs.folders import files_under
from shardmill.kinds.ecg.header import Header, read_header
from shardmill.kinds.ecg.settings import RecordSettings
from shardmill.kinds.ecg.signals import choose_channels
from shardmill.pipeline.job import Source

_CPSC_SUBJECT = r"^data_(\d+)_\d+$"


class Record(NamedTuple):
    """A source's `place`: its header, and the annotation files that it has."""

    header: str
    annotations: str | None
    beat_annotations: str | None


@dataclass(frozen=True)
class Listing:
    sources: list[Source]
    attrs: dict[str, Any]
    warnings: list[str]


class _Layout(NamedTuple):
    key: str
    rate_hz: float
    leads: tuple[str, ...]


def list_records(paths: Sequence[Path], settings: RecordSettings, limit: int | None) -> Listing:
    """Return a source for each header, in order of name. Segments belong to their record."""
    in_folders = [file for path in paths if path.is_dir() for _, file in files_under(path)]
    given = [path for path in paths if not path.is_dir()]
    for path in given:
        if path.suffix.lower() != ".hea":
            raise UsageError(f"{path}: is not a WFDB header. Give a record's .hea file, or a folder of records.")
    # A header's annotations lie beside it.
    files = in_folders + [
        str(folder / name) for folder in {path.parent for path in given} for name in os.listdir(folder)
    ]
    by_suffix = {(stem, suffix[1:].lower()): file for file in files for stem, suffix in [os.path.splitext(file)]}
    headers = [file for file in in_folders if file.lower().endswith(".hea")] + list(map(str, given))
    headers = list({os.path.abspath(file): file for file in headers}.values())
    if not headers:
        raise DataError(f"{some(paths)}: holds no WFDB header (.hea). Give the folder that has the records.")
    sources, layouts, named = [], {}, set()
    for file in headers:
        stem = os.path.splitext(file)[0]
        key = os.path.basename(stem)
        record = Record(file, by_suffix.get((stem, settings.annotator)), by_suffix.get((stem, settings.beat_annotator)))
        try:
            header = read_header(file)
            named.update(header.files()[1:])
            leads = tuple(header.channels[number].name for number in choose_channels(header, settings.leads))
            sources.append(_source(key, header, record, len(leads), settings))
            layouts[file] = _Layout(key, settings.resample or header.rate_hz, leads)
        except DataError as error:
            sources.append(Source(key, (file,), place=record, error=str(error)))
    sources = sorted((source for source in sources if source.place.header not in named), key=lambda one: one.key)
    attrs, warnings = _common_layout([layouts[one.place.header] for one in sources[:limit] if not one.error], settings)
    orphans = [
        file
        for file in in_folders
        if file.lower().endswith((".dat", ".mat")) and file not in named and (file[:-4], "hea") not in by_suffix
    ]
    if orphans:
        warnings.append(f"Passed over {counted(len(orphans), 'signal file')} without a .hea header: {some(orphans)}.")
    return Listing(sources, attrs, warnings)


def _source(key: str, header: Header, record: Record, lead_count: int, settings: RecordSettings) -> Source:
    match = re.search(settings.subject_pattern or _CPSC_SUBJECT, key)
    subject = match[1 if match.re.groups else 0] if match else None if settings.subject_pattern else key
    if not subject:
        raise DataError(f"{header.path}: --subject-pattern finds no subject in {key!r}. Change the pattern.")
    annotations = [file for file in record[1:] if file]
    size = None
    if header.length:
        size = int(4 * lead_count * header.length * (settings.resample or header.rate_hz) / header.rate_hz)
    data = {"subject": subject, "annotated": [file is not None for file in record[1:]]}
    return Source(key, (*header.files(), *annotations), data, record, size)


def _common_layout(layouts: Sequence[_Layout], settings: RecordSettings) -> tuple[dict[str, Any], list[str]]:
    def variety(describe: Callable[[_Layout], str]) -> str | None:
        keys = defaultdict(list)
        for layout in layouts:
            keys[describe(layout)].append(layout.key)
        return some((f"{value} ({some(named, 3)})" for value, named in keys.items()), 6) if len(keys) > 1 else None

    if not layouts:
        return {}, []
    if rates := variety(lambda layout: f"{layout.rate_hz:.10g} Hz"):
        raise DataError(f"The records have different sampling rates: {rates}. Pass --resample HZ, or keep them apart.")
    if counts := variety(lambda layout: counted(len(layout.leads), "lead")):
        raise DataError(f"The records have different numbers of leads: {counts}. Choose some with --leads.")
    rate_hz = layouts[0].rate_hz
    if settings.band_pass and settings.filter_band[1] >= rate_hz / 2:
        raise UsageError(
            f"--filter-band must end below half the sampling rate, which is {rate_hz / 2:g} Hz for "
            f"{layouts[0].key}. Lower it, or pass --no-band-pass."
        )
    names = ["/".join(dict.fromkeys(lead)) for lead in zip(*(layout.leads for layout in layouts), strict=True)]
    differing = variety(lambda layout: "+".join(layout.leads))
    warnings = [f"The records' leads have different names: {differing}."] if differing else []
    return {"rate_hz": int(rate_hz) if rate_hz == int(rate_hz) else rate_hz, "leads": names}, warnings
