"""CSV and TSV files as spreadsheets save them."""

import csv
import io
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass

from shardmill.errors import DataError
from shardmill.inputs.text import read_text
from shardmill.settings import PathLike

_SEPARATORS = ",\t;|"
_LINES_ABOVE_HEADER = 20


@dataclass(frozen=True)
class Table:
    """`columns` as `column_name` gives them ([] without a header); `rows` with their line numbers."""

    columns: list[str]
    rows: list[tuple[int, list[str]]]
    separator: str


def column_name(cell: str) -> str:
    """Return a header cell in lower case, with one underscore for each run of spaces or hyphens."""
    return re.sub(r"[\s-]+", "_", cell.strip().lower())


def read_table(
    path: PathLike,
    *,
    is_first_row: Callable[[list[str]], bool],
    expected: str,
    has_header: bool = True,
    quoted_tabs: bool = True,
) -> Table:
    """Read a table, whatever its separator; cells are stripped, blank rows and title rows dropped.

    `is_first_row` recognises the header by its column names or, without `has_header`, the first
    row of data by its cells; `expected` describes that row in the error. Short rows are filled
    with empty cells. Without `quoted_tabs`, quotes in a tab-separated file are ordinary text.
    """
    text = read_text(path)
    best: tuple[int, int, str] | None = None
    for separator in _SEPARATORS:
        for line, cells in _rows(text, separator, quoted_tabs, path, trial=True):
            if line > _LINES_ABOVE_HEADER:
                break
            names = [column_name(cell) for cell in cells] if has_header else cells
            if is_first_row(names) and (best is None or len(cells) > best[0]):
                best = (len(cells), line, separator)
    if best is None:
        raise DataError(f"{path}: found no {expected} in its first {_LINES_ABOVE_HEADER} lines. Add one.")
    width, first_line, separator = best
    rows = [row for row in _rows(text, separator, quoted_tabs, path) if row[0] >= first_line]
    columns = [column_name(cell) for cell in rows[0][1]] if has_header else []
    repeated = [name for name in columns if name and columns.count(name) > 1]
    if repeated:
        raise DataError(f"{path}: two columns are named {repeated[0]}. Rename one.")
    body = []
    for line, cells in rows:
        if has_header and len(cells) == width and [column_name(cell) for cell in cells] == columns:
            continue
        if len(cells) > width:
            way_out = f"Put quotes around cells that hold {separator!r}."
            if separator == "\t" and not quoted_tabs:
                way_out = "Take the tabs out of its cells."
            raise DataError(f"{path}: line {line} has {len(cells)} cells, but line {first_line} has {width}. {way_out}")
        body.append((line, cells + [""] * (width - len(cells))))
    return Table(columns, body, separator)


def _rows(
    text: str, separator: str, quoted_tabs: bool, path: PathLike, *, trial: bool = False
) -> Iterator[tuple[int, list[str]]]:
    """Yield each row that is not blank, without the empty cells at its end."""
    reader = csv.reader(
        io.StringIO(text),
        delimiter=separator,
        skipinitialspace=True,
        quoting=csv.QUOTE_NONE if separator == "\t" and not quoted_tabs else csv.QUOTE_MINIMAL,
    )
    line = 1
    try:
        for row in reader:
            cells = [cell.strip() for cell in row]
            while cells and not cells[-1]:
                cells.pop()
            if cells:
                if not trial and reader.line_num > line and _swallows_the_rest(row[-1], text):
                    raise csv.Error("a quote is never closed")
                yield line, cells
            line = reader.line_num + 1
    except csv.Error as error:
        if not trial:
            raise DataError(f"{path}: line {line} cannot be read ({error}). Check its quotes.") from None


def _swallows_the_rest(cell: str, text: str) -> bool:
    return "\n" in cell and text.endswith(cell.replace('"', '""'))
