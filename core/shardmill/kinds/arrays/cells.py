"""What a column of a table holds: whole numbers, decimals or text."""

import math
import re
from collections.abc import Sequence

from shardmill.errors import DataError

_MISSING = frozenset(["", "na", "n/a", "#n/a", "nan", "null", "none", "-"])
# Not 007: leading zeros mark a name.
_NUMBER = re.compile(r"[-+]?(((0|[1-9][0-9]*)(\.[0-9]*)?|\.[0-9]+)(e[-+]?[0-9]+)?|inf)", re.IGNORECASE)
# The typographer's minus, and the full-width signs and digits of East Asian keyboards.
_PLAIN_SIGNS = {0x2212: "-"} | {ord(sign) + 0xFEE0: sign for sign in "+-.0123456789"}
_WHOLE = re.compile(r"[-+]?[0-9]+")
_THOUSANDS = re.compile(r"[-+]?[1-9][0-9]{0,2}([,.' \u00a0\u202f\u2019][0-9]{3})+([.,][0-9]+)?")


def is_missing(cell: str) -> bool:
    return cell.lower() in _MISSING


def is_number(cell: str) -> bool:
    return bool(_NUMBER.fullmatch(cell))


def typed_column(path: object, name: str, cells: Sequence[str], lines: Sequence[int]) -> Sequence[float | str]:
    """Return ints, floats (NaN where missing) or the cells themselves. Raise where a number is ambiguous."""
    given = {cell: cell.translate(_PLAIN_SIGNS) for cell in dict.fromkeys(cells) if not is_missing(cell)}
    pointed = {cell: plain.replace(",", ".") for cell, plain in given.items()}
    if not given or not all(is_number(pointed[cell]) or _THOUSANDS.fullmatch(given[cell]) for cell in given):
        return cells
    commas = [cell for cell in given if "," in cell]
    unclear = [cell for cell in given if not is_number(pointed[cell])]
    # A comma is a decimal mark only if some cell rules out thousands, and none has a point.
    if commas and (all(_THOUSANDS.fullmatch(given[cell]) for cell in commas) or any("." in cell for cell in given)):
        unclear += commas
    if unclear:
        raise DataError(
            f"{path}: line {lines[cells.index(unclear[0])]} has {unclear[0]!r} under {name}, which may have a "
            f"separator of thousands. Write numbers like 1234.5, or pass --text {name}."
        )
    whole = [plain for plain in pointed.values() if _WHOLE.fullmatch(plain)]
    # Numbers too long to keep exactly are names as well.
    if any(len(plain.lstrip("+-")) > 18 for plain in whole):
        return cells
    if len(whole) == len(given) and all(cell in given for cell in cells):
        return [int(pointed[cell]) for cell in cells]
    return [float(pointed[cell]) if cell in given else math.nan for cell in cells]
