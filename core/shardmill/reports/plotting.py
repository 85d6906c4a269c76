"""The `plot` command."""

import re
from collections.abc import Mapping
from importlib import import_module
from pathlib import Path
from typing import TYPE_CHECKING, Any

from shardmill.errors import DataError, UnknownNameError, UsageError, suggestion
from shardmill.figures import house_style, save_figure
from shardmill.kinds import all_kinds
from shardmill.reports.plot_settings import PLAIN_TASK, PlotSettings
from shardmill.reports.samples import sample_position
from shardmill.settings import PathLike, flag, parameters
from shardmill.store.dataset import Dataset, open, view_of
from shardmill.store.parts import DEFAULT_SPLIT, assignment_of

if TYPE_CHECKING:
    from shardmill.loading.task import Task


def plot(
    dataset: PathLike,
    *,
    task: "str | Task | None" = None,
    task_parameters: Mapping[str, Any] | None = None,
    **options: Any,
) -> Path:
    """Draw a picture and return its path. `options` are the flags of `shardmill plot`.

    `task` is a task, or the name of one to make with `task_parameters`. A whole number as `sample` is
    always a position.
    """
    kinds = all_kinds()
    of_kinds = {name for kind in kinds.values() for name in parameters(kind.plot_settings)}
    task_name = task if task is None or isinstance(task, str) else type(task).__name__
    settings = PlotSettings.from_options({**options, "task": task_name}, of_kinds)
    opened = _open_part(dataset, settings)
    if opened.kind not in kinds:
        raise DataError(f"{dataset}: this release cannot draw {opened.kind!r} data. Upgrade shardmill.")
    settings_type = kinds[opened.kind].plot_settings
    for name in sorted(options.keys() & of_kinds - parameters(settings_type).keys()):
        raise UsageError(f"{flag(name)} does not apply to {opened.kind} data. Leave it out.")
    own = settings_type.from_options(options, parameters(PlotSettings))
    position = None if settings.sample is None else _position(opened, options["sample"], settings.split)
    if isinstance(task, str):
        task = _known_task(task, opened)
    with house_style():
        if task is None:
            figure = import_module(f"shardmill.kinds.{opened.kind}.plotting").draw(opened, position, own)
        else:
            # Only a batch needs torch.
            from shardmill.reports.plot_batch import draw_batch, make_task

            made = make_task(opened.kind, task, task_parameters or {}, options)
            figure = draw_batch(opened, made, position, settings, own)
        save_figure(figure, settings.out)
    return settings.out


def _open_part(path: PathLike, settings: PlotSettings) -> Dataset:
    opened = open(path, settings.split)
    if settings.task is not None and settings.split is None and settings.sample is None:
        assignment = assignment_of(view_of(opened), DEFAULT_SPLIT)
        if assignment and "train" in assignment.parts and len(assignment.positions("train")):
            return open(path, "train")
    if not len(opened):
        raise DataError(f"{path}: the part {settings.split} has no samples. See `shardmill inspect`.")
    return opened


def _position(dataset: Dataset, key_or_index: str | int, split: str | None) -> int:
    if isinstance(key_or_index, str) and split and key_or_index not in dataset and key_or_index in open(dataset.path):
        raise UnknownNameError(f"{dataset.path}: {key_or_index!r} is not in the part {split}. Leave out --split.")
    return sample_position(dataset, key_or_index)


def _known_task(name: str, dataset: Dataset) -> str:
    """Return a task's own name, which may be typed as af-detection too."""
    names = [*all_kinds()[dataset.kind].tasks, PLAIN_TASK]
    for known in names:
        if known.lower() == re.sub("[-_ ]", "", name).lower():
            return known
    raise UsageError(f"--task {name}: {dataset.kind} data has no such task. {suggestion(name, names)}")
