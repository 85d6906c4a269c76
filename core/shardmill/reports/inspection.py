"""The `inspect` command."""

from pathlib import Path
from typing import Any

from shardmill.reports.settings import InspectSettings
from shardmill.settings import PathLike, Progress
from shardmill.splits.summary import counted_group, summarize
from shardmill.store.dataset import unassigned_message
from shardmill.store.hashing import file_checksum
from shardmill.store.manifest import Manifest, read_manifest
from shardmill.store.parts import DEFAULT_SPLIT, assignment_of, read_split, split_names
from shardmill.store.view import Storage, View


def inspect(dataset: PathLike, *, progress: Progress | None = None, **options: Any) -> dict[str, Any]:
    """Describe a dataset, as `shardmill inspect --json` does; `options` are that command's flags.

    `damaged` lists {file, reason} for the shards that are missing or cut off and, with
    `verify=True`, those with a wrong checksum.
    """
    settings = InspectSettings.from_options(options)
    root = Path(dataset)
    manifest = read_manifest(root)
    damaged = _damaged_shards(root, manifest, settings.verify, progress)
    summaries = _split_summaries(root, manifest, can_read_shards=not damaged)
    splits = {
        name: {part: counts["samples"] for part, counts in summary.items()} for name, summary in summaries.items()
    }
    unassigned = {name: manifest.samples - sum(parts.values()) for name, parts in splits.items()}
    return {
        "kind": manifest.kind,
        "samples": manifest.samples,
        "shards": len(manifest.shards),
        "bytes": manifest.size,
        "fingerprint": manifest.fingerprint,
        "fields": {name: field.as_json() for name, field in manifest.fields.items()},
        "attrs": manifest.attrs,
        "splits": splits,
        "unassigned": unassigned,
        "skipped": manifest.skipped,
        "notes": manifest.notes,
        "recipe": manifest.recipe,
        "verified": settings.verify and not damaged,
        "damaged": damaged,
        "warnings": [unassigned_message(root, name, count) for name, count in unassigned.items() if count],
    }


def _split_summaries(root: Path, manifest: Manifest, *, can_read_shards: bool) -> dict[str, dict[str, Any]]:
    summaries = {}
    view = None
    for name in dict.fromkeys([DEFAULT_SPLIT, *split_names(root)]):
        split = read_split(root, name)
        if split and split.fingerprint == manifest.fingerprint:
            summaries[name] = split.summary
        elif can_read_shards and (split or "subset" in manifest.fields):
            view = view or View(Storage(root, manifest))
            if assignment := assignment_of(view, name):
                summaries[name] = summarize(view, assignment, counted_group(view, split))
    return summaries


def _damaged_shards(root: Path, manifest: Manifest, verify: bool, progress: Progress | None) -> list[dict[str, str]]:
    damaged = []
    for done, shard in enumerate(manifest.shards, 1):
        path, reason = root / shard["file"], None
        try:
            if (size := path.stat().st_size) != shard["bytes"]:
                reason = f"{size:,} bytes instead of {shard['bytes']:,}"
            elif verify and file_checksum(path) != shard["checksum"]:
                reason = "wrong checksum"
        except OSError as error:
            reason = "missing" if isinstance(error, FileNotFoundError) else str(error.strerror)
        if reason:
            damaged.append({"file": shard["file"], "reason": reason})
        if verify and progress:
            progress("verifying shards", done, len(manifest.shards))
    return damaged
