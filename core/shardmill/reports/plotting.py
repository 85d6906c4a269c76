"""The `plot` command."""

import re
from importlib import import_module
from pathlib import Path
from typing import Any

from shardmill.errors import DataError, UsageError
from shardmill.figures import save_figure
from shardmill.kinds import all_kinds
from shardmill.reports.plot_settings import PlotSettings
from shardmill.settings import PathLike, flag, parameters
from shardmill.store.dataset import Dataset, open


def plot(dataset: PathLike, **options: Any) -> Path:
    """Draw a picture and return its path. `options` are the flags of `shardmill plot`.

    A whole number as `sample` is always a position.
    """
    kinds = all_kinds()
    of_kinds = {name for kind in kinds.values() for name in parameters(kind.plot_settings)}
    settings = PlotSettings.from_options(options, of_kinds)
    opened = open(dataset)
    if opened.kind not in kinds:
        raise DataError(f"{dataset}: this release cannot draw {opened.kind!r} data. Upgrade shardmill.")
    settings_type = kinds[opened.kind].plot_settings
    for name in sorted(options.keys() & of_kinds - parameters(settings_type).keys()):
        raise UsageError(f"{flag(name)} does not apply to {opened.kind} data. Leave it out.")
    own = settings_type.from_options(options, parameters(PlotSettings))
    position = None if settings.sample is None else sample_position(opened, options["sample"])
    save_figure(import_module(f"shardmill.kinds.{opened.kind}.plotting").draw(opened, position, own), settings.out)
    return settings.out


def sample_position(dataset: Dataset, key_or_index: str | int) -> int:
    if isinstance(key_or_index, str) and (key_or_index in dataset or not re.fullmatch(r"-?\d{1,18}", key_or_index)):
        return dataset.position(key_or_index)
    return int(dataset._positions([int(key_or_index)])[0])
