"""The parameters that every command that writes a dataset shares."""

from dataclasses import dataclass
from typing import Literal

from shardmill.settings import Settings, byte_size, option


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
