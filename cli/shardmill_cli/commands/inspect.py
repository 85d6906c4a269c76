"""`shardmill inspect`."""

from collections.abc import Iterator
from typing import Any

import typer

import shardmill
from shardmill.errors import DataError, counted
from shardmill.reports.settings import InspectSettings
from shardmill.settings import parameters, shown_bytes
from shardmill_cli.commands.build import note_line, skipped_lines
from shardmill_cli.flags import DATASET, add_command
from shardmill_cli.output import Output, columns


def register(app: typer.Typer) -> None:
    add_command(
        app,
        "inspect",
        _run,
        summary="Describe a dataset, and check it.",
        example="shardmill inspect windows --verify",
        arguments=[DATASET],
        flags=parameters(InspectSettings),
    )


def _run(output: Output, options: dict[str, Any], dataset: str) -> None:
    report = shardmill.inspect(dataset, progress=output.progress, **options)
    for warning in report["warnings"]:
        output.warn(warning)
    output.result(report, _lines(dataset, report))
    if report["damaged"]:
        raise DataError(
            f"{dataset}: {counted(len(report['damaged']), 'shard')} damaged or missing.",
            *(f"  {shard['file']}: {shard['reason']}" for shard in report["damaged"]),
            "Delete what is damaged, and run the command that made the dataset again.",
        )


def _lines(dataset: str, report: dict[str, Any]) -> Iterator[str]:
    size = f"{counted(report['samples'], 'sample')} in {counted(report['shards'], 'shard')}"
    yield f"{dataset}: {report['kind']}, {size}, {shown_bytes(report['bytes'])}"
    yield f"fingerprint {report['fingerprint']}"
    yield "fields"
    yield from columns(
        [name, field["dtype"], _shape(field["shape"]), field.get("unit") or ", ".join(field.get("classes", [])[:10])]
        for name, field in report["fields"].items()
    )
    if report["splits"]:
        yield "splits"
        yield from columns(
            [name, ", ".join(f"{part} {count:,}" for part, count in parts.items())]
            for name, parts in report["splits"].items()
        )
    yield from (f"skipped {line}" for line in skipped_lines(report["skipped"]))
    yield from map(note_line, report["notes"])
    if report["verified"]:
        yield "verified: every checksum is right"


def _shape(shape: list[int | None]) -> str:
    return f"({', '.join('*' if size is None else str(size) for size in shape)})" if shape else ""
