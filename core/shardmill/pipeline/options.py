"""The parameters that every command that writes a dataset shares."""

import re
from dataclasses import dataclass
from typing import Any, Literal

from shardmill.errors import UsageError
from shardmill.settings import Settings, byte_size, option

_SECONDS = {"s": 1, "m": 60, "min": 60, "h": 3600, "d": 86400}


def _duration(value: Any) -> float:
    match = re.fullmatch(r"(\d{1,10}(?:\.\d+)?)\s*(s|m|min|h|d)?", str(value).strip().lower())
    if not match:
        raise ValueError("a time such as 30s, 10m, 2h or 1d")
    return float(match[1]) * _SECONDS[match[2] or "s"]


def _address(value: Any) -> str:
    match = re.fullmatch(r"(?:\w+://)?[^\s/]+:(\d{1,5})", str(value).strip())
    if not match or not 0 < int(match[1]) < 65536:
        raise ValueError("an address such as tcp://127.0.0.1:8786")
    return match[0]


@dataclass(frozen=True, kw_only=True)
class BuildOptions(Settings):
    jobs: int | None = option(
        None, "Processes to work with. Default: the cores that this process may use.", minimum=1, maximum=1024
    )
    shard_size: int = option(
        "256MB", "Most data in one shard; a build holds a shard a process.", parse=byte_size, above=0, metavar="SIZE"
    )
    limit: int | None = option(None, "A trial on the first N sources.", minimum=1, metavar="N")
    on_error: Literal["fail", "skip"] = option(
        "fail", "After an unreadable source, commit nothing, or commit without it."
    )
    dry_run: bool = option(False, "Write nothing; say what would be done, and estimate the size.")
    force: bool = option(False, "Make every shard again.")
    allow_shrink: bool = option(False, "Go on even if fewer than half of OUT's sources remain.")
    wait: bool = option(False, "Wait if another command is writing to OUT.")
    check_: bool = option(False, "Write nothing; exit 1 if OUT or its inherited splits are out of date.")
    min_age: float | None = option(
        None,
        "Leave sources with a file written more recently than this, such as 10m, for a later run.",
        parse=_duration,
        metavar="TIME",
    )
    scheduler: str | None = option(
        None, "Work on this Dask cluster, which must share the file system.", parse=_address, metavar="ADDRESS"
    )

    @property
    def writes(self) -> bool:
        return not (self.dry_run or self.check_)

    def check(self) -> None:
        if self.check_ and (self.force or self.dry_run):
            raise UsageError(f"--check cannot go with {'--force' if self.force else '--dry-run'}. Leave one out.")
