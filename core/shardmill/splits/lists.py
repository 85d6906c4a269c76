"""Published lists of groups, for `split --from`."""

import csv
import re
from collections.abc import Collection, Sequence
from pathlib import Path

from shardmill.errors import DataError
from shardmill.inputs.text import parse_json, read_text


def listed_parts(lists: Sequence[str], known: Collection[str]) -> tuple[list[str], dict[str, str]]:
    """Read PART=FILE items, and return the parts and each listed group's part."""
    parts: dict[str, None] = {}
    owners: dict[str, str] = {}
    files: dict[str, str] = {}
    for item in lists:
        part, _, file = item.partition("=")
        parts[part] = None
        for group in _read_groups(Path(file).expanduser(), known):
            if owners.setdefault(group, part) != part:
                raise DataError(
                    f"{file}: lists {group!r} for {part}, but {files[group]} lists it for {owners[group]}. "
                    "Remove it from one of them."
                )
            files.setdefault(group, file)
    return list(parts), owners


def _read_groups(path: Path, known: Collection[str]) -> list[str]:
    """Read a JSON list, or text with a group a line or with separators between groups."""
    text = read_text(path).strip()
    if path.suffix.lower() == ".json" or (text.startswith(("[", "{")) and text.split("\n")[0] not in known):
        listed = parse_json(text, path)
        if not isinstance(listed, list) or not all(type(group) in (str, int) for group in listed):
            raise DataError(f'{path}: is not a list of groups. Write it like ["4", "17"], or a group a line.')
        return [group if group in known else str(group).strip() for group in listed]
    lines = [line for line in map(str.strip, text.split("\n")) if line and (line in known or line[0] != "#")]
    rows = [[line] if line in known else _cells(line, known) for line in lines]
    rows = [cells for cells in rows if cells]
    if sum(len(cells) > 1 for cells in rows) > 1:
        raise DataError(f"{path}: has several columns. Keep only the column of groups, one to a line.")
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
    return [cell for cell in cells if cell]
