"""`shardmill demo`: the whole chain on generated records."""

import shlex
import subprocess
import sys
from pathlib import Path
from typing import Any

import typer

from shardmill.errors import DataError
from shardmill_cli.flags import Argument, add_command
from shardmill_cli.output import Output

_MARK = "SYNTHETIC.txt"
_NOTICE = "These ECG records are synthetic: `shardmill demo` made them up, and they mean nothing medically."
_COMMANDS = (
    "preprocess ecg raw records",
    "split records --ratios 80,20",
    "slice ecg records windows",
    "slice rr records rr",
    "inspect windows",
    "plot windows --sample 0 --out window.png",
    "slice ecg records plain --plain",
)


def register(app: typer.Typer) -> None:
    add_command(
        app,
        "demo",
        _run,
        summary="Run the whole chain on synthetic ECG records, and train a tiny model.",
        example="shardmill demo tour",
        arguments=[
            Argument("folder", "[DIR]", "A new or empty folder. Default: shardmill-demo.", default="shardmill-demo")
        ],
        flags={},
    )


def _run(output: Output, options: dict[str, Any], folder: str) -> None:
    from shardmill.kinds.ecg.synthetic import write_corpus

    root = Path(folder)
    if root.exists() and not (root / _MARK).exists() and any(root.iterdir()):
        raise DataError(f"{root}: holds files that the demo did not write. Give a new or empty folder.")
    root.mkdir(parents=True, exist_ok=True)
    (root / _MARK).write_text(_NOTICE + "\n")
    output.narrate(f"Wrote {len(write_corpus(root / 'raw'))} WFDB records to {root / 'raw'}.", _NOTICE)
    output.narrate("", f"$ cd {shlex.quote(folder)}")
    for command in _COMMANDS:
        output.narrate("", f"$ shardmill {command}")
        ran = subprocess.run(
            [sys.executable, "-m", "shardmill_cli", *command.split()], cwd=root, stdout=subprocess.PIPE, text=True
        )
        output.narrate(*ran.stdout.splitlines())
        if ran.returncode:
            raise typer.Exit(ran.returncode)

    from shardmill_cli.demo_model import train_and_score

    output.narrate("", "Training a tiny AF detector on windows, to score it on the test subjects of plain...")
    scores = train_and_score(root / "windows", root / "plain")
    output.result(
        {"folder": folder, "synthetic": True, **scores},
        [
            f"{scores['steps']} steps took the loss from {scores['first_loss']:.3f} to {scores['last_loss']:.3f}.",
            f"Test accuracy on this synthetic data: {scores['accuracy']:.1%} "
            f"(always guessing the commoner label: {scores['baseline']:.1%}).",
        ],
    )
