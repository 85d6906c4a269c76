"""Published lists of groups, for `split --from`."""

import csv
import re
import unicodedata
from collections.abc import Collection, Sequence
from decimal import Decimal
from pathlib import Path

from shardmill.errors import DataError
from shardmill.inputs.text import parse_json, read_text

# A whole number as spreadsheets and pandas may write it: 21.0 or 2.1E+01.
_DECIMAL = re.compile(r"\d{1,15}(\.\d{1,15}(e\+?\d{1,2})?|e\+\d{1,2})", re.IGNORECASE)


def listed_parts(lists: Sequence[str], by: str, known: Collection[str]) -> tuple[list[str], dict[str, str]]:
    """Read PART=FILE items, and return the parts and each listed group's part."""
    parts: dict[str, None] = {}
    owners: dict[str, str] = {}
    files: dict[str, str] = {}
    titles = set()
    for item in lists:
        part, _, file = item.partition("=")
        parts[part] = None
        for listed in _read_groups(Path(file).expanduser(), by, known):
            group = listed if listed in known else _respelled(listed, known)
            if owners.setdefault(group, part) != part:
                if group in known:
                    raise DataError(
                        f"{file}: lists {group!r} for {part}, but {files[group]} lists it for {owners[group]}. "
                        "Remove it from one of them."
                    )
                titles.add(group)
            files.setdefault(group, file)
    return list(parts), {group: part for group, part in owners.items() if group not in titles}


def _respelled(listed: str, known: Collection[str]) -> str:
    """Return the known group that a list spells in another way, or else the list's own text."""
    plain = unicodedata.normalize("NFKC", listed).strip()
    if plain not in known and _DECIMAL.fullmatch(plain) and (number := Decimal(plain)) == int(number):
        plain = str(int(number))
    return plain if plain in known else listed.strip()


def _read_groups(path: Path, by: str, known: Collection[str]) -> list[str]:
    """Read a JSON list, a table with a column named `by`, or text with a group a line or with separators."""
    text = read_text(path).strip(" \r\n")
    if path.suffix.lower() == ".json" or (text.startswith(("[", "{")) and text.split("\n")[0] not in known):
        listed = parse_json(text, path)
        if not isinstance(listed, list) or not all(type(group) in (str, int, float) for group in listed):
            raise DataError(f'{path}: is not a list of groups. Write it like ["4", "17"], or a group a line.')
        return list(map(str, listed))
    lines = [line.strip(" \r") for line in text.split("\n")]
    lines = [line for line in lines if line in known or not line.startswith("#")]
    rows = [[line] if line in known else _cells(line, known) for line in lines]
    for number, cells in enumerate(rows):
        names = [cell.lower() for cell in cells]
        if by.lower() in names and cells[column := names.index(by.lower())] not in known and rows[number + 1 :]:
            return [row[column] for row in rows[number + 1 :] if any(row[column : column + 1])]
        if any(cell in known for cell in cells):
            break
    rows = [list(filter(None, cells)) for cells in rows]
    if sum(len(cells) > 1 for cells in rows) > 1:
        raise DataError(f"{path}: has several columns, and none is headed {by}. Head the groups so, or keep only them.")
    return [cell for cells in rows for cell in cells]


def _cells(line: str, known: Collection[str]) -> list[str]:
    separator = next((mark for mark in "\t;,|" if mark in line), ",")
    try:
        cells = [cell.strip() for cell in next(csv.reader([line], delimiter=separator, skipinitialspace=True))]
    except csv.Error:
        return [line]
    if len(cells) == 1 and cells[0] not in known and any(word in known for word in cells[0].split()):
        # A title can hold a group's name by chance, but not only such names and numbers.
        words = cells[0].split()
        return words if all(word in known or re.search(r"\d", word) for word in words) else cells
    return cells
