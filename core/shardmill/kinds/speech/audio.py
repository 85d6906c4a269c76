"""Decoding audio with libsndfile, without trusting the length that a header declares."""

import os
import re
from collections.abc import Iterator
from contextlib import closing

import numpy as np
import soundfile
from numpy.typing import NDArray

from shardmill.errors import DataError, counted
from shardmill.kinds.speech.settings import MAX_RATE_HZ, MIN_RATE_HZ
from shardmill.kinds.speech.utterances import Segment

Samples = NDArray[np.float32]

MAX_HOURS = 12
_OVERSHOOT_SECONDS = 0.5
_BLOCK_VALUES = 1 << 20
# Writers that cannot seek back declare this many bytes or more, up to 2**32 - 1.
_STREAMED_BYTES = 0x7F000000
_UNKNOWN_FRAMES = 2**62
_MP3_FRAME_SAMPLES = 1152
_HEAD_BYTES = 1024
_SHORT_CHUNK = re.compile(r"^\s*(?:data|SSND|Data Size|riff|Riff size)\s*: (\d+) \(should be (\d+)\)", re.MULTILINE)
_MEND = "Copy it again, or leave it out."


class OutsideError(Exception):
    """A segment does not lie in its recording. The message says how."""


class _File(soundfile.SoundFile):  # type: ignore[misc]
    def seekable(self) -> bool:
        # Otherwise soundfile seeks after each read, which costs time and garbles the next MP3 frame.
        return False

    def seeks_exactly(self) -> bool:
        return bool(super().seekable() and self.format not in ("MP3", "OGG") and self.frames < _UNKNOWN_FRAMES)


class Recording:
    """An open audio file. Raises DataError if it is damaged.

    Where seeking is not exact, the file is decoded from its start, once: segments must then be read
    in the order of their starts.
    """

    def __init__(self, path: str) -> None:
        self._path = path
        try:
            self._file = _File(os.fsencode(path))
        except soundfile.LibsndfileError as error:
            raise DataError(f"{path}: {_why_unreadable(path, error.error_string)}") from None
        self.rate_hz: int = self._file.samplerate
        self.seeks_exactly = self._file.seeks_exactly()
        self._position = 0
        # The samples just before `_position`, which the next segment may overlap.
        self._held: Samples = np.empty((0, self._file.channels), np.float32)
        if fault := self._header_fault():
            self.close()
            raise DataError(f"{path}: {fault}")

    def close(self) -> None:
        self._file.close()

    def read(self, segment: Segment, reduction: str) -> Samples:
        """Return a segment as one channel at the file's own rate, or raise OutsideError."""
        first, count = segment.bounds(self.rate_hz)
        if segment.start < 0 or (segment.end is not None and segment.end <= segment.start):
            raise OutsideError("its start is below 0" if segment.start < 0 else "its start is not before its end")
        if segment.channel is not None and segment.channel >= self._file.channels:
            raise OutsideError(
                f"it is on channel {segment.channel}, counted from 0, of {counted(self._file.channels, 'channel')}"
            )
        try:
            parts = [_one_channel(block, segment.channel, reduction) for block in self._stretch(first, count)]
        except soundfile.LibsndfileError as error:
            cause = error.error_string.removeprefix("Error : ").rstrip(".")
            raise DataError(f"{self._path}: cut off or damaged ({cause}). {_MEND}") from None
        samples = parts[0] if len(parts) == 1 else np.concatenate([np.empty(0, np.float32), *parts])
        if not len(samples) and count != 0:
            if not self._position:
                raise DataError(f"{self._path}: {_why_without_samples(self._path, self._file.format)}")
            raise OutsideError(f"it starts after the recording's end at {self._position / self.rate_hz:.2f} s")
        if count is not None and count - len(samples) > _OVERSHOOT_SECONDS * self.rate_hz:
            raise OutsideError(f"it ends {(count - len(samples)) / self.rate_hz:.2f} s after the recording does")
        if self._file.subtype in ("FLOAT", "DOUBLE") and not np.isfinite(samples).all():
            raise DataError(f"{self._path}: holds samples that are NaN or infinite. Make it again, or leave it out.")
        return samples

    def _stretch(self, first: int, count: int | None) -> Iterator[Samples]:
        """Yield `count` samples of all channels in blocks, or as many as there are."""
        most = MAX_HOURS * 3600 * self.rate_hz
        stop = first + (most + 1 if count is None else min(count, most + 1))
        if self._file.frames < _UNKNOWN_FRAMES and min(self._file.frames, stop) - first > most:
            raise self._too_long()
        if self.seeks_exactly:
            if first != self._position:
                self._position = self._file.seek(first) if first < self._file.frames else self._file.frames
            yield from self._blocks(stop)
            return
        held = self._held[max(0, len(self._held) - (self._position - first)) :]
        for _ in self._blocks(first):
            pass
        self._held = held if stop <= self._position else np.concatenate([held, *self._blocks(stop)])
        if self._position - first > most:
            raise self._too_long()
        yield self._held[:count]

    def _blocks(self, stop: int) -> Iterator[Samples]:
        """Decode up to the sample `stop`, or to the end."""
        while (wanted := min(min(stop, self._file.frames) - self._position, _BLOCK_VALUES // self._file.channels)) > 0:
            block = self._file.read(wanted, "float32", always_2d=True)
            self._position += len(block)
            yield block
            if len(block) < wanted:
                if self._ended_early():
                    raise DataError(f"{self._path}: {_cut_off(self._position, self._file.frames, 'samples')}")
                return

    def _too_long(self) -> DataError:
        return DataError(f"{self._path}: an utterance may last {MAX_HOURS} hours at most. List it in segments.")

    def _ended_early(self) -> bool:
        missing = self._file.frames - self._position
        if self._file.format == "MP3":
            # Without such a tag, the length is only a guess from the first frame's bit rate.
            return bool(missing > 4 * _MP3_FRAME_SAMPLES) and _has_length_tag(self._path)
        return bool(self._file.format == "FLAC" and self._file.frames < _UNKNOWN_FRAMES)

    def _header_fault(self) -> str | None:
        """libsndfile reads what is left of a cut-off file without complaint; only its log tells."""
        if not MIN_RATE_HZ <= self.rate_hz <= MAX_RATE_HZ:
            return f"its header gives {self.rate_hz:,} Hz, outside {MIN_RATE_HZ:,} to {MAX_RATE_HZ:,}. {_MEND}"
        log = self._file.extra_info
        if chunk := _SHORT_CHUNK.search(log):
            declared, found = int(chunk[1]), int(chunk[2])
            # Some writers count the header in, or a last byte of padding.
            if found + 64 < declared < (_UNKNOWN_FRAMES if self._file.format in ("RF64", "W64") else _STREAMED_BYTES):
                return _cut_off(found, declared, "bytes of audio")
        if "lacks an end-of-stream bit" in log and "Junk after the last page" in log:
            return f"cut off in the middle of an Ogg page. {_MEND}"
        if self._file.format == "NIST":
            count = re.search(rb"sample_count -i (\d{1,18})", _head(self._path))
            # Some corpora count the samples of all channels together.
            if count and int(count[1]) > self._file.frames and int(count[1]) != self._file.frames * self._file.channels:
                return _cut_off(self._file.frames, int(count[1]), "samples")
        return None


def must_be_read_in_order(path: str) -> bool:
    try:
        with closing(Recording(path)) as recording:
            return not recording.seeks_exactly
    except (DataError, OSError):
        return False


def _one_channel(block: Samples, channel: int | None, reduction: str) -> Samples:
    if channel is None and reduction == "mean" and block.shape[1] > 1:
        mean: Samples = np.einsum("ij->i", block) / np.float32(block.shape[1])
        return mean
    return np.ascontiguousarray(block[:, channel or 0])


def _why_without_samples(path: str, container: str) -> str:
    size = os.path.getsize(path)
    if container.startswith("WAV") and size > _HEAD_BYTES:
        return (
            f"has {size:,} bytes, but its header declares no samples, as after a recording that broke off. "
            "Repair it: sox --ignore-length IN.wav OUT.wav"
        )
    return f"has a header, but no samples. {_MEND}"


def _cut_off(found: int, declared: int, unit: str) -> str:
    return f"cut off: it has {found:,} {unit}, but its header promises {declared:,}. {_MEND}"


def _head(path: str, offset: int = 0) -> bytes:
    with open(path, "rb") as file:
        file.seek(offset)
        return file.read(_HEAD_BYTES)


def _has_length_tag(path: str) -> bool:
    head = _head(path)
    if head.startswith(b"ID3"):
        # That tag's size has seven bits to a byte.
        head = _head(path, 10 + sum(byte << 7 * place for place, byte in enumerate(head[9:5:-1])))
    return b"Xing" in head[:64] or b"Info" in head[:64]


def _why_unreadable(path: str, cause: str) -> str:
    head = _head(path)
    if not head:
        return f"the file is empty. {_MEND}"
    if head.startswith(b"NIST") and b"shorten" in head:
        return "Shorten-compressed SPHERE cannot be read. Convert it: sph2pipe -f wav IN.sph OUT.wav"
    if head[4:8] == b"ftyp":
        return "M4A and MP4 cannot be read. Convert it: ffmpeg -i IN.m4a OUT.flac"
    if head.startswith(b"version https://git-lfs"):
        return "is only a Git LFS pointer. Fetch the audio: git lfs pull"
    return (
        f"damaged, or not audio that libsndfile reads ({cause.rstrip('.')}). "
        "Copy it again, or convert it: ffmpeg -i IN OUT.flac"
    )
