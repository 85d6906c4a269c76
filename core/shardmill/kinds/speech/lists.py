"""CSV and TSV lists of utterances, as s3prl, SpeechBrain, Common Voice and people write them."""

import re
from collections.abc import Mapping, Sequence
from functools import partial
from pathlib import Path

from shardmill.errors import DataError
from shardmill.inputs.tables import read_table
from shardmill.kinds.speech.utterances import (
    WHOLE,
    AudioFinder,
    Segment,
    Utterance,
    gender_code,
    parse_segment,
    parse_time,
)

# The first name that a list has counts.
_COLUMNS = {
    "path": ("wav_path", "file_path", "wav", "path", "audio_path", "audio_filepath", "audio", "file_name", "filename"),
    "key": ("id", "utt_id", "utterance_id", "utt", "key"),
    "speaker": ("speaker", "spk_id", "speaker_id", "client_id", "spk"),
    "gender": ("gender", "sex"),
    "text": ("text", "wrd", "sentence", "transcript", "transcription", "words"),
    "subset": ("subset", "split"),
    "start_sec": ("start_sec", "start_s", "start_seconds", "start_time", "begin_time", "offset"),
    "end_sec": ("end_sec", "end_s", "end_seconds", "end_time", "stop_sec", "stop_time"),
    "start": ("start",),
    "stop": ("stop",),
    "duration": ("duration", "duration_s", "duration_sec", "duration_seconds", "dur"),
    "channel": ("channel", "channel_id", "chan"),
    "options": ("wav_opts",),
}
_UNITS = r"(_?(time|s|ms|msec|secs?|seconds|samples?|frames?))*"
_BOUND = re.compile(
    r"((t|time|seg|segment|utt|utterance|clip|audio|speech|sample|frame)_?)?"
    rf"(start|begin|end|stop|onset|offset|tmin|tmax|xmin|xmax){_UNITS}"
)
_LENGTH = re.compile(rf"(dur|duration|len|length){_UNITS}|(n|num)_?(samples|frames)")
_DATA_FOLDER = re.compile(r"^(?:\$\{?data_(?:folder|root)\}?|\{data_(?:folder|root)\})[/\\]*")


def read_list(path: Path, audio_root: Path | None) -> list[Utterance]:
    read = partial(
        read_table,
        path,
        is_first_row=lambda names: any(_bare(name) in _COLUMNS["path"] for name in names),
        expected="header with a column of audio files (path, wav, wav_path or file_path)",
    )
    # Common Voice's sentences have stray quotes, but R quotes every text, the header's too.
    table = read(quoted_tabs=False)
    if any(name.startswith('"') for name in table.columns):
        table = read(quoted_tabs=True)
    columns = [_bare(name) for name in table.columns]
    places = {
        role: columns.index(name) for role, names in _COLUMNS.items() for name in reversed(names) if name in columns
    }
    _check_bounds(path, columns, places)
    finder = AudioFinder(path, audio_root)
    utterances = []
    lines: dict[str, int] = {}
    channels: dict[str, str] = {}
    for line, cells in table.rows:
        row, where = {role: cells[place] for role, place in places.items()}, f"{path}: line {line}"
        for role, noun in (("path", "audio file"), ("key", "id")):
            if row.get(role) == "":
                raise DataError(f"{where} has no {noun}. Fill it in, or delete the line.")
        written, segment = _DATA_FOLDER.sub("", row["path"]), _segment(row, where)
        key = row.get("key") or (
            written if segment == WHOLE else f"{written}:{segment.start:.12g}-{segment.end or -1:.12g}"
        )
        if lines.setdefault(key, line) != line:
            raise DataError(f"{path}: lines {lines[key]} and {line} both have the id {key}. Keep one, or rename it.")
        # Lists count channels from 0 or from 1, and some mean a broadcaster.
        if channels.setdefault(written, row.get("channel", "")) != row.get("channel", ""):
            raise DataError(
                f"{where} wants another channel of {written}, but a list cannot choose one. "
                "Write a Kaldi folder, with the channel as the fifth word in segments."
            )
        file, error = finder.find(written)
        utterances.append(
            Utterance(
                key,
                file,
                segment,
                recording=written,
                speaker=row.get("speaker") or None,
                gender=gender_code(row.get("gender", "")) or None,
                text=row.get("text"),
                subset=row.get("subset") or None,
                error=error,
            )
        )
    is_cut = any(one.segment != WHOLE for one in utterances)
    return utterances if is_cut else [one._replace(recording=None) for one in utterances]


def _bare(column: str) -> str:
    """Return start_s for `Start (s)`."""
    return re.sub(r"[\W_]+", "_", column).strip("_")


def _check_bounds(path: Path, columns: Sequence[str], places: Mapping[str, int]) -> None:
    """A bound that was passed over, or read in the wrong unit, would silently give other audio."""
    in_seconds, in_samples = {"start_sec", "end_sec"} & places.keys(), {"start", "stop"} & places.keys()
    unknown = [name for place, name in enumerate(columns) if _BOUND.fullmatch(name) and place not in places.values()]
    if in_seconds == {"start_sec"} and "duration" not in places:
        unknown += filter(_LENGTH.fullmatch, columns)
    if len(in_seconds) == 2 or (len(in_samples) == 2 and not in_seconds):
        return
    if in_seconds and in_samples:
        cause = "mixes seconds and samples in its columns"
    elif in_samples == {"start"}:
        cause = "without a column stop, start could be in seconds or in samples"
    elif unknown:
        cause = f"the column {unknown[0]} looks like a segment's bound, but is not one that shardmill reads"
    else:
        return
    raise DataError(f"{path}: {cause}. Name the columns start_sec and end_sec, or start and stop for samples.")


def _segment(row: Mapping[str, str], where: str) -> Segment:
    start, end = row.get("start_sec", ""), row.get("end_sec", "")
    if start and "end_sec" not in row and row.get("duration"):
        end = repr(parse_time(start, where) + parse_time(row["duration"], where))
    if start or end:
        return parse_segment(start, end, where)
    counts = {**row, **dict(re.findall(r"\b(start|stop):\s*(\S+)", row.get("options", "")))}
    return parse_segment(counts.get("start", ""), counts.get("stop", ""), where, in_samples=True)
