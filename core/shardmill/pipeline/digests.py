"""The content hashes of source files, remembered for as long as a file is untouched."""

import json
import os
import stat
import time
from collections import deque
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import NamedTuple, TypeAlias

from shardmill.pipeline.workers import Call, Tick, Workers
from shardmill.settings import Progress
from shardmill.store.hashing import file_checksum

# A file touched more recently could change again within one tick of the file system's clock.
_SETTLED_NS = 20_000_000
_CALL_BYTES = 64_000_000
# Opening a file costs about as much as hashing this many bytes.
_OPEN_BYTES = 50_000

Stamp: TypeAlias = tuple[int, int, int]
"""A file's size, mtime and ctime. The ctime shows changes that keep the other two."""


class SourceFiles(NamedTuple):
    """Each file is in `stamps` and `digests`, or else in `errors`."""

    stamps: dict[str, Stamp]
    digests: dict[str, str]
    errors: dict[str, str]
    to_remember: bytes | None


def stamp(file: str) -> Stamp:
    status = os.stat(file)
    if not stat.S_ISREG(status.st_mode):
        raise OSError(0, "not a regular file")
    return status.st_size, status.st_mtime_ns, status.st_ctime_ns


def unreadable(file: str, error: OSError) -> str:
    return f"{file}: cannot be read ({error.strerror or error}). Restore it, or check its permissions."


def read_remembered(path: Path) -> dict[str, str]:
    try:
        remembered = json.loads(path.read_bytes())
    except (OSError, ValueError, RecursionError):
        return {}
    return remembered if isinstance(remembered, dict) else {}


def examine_files(files: Iterable[str], memory: Path, workers: Workers, progress: Progress) -> SourceFiles:
    """Stamp every file, and hash those that the file `memory` does not know under that stamp."""
    remembered = read_remembered(memory)
    settled_before = time.time_ns() - _SETTLED_NS
    here = os.path.join(os.getcwd(), "")
    found = SourceFiles({}, {}, {}, None)
    kept: dict[str, str] = {}
    unknown: dict[str, str] = {}
    for file in dict.fromkeys(files):
        try:
            size, modified, changed = found.stamps[file] = stamp(file)
        except OSError as error:
            found.errors[file] = unreadable(file, error)
            continue
        name = f"{size} {modified} {changed} {'' if file[0] == '/' else here}{file}"
        if name in remembered:
            found.digests[file] = kept[name] = remembered[name]
        else:
            unknown[file] = name

    def keep(hashed: dict[str, str | OSError]) -> None:
        for file, digest in hashed.items():
            if isinstance(digest, OSError):
                found.errors[file] = unreadable(file, digest)
                continue
            found.digests[file] = digest
            if found.stamps[file][2] < settled_before:
                kept[unknown[file]] = digest

    calls: deque[Call] = deque()
    cost = _CALL_BYTES
    for file in unknown:
        if cost >= _CALL_BYTES:
            calls.append(Call(_hash_files, [], keep))
            cost = 0
        calls[-1].argument.append(file)
        cost += found.stamps[file][0] + _OPEN_BYTES
    workers.run(calls, counter(progress, "checking files", len(unknown)))
    return found if kept == remembered else found._replace(to_remember=json.dumps(kept).encode())


def counter(progress: Progress, stage: str, total: int) -> Tick:
    """Return a tick that reports its running sum."""
    done = 0

    def tick(amount: int) -> None:
        nonlocal done
        done = min(done + amount, total)
        progress(stage, done, total)

    return tick


def _hash_files(shared: object, files: Sequence[str], tick: Tick) -> dict[str, str | OSError]:
    hashed: dict[str, str | OSError] = {}
    for file in files:
        try:
            hashed[file] = file_checksum(file)
        except OSError as error:
            hashed[file] = error
        tick(1)
    return hashed
