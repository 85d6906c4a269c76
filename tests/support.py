"""Helpers for all tests."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

PROJECT = Path(__file__).resolve().parent.parent
COMMAND = str(Path(sys.executable).with_name("shardmill"))


def shared(relative):
    """Return a path among the real files and reference values that lie beside the project."""
    path = PROJECT.parent / "shared" / relative
    if not path.exists():
        (pytest.fail if os.environ.get("CI") else pytest.skip)(f"needs ../shared/{relative}, which is absent")
    return path


def run(*arguments, status=0, **options):
    """Run the installed command, and check its exit status and that it shows no traceback."""
    done = subprocess.run(
        [COMMAND, *map(str, arguments)],
        stdin=subprocess.DEVNULL,
        capture_output=True,
        text=True,
        timeout=300,
        **options,
    )
    assert "Traceback" not in done.stderr, done.stderr
    assert done.returncode == status, done.stderr
    return done


def run_json(*arguments, **options):
    return json.loads(run(*arguments, "--json", **options).stdout)


def snapshot(folder):
    """Return each file's mtime and content, to show that nothing was written."""
    files = (path for path in sorted(Path(folder).rglob("*")) if path.is_file())
    return {str(path.relative_to(folder)): (path.stat().st_mtime_ns, path.read_bytes()) for path in files}


def shard_bytes(dataset):
    return {path.name: path.read_bytes() for path in Path(dataset, "shards").iterdir()}
