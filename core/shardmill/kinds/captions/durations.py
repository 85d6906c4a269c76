"""The CSV of each video's seconds and frames."""

import re
from pathlib import Path

from shardmill.errors import DataError
from shardmill.inputs.tables import read_table

_LARGEST = 1e12
_PLAIN = re.compile(r"\+?(\d+[.,]?\d*|[.,]\d+)([eE][-+]?\d+)?", re.ASCII)
_GROUPED = re.compile(r"([1-9]\d{0,2}([,.'\s])\d{3}(?:\2\d{3})*)(?:(?!\2)[.,](\d+))?")


def read_durations(path: Path) -> dict[str, tuple[float, int]]:
    """Return (seconds, frames) by key. A header or title above the rows is passed over."""
    table = read_table(
        path,
        # One number is enough, so that a damaged first row does not pass for a header.
        is_first_row=lambda cells: len(cells) >= 3 and any(_number(cell) is not None for cell in cells[1:3]),
        expected="row of key,seconds,frames",
        has_header=False,
    )
    durations: dict[str, tuple[float, int]] = {}
    for line, cells in table.rows:
        if len(cells) != 3 or not cells[0]:
            found = f"{len(cells)} cells" if cells[0] else "no key"
            raise DataError(f"{path}: line {line} has {found}. Give just key,seconds,frames.")
        key, seconds, frames = cells[0], _seconds(cells[1], table.separator), _number(cells[2])
        if seconds is None or frames is None or frames % 1:
            raise DataError(
                f"{path}: line {line} has {cells[1][:40]!r} seconds and {cells[2][:40]!r} frames. "
                "Give key,seconds,frames with plain numbers, as in abc,1455.02,34908."
            )
        if durations.setdefault(key, (seconds, int(frames))) != (seconds, frames):
            raise DataError(f"{path}: line {line} gives {key!r} another duration than a line before. Keep one.")
    return durations


def _seconds(cell: str, separator: str) -> float | None:
    if re.fullmatch(r"\d+\.\d+", cell):
        return float(cell) if float(cell) < _LARGEST else None
    # 1,234 could be either reading, unless commas part the cells.
    return None if separator != "," and re.fullmatch(r"[1-9]\d{0,2},\d{3}", cell) else _number(cell)


def _number(cell: str) -> float | None:
    """Read a number in which any mark before three digits groups thousands."""
    if grouped := _GROUPED.fullmatch(cell):
        value = float(f"{grouped[1].replace(grouped[2], '')}.{grouped[3] or 0}")
    elif _PLAIN.fullmatch(cell):
        value = float(cell.replace(",", "."))
    else:
        return None
    return value if value < _LARGEST else None
