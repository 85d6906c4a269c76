"""WFDB annotation files, and the beats and AF episodes in them."""

import re
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from shardmill.errors import DataError
from shardmill.inputs.text import read_bytes

MAX_ANNOTATION_BYTES = 200_000_000
DIAGNOSES = ("N", "AFf", "AFp")
UNKNOWN = -1

_CLASS_COMMENTS = ("non atrial fibrillation", "persistent atrial fibrillation", "paroxysmal atrial fibrillation")
_IS_BEAT = np.isin(np.arange(64), [*range(1, 14), 25, 30, 34, 35, 38, 41])
_SKIP, _TEXT = 59, 63


@dataclass(frozen=True)
class Annotations:
    """Times in samples at `rate_hz`, or at the record's rate if the file states none."""

    beats: NDArray[np.int64]
    rhythms: list[tuple[int, str]]
    rate_hz: float | None


def read_annotations(path: str) -> Annotations:
    """Read a file in the MIT format, or raise DataError."""
    content = read_bytes(path, MAX_ANNOTATION_BYTES)
    words = np.frombuffer(content, "<u2", len(content) // 2)
    codes = words >> 10
    skips, texts, end = _find_payloads(words, codes)
    if end is None or any(content[2 * end :]):
        cause = "it stops before its end mark" if end is None else "data follows its end mark"
        raise DataError(f"{path}: damaged annotation file: {cause}. Copy the file again.")

    # Payload words can look like anything, so they are masked out: +1 where one starts, -1 after it.
    edges = np.zeros(len(words) + 1, np.int8)
    text_bytes = (words[texts] & 1023).astype(np.int64)
    edges[np.concatenate([skips, texts]) + 1] += 1
    edges[np.concatenate([skips + 3, texts + 1 + (text_bytes + 1) // 2])] -= 1
    is_annotation = (edges[:-1].cumsum() == 0) & (codes < _SKIP)
    steps = np.where(is_annotation, words & 1023, 0).astype(np.int64)
    steps[skips] = (words[skips + 1].astype(np.uint32) << 16 | words[skips + 2]).view(np.int32)
    times = steps.cumsum()

    rhythms, rate_hz = [], None
    first_letters = words[texts + 1] & 255
    for place in texts[(first_letters == ord("(")) | (first_letters == ord("#"))].tolist():
        text = content[2 * place + 2 : 2 * place + 2 + (int(words[place]) & 1023)].decode("latin-1")
        if text.startswith("("):
            rhythms.append((int(times[place]), text.partition("\0")[0].rstrip()))
        elif stated := re.match(r"## time resolution: *(\d{1,9}(?:\.\d*)?)", text):
            rate_hz = float(stated[1]) or None
    return Annotations(np.sort(times[is_annotation & _IS_BEAT[codes]]), rhythms, rate_hz)


def _find_payloads(
    words: NDArray[np.uint16], codes: NDArray[np.uint16]
) -> tuple[NDArray[np.int64], NDArray[np.int64], int | None]:
    """Return the places of the long skips, of the texts, and of the end mark. Only these need a loop."""
    candidates = np.flatnonzero((codes == _SKIP) | (codes == _TEXT) | (words == 0))
    skips, texts = [], []
    free, end = 0, None
    for place, word in zip(candidates.tolist(), words[candidates].tolist(), strict=True):
        if place < free:
            continue
        if word == 0:
            end = place
            break
        if word >> 10 == _SKIP:
            skips.append(place)
            free = place + 3
        else:
            texts.append(place)
            free = place + 1 + ((word & 1023) + 1) // 2
    return np.array(skips, np.int64), np.array(texts, np.int64), end


def af_episodes(rhythms: Sequence[tuple[int, str]], length: int) -> NDArray[np.int64]:
    """Return (k, 2) half-open intervals: from AFIB or AFL to the next other rhythm, or to the end."""
    marks = [(min(max(time, 0), length), text) for time, text in sorted(rhythms, key=lambda mark: mark[0])]
    episodes: list[list[int]] = []
    for (start, text), (stop, _) in zip(marks, [*marks[1:], (length, "")], strict=False):
        if text in ("(AFIB", "(AFL") and start < stop:
            if episodes and episodes[-1][1] == start:
                episodes[-1][1] = stop
            else:
                episodes.append([start, stop])
    return np.array(episodes, np.int64).reshape(-1, 2)


def diagnosis(comments: Sequence[str], episodes: NDArray[np.int64], beats: NDArray[np.int64], length: int) -> int:
    """Return the class that a header's comment states, or else the one that the episodes imply."""
    for comment in map(str.lower, comments):
        if comment in _CLASS_COMMENTS:
            return _CLASS_COMMENTS.index(comment)
    if not len(episodes):
        return 0
    first, last = (beats[0], beats[-1]) if len(beats) else (0, length - 2)
    return 1 if ((episodes[:, 0] <= first) & (last < episodes[:, 1])).any() else 2


def is_inside(times: NDArray[np.int64], episodes: NDArray[np.int64]) -> NDArray[np.bool_]:
    inside: NDArray[np.bool_] = episodes.reshape(-1).searchsorted(times, "right") % 2 == 1
    return inside
