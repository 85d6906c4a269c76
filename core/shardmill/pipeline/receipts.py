"""What came of a lot. Receipts in .work let a build go on after a crash or a lost manifest."""

import os
import re
from collections.abc import Collection, Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from shardmill.pipeline.records import encode_record, read_record
from shardmill.store.manifest import Manifest, Shard, check_shard
from shardmill.store.workspace import Workspace

_EXAMPLES = 3
_LOT_ID = re.compile(r"[0-9a-f]{32,64}")
_DAMAGE = (OSError, ValueError, KeyError, TypeError, IndexError, RecursionError, OverflowError)


@dataclass
class Receipt:
    """`sources` counts those that were read; `failed` and `skipped` map keys to reasons."""

    id: str
    sources: int = 0
    shards: list[Shard] = field(default_factory=list)
    failed: dict[str, str] = field(default_factory=dict)
    skipped: dict[str, str] = field(default_factory=dict)
    notes: dict[str, tuple[int, list[str]]] = field(default_factory=dict)

    def note(self, message: str, count: int, examples: list[str]) -> None:
        total, named = self.notes.get(message, (0, []))
        self.notes[message] = (total + count, list(dict.fromkeys(named + examples))[:_EXAMPLES])

    def is_in_place(self, root: Path) -> bool:
        try:
            return all(os.stat(f"{root}/{shard['file']}").st_size == shard["bytes"] for shard in self.shards)
        except OSError:
            return False

    def mtimes(self, root: Path) -> list[int]:
        return [os.stat(f"{root}/{shard['file']}").st_mtime_ns for shard in self.shards]

    def for_manifest(self) -> dict[str, Any]:
        """Return the short form: the manifest lists the shards themselves, in the order of the lots."""
        return {name: value for name, value in {**vars(self), "shards": len(self.shards)}.items() if value}


class Saved(NamedTuple):
    """A receipt in .work, with the keys of the sources that were read, and its shards' mtimes when known sound."""

    receipt: Receipt
    keys: list[str]
    mtimes: list[int]


def combined(receipts: Iterable[Receipt]) -> Receipt:
    total = Receipt("")
    for receipt in receipts:
        total.sources += receipt.sources
        total.shards += receipt.shards
        total.failed.update(receipt.failed)
        total.skipped.update(receipt.skipped)
        for message, (count, examples) in receipt.notes.items():
            total.note(message, count, examples)
    return total


def committed_receipts(manifest: Manifest | None) -> dict[str, Receipt]:
    """Return the receipts that a manifest holds. Damaged ones only cost a rebuild."""
    receipts, first = {}, 0
    try:
        for entry in manifest.build if manifest else ():
            stop = first + entry.get("shards", 0)
            receipt = _checked({**entry, "shards": manifest.shards[first:stop] if manifest else []})
            receipts[receipt.id], first = receipt, stop
    except _DAMAGE:
        return {}
    return receipts


def receipt_path(workspace: Workspace, lot_id: str) -> Path:
    return workspace.work / "receipts" / f"{lot_id}.json"


def save_receipt(workspace: Workspace, receipt: Receipt, keys: Iterable[str]) -> None:
    read = [key for key in keys if key not in receipt.failed]
    saved = [vars(receipt), read, receipt.mtimes(workspace.root)]
    workspace.replace(receipt_path(workspace, receipt.id), encode_record(saved))


def load_receipt(workspace: Workspace, lot_id: str) -> Saved | None:
    try:
        entry, keys, mtimes = read_record(receipt_path(workspace, lot_id))
        receipt = _checked(entry)
        return Saved(receipt, list(map(str, keys)), mtimes) if receipt.id == lot_id else None
    except _DAMAGE:
        return None


def sweep_receipts(workspace: Workspace, kept: Collection[str]) -> None:
    for path in workspace.work.glob("receipts/*.json"):
        if path.stem not in kept and _LOT_ID.fullmatch(path.stem):
            path.unlink(missing_ok=True)


def _checked(entry: dict[str, Any]) -> Receipt:
    receipt = Receipt(**entry)
    if not (_LOT_ID.fullmatch(receipt.id) and isinstance(receipt.sources, int)):
        raise ValueError("not a receipt")
    for shard in receipt.shards:
        check_shard(shard)
    receipt.failed, receipt.skipped = (
        {str(key): str(reason) for key, reason in dict(reasons).items()}
        for reasons in (receipt.failed, receipt.skipped)
    )
    receipt.notes = {
        str(message): (int(count), list(map(str, keys))) for message, (count, keys) in dict(receipt.notes).items()
    }
    return receipt
