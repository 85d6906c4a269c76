"""How the reports write numbers, shapes and classes."""

import textwrap
from collections.abc import Mapping, Sequence
from typing import Any

from shardmill.errors import printable

WIDTH = 110


def number(value: Any) -> str:
    """Whole numbers keep all their digits, and others get four."""
    if not isinstance(value, int | float) or isinstance(value, bool):
        return "-" if value is None else str(value)
    return f"{value:,.0f}" if abs(value) < 1e15 and (value == int(value) or abs(value) >= 1000) else f"{value:.4g}"


def shape(sizes: Sequence[int | None]) -> str:
    return f"({', '.join('*' if size is None else str(size) for size in sizes)})" if sizes else ""


def shortened(text: str, most: int = 70) -> str:
    return text if len(text) <= most else f"{text[: most - 3]}..."


def balance(counts: Mapping[str, int], most: int = 6) -> str:
    """Name each class with its count or, where there are many, the rarest and the commonest."""
    if len(counts) <= most:
        return ", ".join(f"{_class_name(name)} {count:,}" for name, count in counts.items())
    rarest, commonest = min(counts, key=counts.__getitem__), max(counts, key=counts.__getitem__)
    if counts[rarest] == counts[commonest]:
        return f"{len(counts):,} classes of {counts[rarest]:,} each"
    ends = (f"{counts[name]:,} ({shortened(name, 24)})" for name in (rarest, commonest))
    return f"{len(counts):,} classes, from {' to '.join(ends)}"


def wrapped(text: str, first: str = "  ") -> list[str]:
    """Break a sentence between words, but never within a key or a flag."""
    return textwrap.wrap(
        printable(text),
        WIDTH,
        initial_indent=first,
        subsequent_indent=" " * len(first),
        break_long_words=False,
        break_on_hyphens=False,
    )


def _class_name(name: str) -> str:
    """A class that is a number must not run into its count."""
    return f"[{name}]" if name.lstrip("-").isdigit() or not name else shortened(name, 24)
