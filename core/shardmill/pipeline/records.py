"""What a build remembers in .work: JSON with its checksum. A damaged record counts as absent, and only costs work."""

import json
from pathlib import Path
from typing import Any

from shardmill.store.hashing import new_checksum
from shardmill.store.manifest import check_plain_file


def encode_record(value: Any) -> bytes:
    return _wrapped(json.dumps(value).encode())


def read_record(path: Path) -> Any:
    """Return the value, or None if the file is missing or not as it was written."""
    try:
        check_plain_file(path)
        content = path.read_bytes()
        body = content.partition(b", ")[2][:-1]
        return json.loads(body) if _wrapped(body) == content else None
    except (OSError, ValueError, RecursionError):
        return None


def _wrapped(body: bytes) -> bytes:
    checksum = new_checksum()
    checksum.update(body)
    return b'["%s", %s]' % (checksum.hexdigest().encode(), body)
