"""WFDB headers. The wfdb package's parser is slow to import, and reads a damaged number as a default."""

import math
import os
import re
from dataclasses import dataclass, replace

from shardmill.errors import DataError
from shardmill.inputs.text import read_bytes
from shardmill.kinds.ecg.settings import MAX_RATE_HZ

MAX_HEADER_BYTES = 10_000_000
MAX_SAMPLES = 2**31 - 1

BYTES_PER_VALUE = {8: 1, 16: 2, 24: 3, 32: 4, 61: 2, 80: 1, 160: 2, 212: 1.5, 310: 4 / 3, 311: 4 / 3}
_FLAC_FORMATS = (508, 516, 524)

_FORMAT = re.compile(r"(\d+)(?:x(\d+))?(?::(\d+))?(?:\+(\d+))?")
_GAIN = re.compile(r"([^(/]+)(?:\(([-+]?\d{1,18})\))?(?:/(.*))?")
_WHOLE = re.compile(r"[-+]?\d{1,18}")
_ABSENT = "~"


@dataclass(frozen=True)
class Channel:
    """One signal line. `file` is a name within the header's folder."""

    file: str
    format: int
    per_frame: int
    skew: int
    byte_offset: int
    gain: float
    baseline: int
    unit: str
    checksum: int | None
    name: str


@dataclass(frozen=True)
class Header:
    """A record with `segments` has the channels of its first one, which may only state the layout."""

    path: str
    rate_hz: float
    length: int | None
    channels: tuple[Channel, ...]
    comments: tuple[str, ...]
    segments: tuple["Header", ...] = ()

    def beside(self, name: str) -> str:
        return os.path.join(os.path.dirname(self.path), name)

    def files(self) -> list[str]:
        """Return the paths of the header and of everything that it names."""
        if self.segments:
            named = [file for segment in self.segments for file in segment.files()]
        else:
            named = [self.beside(channel.file) for channel in self.channels if channel.file != _ABSENT]
        return list(dict.fromkeys([self.path, *named]))


def read_header(path: str, *, is_segment: bool = False) -> Header:
    """Read a header, and those of its segments, or raise DataError."""
    content = read_bytes(path, MAX_HEADER_BYTES)
    encoding = "utf-16" if content[:2] in (b"\xff\xfe", b"\xfe\xff") else "utf-8-sig"
    try:
        text = content.decode(encoding)
    except UnicodeDecodeError:
        # Only comments, and the sign in "µV", can be outside ASCII.
        text = content.decode("latin-1")
    numbered = [(number, line.strip()) for number, line in enumerate(re.split(r"\r\n?|\n", text.rstrip("\x1a")), 1)]
    comments = tuple(" ".join(line.strip("#\0").split()) for _, line in numbered if line.startswith("#"))
    lines = [(number, line) for number, line in numbered if line and not line.startswith("#")]
    number = 1
    try:
        if not lines:
            raise ValueError("there is no record line")
        number, line = lines[0]
        segment_count, channel_count, rate_hz, length = _record_line(line)
        expected = segment_count or channel_count
        if len(lines) - 1 != expected:
            what = "segments" if segment_count else "signals"
            raise ValueError(f"it promises {expected} {what}, but {len(lines) - 1} lines follow")
        header = Header(path, rate_hz, length, (), comments)
        channels: list[Channel] = []
        names = []
        for number, line in lines[1:]:  # noqa: B007
            if segment_count:
                names.append(_segment_line(line, is_segment))
            else:
                channels.append(_signal_line(line, len(channels)))
    except ValueError as error:
        raise DataError(f"{path}: damaged header, line {number}: {error}. Copy the file again, or mend it.") from None
    if not segment_count:
        return replace(header, channels=tuple(channels))
    segments = [read_header(header.beside(f"{name}.hea"), is_segment=True) for name in names if name != _ABSENT]
    if not segments or any(segment.rate_hz != rate_hz for segment in segments):
        raise DataError(f"{path}: has no segment, or one at another rate than {rate_hz:g} Hz. Mend the headers.")
    return replace(header, channels=segments[0].channels, segments=tuple(segments))


def _record_line(line: str) -> tuple[int, int, float, int | None]:
    name, *words = line.split()
    if not words:
        raise ValueError("expected 'name signals rate length'")
    segment_count = _whole(name.partition("/")[2], "number of segments", 1) if "/" in name else 0
    channel_count = _whole(words[0], "number of signals", 0)
    rate_hz = _real(words[1].partition("/")[0], "sampling rate") if len(words) > 1 else 250.0
    if not 0 < rate_hz <= MAX_RATE_HZ:
        raise ValueError(f"the sampling rate {rate_hz:g} Hz is not between 0 and {MAX_RATE_HZ:,}")
    length = _whole(words[2], "length", 0) if len(words) > 2 else 0
    return segment_count, channel_count, rate_hz, length or None


def _segment_line(line: str, is_segment: bool) -> str:
    words = line.split()
    if is_segment or len(words) != 2:
        raise ValueError("a segment cannot have segments" if is_segment else "expected 'segment length'")
    _whole(words[1], "segment length", 0)
    return _local_name(words[0])


def _signal_line(line: str, number: int) -> Channel:
    file, *words = line.split(None, 8)
    layout = _FORMAT.fullmatch(words[0]) if words else None
    if not layout:
        raise ValueError("expected 'file format gain ...'")
    code, per_frame, skew, byte_offset = (_whole(part or "0", "format", 0) for part in layout.groups())
    if code not in (*BYTES_PER_VALUE, *_FLAC_FORMATS) and file != _ABSENT:
        raise ValueError(f"{code} is not a signal format")
    scale = _GAIN.fullmatch(words[1] if len(words) > 1 else "0")
    if not scale:
        raise ValueError(f"{words[1]!r} is not a gain")
    # Resolution, zero, first value, checksum and block size; the last ones may be left out before a name.
    numbers: list[int] = []
    for word in words[2:7]:
        if not _WHOLE.fullmatch(word):
            break
        numbers.append(int(word))
    name = words[2 + len(numbers) :]
    if len(numbers) < 5 and any(_WHOLE.fullmatch(word) for word in name[1:-1]):
        raise ValueError(f"{name[0]!r} is not a whole number")
    return Channel(
        file=_local_name(file),
        format=code,
        per_frame=per_frame or 1,
        skew=skew,
        byte_offset=byte_offset,
        gain=_real(scale[1], "gain") or 200.0,
        baseline=int(scale[2]) if scale[2] else numbers[1] if len(numbers) > 1 else 0,
        unit=scale[3] or "mV",
        checksum=numbers[3] if len(numbers) > 3 else None,
        name=" ".join(name) or f"signal {number}",
    )


def _local_name(name: str) -> str:
    if "/" in name or "\0" in name or name in (".", ".."):
        raise ValueError(f"{name!r} is not a file beside the header")
    return name


def _whole(word: str, what: str, least: int) -> int:
    if not _WHOLE.fullmatch(word) or not least <= int(word) <= MAX_SAMPLES:
        raise ValueError(f"the {what} {word[:30]!r} is not a whole number from {least} to {MAX_SAMPLES:,}")
    return int(word)


def _real(word: str, what: str) -> float:
    try:
        if math.isfinite(number := float(word)):
            return number
    except ValueError:
        pass
    raise ValueError(f"the {what} {word[:30]!r} is not a number")
