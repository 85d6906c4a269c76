"""The CSV of each video's seconds and frames."""

import re
from pathlib import Path

from shardmill.errors import DataError
from shardmill.inputs.tables import read_table

_DECIMAL = re.compile(r"\+?\d{1,9}(\.\d*)?([eE][-+]?\d)?|\.\d+")
_DECIMAL_COMMA = re.compile(r"\d{1,9},\d+")
_GROUPED = re.compile(r"[1-9]\d{0,2}(,\d{3}){1,2}(\.\d+)?")
# Frames are whole, so any mark before three digits groups thousands.
_WHOLE = re.compile(r"\+?(\d{1,12}|[1-9]\d{0,2}(?:[,.' \xa0\u202f]\d{3}){1,3})(?:[.,]00?)?")


def read_durations(path: Path) -> dict[str, tuple[float, int]]:
    """Return (seconds, frames) by key. A header or title above the rows is passed over."""
    table = read_table(
        path,
        is_first_row=lambda cells: len(cells) >= 3 and all(re.match(r"[-+.]?\d", cell) for cell in cells[1:3]),
        expected="row of key,seconds,frames",
        has_header=False,
    )
    durations: dict[str, tuple[float, int]] = {}
    for line, cells in table.rows:
        if len(cells) != 3:
            raise DataError(f"{path}: line {line} has {len(cells)} cells. Give just key,seconds,frames.")
        key, seconds, frames = cells[0], _seconds(cells[1], table.separator), _WHOLE.fullmatch(cells[2])
        if seconds is None or frames is None:
            raise DataError(
                f"{path}: line {line} has {cells[1][:40]!r} seconds and {cells[2][:40]!r} frames. "
                "Give key,seconds,frames with plain numbers, as in abc,455.02,10908."
            )
        duration = seconds, int(re.sub(r"\D", "", frames[1]))
        if durations.setdefault(key, duration) != duration:
            raise DataError(f"{path}: line {line} gives {key!r} another duration than a line before. Keep one.")
    return durations


def _seconds(cell: str, separator: str) -> float | None:
    if _GROUPED.fullmatch(cell):
        # 1,234 could be either reading, unless commas part the cells.
        return float(cell.replace(",", "")) if separator == "," or "." in cell else None
    if _DECIMAL_COMMA.fullmatch(cell):
        return float(cell.replace(",", "."))
    return float(cell) if _DECIMAL.fullmatch(cell) else None
