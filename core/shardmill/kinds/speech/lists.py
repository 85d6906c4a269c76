"""CSV and TSV lists of utterances, as s3prl, SpeechBrain, Common Voice and people write them."""

import re
from collections.abc import Mapping
from pathlib import Path

from shardmill.errors import DataError
from shardmill.inputs.tables import read_table
from shardmill.kinds.speech.utterances import AudioFinder, Segment, Utterance, gender_code, parse_segment, parse_time

# The first name that a list has counts.
_COLUMNS = {
    "path": ("wav_path", "file_path", "wav", "path", "audio_path", "audio_filepath", "audio", "file_name", "filename"),
    "key": ("id", "utt_id", "utterance_id", "utt", "key"),
    "speaker": ("speaker", "spk_id", "speaker_id", "client_id", "spk"),
    "gender": ("gender", "sex"),
    "text": ("text", "wrd", "sentence", "transcript", "transcription", "words"),
    "subset": ("subset", "split"),
    "start_sec": ("start_sec", "start_time", "offset"),
    "end_sec": ("end_sec", "end_time"),
    "start": ("start",),
    "stop": ("stop",),
    "duration": ("duration",),
    "options": ("wav_opts",),
}
_DATA_FOLDER = re.compile(r"^(?:\$\{?data_(?:folder|root)\}?|\{data_(?:folder|root)\})[/\\]*")


def read_list(path: Path, audio_root: Path | None) -> list[Utterance]:
    table = read_table(
        path,
        is_first_row=lambda names: any(name in _COLUMNS["path"] for name in names),
        expected="header with a column of audio files (path, wav, wav_path or file_path)",
        quoted_tabs=False,
    )
    places = {
        role: table.columns.index(name)
        for role, names in _COLUMNS.items()
        for name in reversed(names)
        if name in table.columns
    }
    if "end" in table.columns and not {"end_sec", "stop"} & places.keys():
        raise DataError(
            f"{path}: the column end could be in seconds or in samples. "
            "Name the columns start_sec and end_sec, or start and stop for samples."
        )
    finder = AudioFinder(path, audio_root)
    utterances = []
    lines: dict[str, int] = {}
    for line, cells in table.rows:
        row, where = {role: cells[place] for role, place in places.items()}, f"{path}: line {line}"
        for role, noun in (("path", "audio file"), ("key", "id")):
            if row.get(role) == "":
                raise DataError(f"{where} has no {noun}. Fill it in, or delete the line.")
        written, segment = _DATA_FOLDER.sub("", row["path"]), _segment(row, where)
        is_part = segment.start != 0 or segment.end is not None
        key = row.get("key") or (f"{written}:{segment.start:.12g}-{segment.end or -1:.12g}" if is_part else written)
        if lines.setdefault(key, line) != line:
            raise DataError(f"{path}: lines {lines[key]} and {line} both have the id {key}. Keep one, or rename it.")
        file, error = finder.find(written)
        utterances.append(
            Utterance(
                key,
                file,
                segment,
                recording=written if is_part else None,
                speaker=row.get("speaker") or None,
                gender=gender_code(row.get("gender", "")) or None,
                text=row.get("text"),
                subset=row.get("subset") or None,
                error=error,
            )
        )
    return utterances


def _segment(row: Mapping[str, str], where: str) -> Segment:
    start, end = row.get("start_sec", ""), row.get("end_sec", "")
    if start and "end_sec" not in row and row.get("duration"):
        end = repr(parse_time(start, where) + parse_time(row["duration"], where))
    if start or end:
        return parse_segment(start, end, where)
    counts = {**row, **dict(re.findall(r"\b(start|stop):\s*(\S+)", row.get("options", "")))}
    return parse_segment(counts.get("start", ""), counts.get("stop", ""), where, in_samples=True)
