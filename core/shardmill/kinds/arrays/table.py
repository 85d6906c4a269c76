"""`--table`: labels and groups, joined to the samples by key."""

import math
import posixpath
import re
import unicodedata
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from shardmill.errors import DataError, UsageError, counted, some, suggestion
from shardmill.inputs.tables import column_name, read_table
from shardmill.kinds.arrays.cells import is_missing, is_number, typed_column
from shardmill.kinds.arrays.settings import ArraySettings

_KEY_COLUMNS = ("key", "file", "filename", "file_name", "path")
GROUP_COLUMNS = ("group", "subject")
WHOLE_FILE = ""


@dataclass
class Labels:
    """`by_file[file's key][row's number as text, or WHOLE_FILE]` has a value for each of `columns`."""

    columns: list[str] = field(default_factory=list)
    classes: dict[str, tuple[str, ...]] = field(default_factory=dict)
    by_file: dict[str, dict[str, tuple[Any, ...]]] = field(default_factory=dict)
    warnings: list[str] = field(default_factory=list)


def read_labels(path: Path, file_keys: Sequence[str], settings: ArraySettings) -> Labels:
    table = read_table(
        path, is_first_row=lambda names: any(name in names for name in _KEY_COLUMNS), expected="column named key"
    )
    places = {name: place for place, name in enumerate(table.columns) if name}
    key_place = places.pop(next(name for name in _KEY_COLUMNS if name in places))
    if not places or not table.rows:
        raise DataError(f"{path}: has no {'column besides the key' if table.rows else 'rows'}. Add the labels.")
    for name in places:
        if name in ("index", "is_repeat") or "/" in name or not name.isprintable():
            raise DataError(f"{path}: {name!r} cannot name a field. Rename that column.")
    as_classes, as_text = ([column_name(name) for name in names] for names in (settings.classes, settings.text))
    for name in [*as_classes, *as_text]:
        if name not in places:
            raise UsageError(f"{path}: has no column {name!r}. {suggestion(name, list(places))}")

    # Rows without a file, such as totals or units, must not decide a column's type.
    files = _Files(path, file_keys, settings.rows)
    found = [(files.find(row[key_place], line), line, row) for line, row in table.rows]
    matched = [(sample, line, row) for sample, line, row in found if sample]
    unknown = [row[key_place] or f"line {line}" for sample, line, row in found if not sample]
    if not matched:
        example = f"{file_keys[0]}/0" if settings.rows else file_keys[0]
        raise DataError(f"{path}: none of its keys ({some(unknown, 3)}) names a sample. Write them like {example}.")
    labels = Labels(columns=sorted(places))
    if unknown:
        labels.warnings.append(f"{path}: no file was found for {counted(len(unknown), 'row')}: {some(unknown)}.")

    lines = [line for _, line, _ in matched]
    columns: list[Sequence[Any]] = []
    for name in labels.columns:
        cells = [_composed(row[places[name]]) for _, _, row in matched]
        if name in as_classes:
            # From all rows, so that datasets built with one table agree on the numbers.
            labels.classes[name] = _class_names([_composed(row[places[name]]) for _, row in table.rows])
            numbers = {label: number for number, label in enumerate(labels.classes[name])}
            columns.append([numbers.get(cell, -1) for cell in cells])
            if gaps := [line for line, cell in zip(lines, cells, strict=True) if not cell]:
                labels.warnings.append(f"{path}: {name} is stored as -1 where it has no value: line {some(gaps)}.")
            for label in filter(is_missing, labels.classes[name]):
                labels.warnings.append(f"{path}: {name} has {label!r} as a class. If that means unknown, empty it.")
        elif name in as_text:
            columns.append(cells)
        else:
            columns.append(typed_column(path, name, cells, lines))
            labels.warnings += _surprises(path, name, columns[-1], lines)
            if name in GROUP_COLUMNS:
                labels.warnings += _merged(path, name, cells, columns[-1])
        if name in as_classes or isinstance(columns[-1][0], str):
            labels.warnings += _lookalikes(path, name, cells)

    first_lines: dict[tuple[str, str], int] = {}
    for (sample, line, row), values in zip(matched, zip(*columns, strict=True), strict=True):
        first = first_lines.setdefault(sample, line)
        if labels.by_file.setdefault(sample[0], {}).setdefault(sample[1], values) != values:
            raise DataError(f"{path}: lines {first} and {line} differ, but both are for {row[key_place]}. Keep one.")
    return labels


def _class_names(cells: Sequence[str]) -> tuple[str, ...]:
    names = sorted(set(cells) - {""})
    return tuple(sorted(names, key=float) if all(map(is_number, names)) else names)


def _surprises(path: Path, name: str, values: Sequence[Any], lines: Sequence[int]) -> list[str]:
    """Tell of a few cells that change a column's type."""
    if isinstance(values[0], float) and (gaps := [at for at, value in enumerate(values) if math.isnan(value)]):
        return [f"{path}: {name} is stored as NaN where it has no value: line {some(lines[at] for at in gaps)}."]
    if isinstance(values[0], str):
        given = [at for at, cell in enumerate(values) if not is_missing(cell)]
        odd = [at for at in given if not is_number(values[at]) and not values[at].isdigit()]
        if 0 < 2 * len(odd) < len(given):
            return [f"{path}: {name} is stored as text, because line {lines[odd[0]]} has {values[odd[0]]!r}."]
    return []


def _merged(path: Path, name: str, cells: Sequence[str], values: Sequence[Any]) -> list[str]:
    """Tell of groups such as 1.1 and 1.10, which are two names but one number."""
    spellings: dict[Any, str] = {}
    for cell, value in zip(cells, values, strict=True):
        if not is_missing(cell) and (first := spellings.setdefault(value, cell)) != cell:
            return [
                f"{path}: {name} has both {first!r} and {cell!r}, which are one number. If not, pass --text {name}."
            ]
    return []


def _lookalikes(path: Path, name: str, cells: Sequence[str]) -> list[str]:
    """Tell of a label or a group that may be typed in two ways. Merging them would be a guess."""
    spellings: dict[str, str] = {}
    for cell in dict.fromkeys(cells):
        plain = unicodedata.normalize("NFKC", cell).casefold().rstrip(".")
        first = spellings.setdefault(re.sub(r"^([0-9]+)\.0+$", r"\1", plain), cell)
        if first != cell:
            return [f"{path}: {name} has both {first!r} and {cell!r}, which count as two values."]
    return []


class _Files:
    """Finds the file that a cell names. The cell may leave out its suffix and its folders, if only one fits."""

    def __init__(self, path: Path, file_keys: Sequence[str], rows: bool) -> None:
        self._path, self._rows = path, rows
        self._only = file_keys[0] if len(file_keys) == 1 else None
        self._exact = {_spelling(key): key for key in file_keys}
        self._shortened: dict[str, set[str]] = defaultdict(set)
        for spelled, key in self._exact.items():
            for form in (spelled, posixpath.basename(spelled)):
                self._shortened[form.lower()].add(key)
                self._shortened[posixpath.splitext(form)[0].lower()].add(key)

    def find(self, cell: str, line: int) -> tuple[str, str] | None:
        name = _spelling(cell)
        head, _, row = name.rpartition("/")
        if name not in self._exact and self._rows and row.isascii() and row.isdigit():
            file = self._file(head, line) if head else self._only
            if file is not None:
                return file, row.lstrip("0") or "0"
        file = self._file(name, line)
        return None if file is None else (file, WHOLE_FILE)

    def _file(self, name: str, line: int) -> str | None:
        if name in self._exact:
            return self._exact[name]
        fitting = sorted(self._shortened.get(name.lower(), ()))
        if len(fitting) > 1:
            raise DataError(f"{self._path}: line {line}: {name} may be any of {some(fitting)}. Write the whole key.")
        return fitting[0] if fitting else None


def _spelling(key: str) -> str:
    """Windows writes backslashes."""
    return _composed(key).replace("\\", "/").removeprefix("./")


def _composed(text: str) -> str:
    """macOS takes accents apart."""
    return unicodedata.normalize("NFC", text)
