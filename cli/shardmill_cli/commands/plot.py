"""`shardmill plot`."""

from dataclasses import replace
from typing import Any

import typer

import shardmill
from shardmill.kinds import all_kinds
from shardmill.reports.plot_settings import PlotSettings
from shardmill.settings import parameters
from shardmill_cli.flags import DATASET, add_command
from shardmill_cli.output import Output


def register(app: typer.Typer) -> None:
    of_kinds = {
        name: replace(parameter, option=replace(parameter.option, help=f"({label}) {parameter.option.help}"))
        for label, kind in all_kinds().items()
        for name, parameter in parameters(kind.plot_settings).items()
    }
    add_command(
        app,
        "plot",
        _run,
        summary="Draw a picture of a dataset.",
        example="shardmill plot windows --sample 0 --out window.png",
        arguments=[DATASET],
        flags={**parameters(PlotSettings), **of_kinds},
    )


def _run(output: Output, options: dict[str, Any], dataset: str) -> None:
    path = shardmill.plot(dataset, **options)
    output.result({"out": str(path)}, [f"wrote {path}"])
