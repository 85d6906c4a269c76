"""The kinds of data. Each is a folder whose `settings` module, free of heavy imports, defines `KIND`."""

import pkgutil
from dataclasses import dataclass
from functools import cache
from importlib import import_module
from typing import Literal

from shardmill.settings import Settings


@dataclass(frozen=True, kw_only=True)
class Command:
    """`shardmill <verb> <name>` calls the kind's public `function(SRC or DATASET, OUT, progress=, **flags)`."""

    verb: Literal["preprocess", "slice"]
    name: str
    function: str
    settings: type[Settings]
    summary: str
    example: str


@dataclass(frozen=True, kw_only=True)
class Kind:
    """`plot_settings` go to `draw(dataset, position or None, settings) -> Figure` in the module `plotting`.

    `tasks` names the tasks that the kind exports. The module `batch_plotting` draws their batches: it
    has `BATCH_SIZE` and `draw_batch(ShownBatch, settings) -> Figure`.
    """

    commands: tuple[Command, ...]
    plot_settings: type[Settings] = Settings
    tasks: tuple[str, ...] = ()


@cache
def all_kinds() -> dict[str, Kind]:
    names = sorted(module.name for module in pkgutil.iter_modules(__path__) if module.ispkg)
    return {name: import_module(f"{__name__}.{name}.settings").KIND for name in names}


__all__: list[str] = []
