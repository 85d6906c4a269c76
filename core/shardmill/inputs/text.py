"""Text and JSON files, in the encodings and line endings that people save them with."""

import codecs
import json
import os
from typing import Any

from shardmill.errors import DataError
from shardmill.settings import PathLike, shown_bytes

MAX_TEXT_BYTES = 2_000_000_000
_BLOCK_BYTES = 65_536

# UTF-32 first: its little-endian mark begins with that of UTF-16.
_MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
)


def read_bytes(path: PathLike, max_bytes: int = MAX_TEXT_BYTES) -> bytes:
    """Return a file's content, or raise DataError if it is unreadable or over `max_bytes`."""
    try:
        with open(path, "rb") as file:
            size = os.fstat(file.fileno()).st_size
            blocks = [file.read(size)] if size <= max_bytes else []
            # A pipe has no size. One read up to the limit would set that much memory aside.
            while size <= max_bytes and (block := file.read(_BLOCK_BYTES)):
                blocks.append(block)
                size += len(block)
    except OSError as error:
        raise DataError(f"{path}: cannot be read ({error.strerror}). Check the path.") from None
    if size > max_bytes:
        raise DataError(f"{path}: larger than the limit of {shown_bytes(max_bytes)}. Is it the right file?")
    return b"".join(blocks)


def read_text(path: PathLike, max_bytes: int = MAX_TEXT_BYTES) -> str:
    """Return a file's text, with "\\n" for every line ending.

    It must be UTF-8, or UTF-16 or UTF-32 with a byte-order mark: other encodings cannot be told
    apart, and a wrong guess would garble keys and words.
    """
    return text_of(read_bytes(path, max_bytes), path)


def text_of(content: bytes, path: PathLike) -> str:
    """Decode as `read_text` does what was read in another way, such as from an archive."""
    encoding = next((name for mark, name in _MARKS if content.startswith(mark)), "utf-8-sig")
    try:
        text = content.decode(encoding)
    except UnicodeDecodeError as error:
        line = content.count(b"\n", 0, error.start) + 1
        raise DataError(f"{path}: line {line} is not UTF-8 text. Save the file as UTF-8.") from None
    if "\0" in text:
        raise DataError(f"{path}: holds NUL bytes, so it is not UTF-8 text. Save the file as UTF-8.")
    # Ctrl-Z ends files from DOS tools.
    return text.replace("\r\n", "\n").replace("\r", "\n").rstrip("\x1a")


def parse_json(text: str, path: PathLike) -> Any:
    """Return the JSON value in `text`. A name that is repeated with another value is an error."""

    def without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        merged = dict(pairs)
        if len(merged) < len(pairs):
            for name, value in pairs:
                if merged[name] != value:
                    raise DataError(f"{path}: {name!r} stands twice, with different values. Keep one.")
        return merged

    try:
        return json.loads(text, object_pairs_hook=without_repeats)
    except json.JSONDecodeError as error:
        raise DataError(
            f"{path}: not valid JSON at line {error.lineno}, column {error.colno} ({error.msg}). "
            "Mend it there: JSON allows no comments, single quotes or trailing commas."
        ) from None
    except (RecursionError, ValueError):
        raise DataError(f"{path}: JSON nested too deeply, or an endless number. Is it the right file?") from None


def read_json(path: PathLike) -> Any:
    """Return the JSON value in a file, or raise DataError."""
    return parse_json(read_text(path), path)
