"""`shardmill.write`: a dataset from any iterable of samples."""

from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

from shardmill.errors import DataError, UsageError, suggestion
from shardmill.pipeline.checks import check_sample_keys
from shardmill.pipeline.options import BuildOptions
from shardmill.pipeline.receipts import sweep_receipts
from shardmill.pipeline.result import BuildResult
from shardmill.settings import PathLike
from shardmill.splits.summary import with_own_summary
from shardmill.store.atomic import rename
from shardmill.store.fields import TEXT, FieldHint
from shardmill.store.hashing import file_checksum
from shardmill.store.manifest import new_manifest
from shardmill.store.rows import Rows, as_rows
from shardmill.store.shard_writer import ShardWriter
from shardmill.store.workspace import claimed, existing_manifest


def write(
    out: PathLike,
    samples: Iterable[Mapping[str, Any]],
    *,
    shard_size: int | str = BuildOptions.shard_size,
    classes: Mapping[str, Sequence[str]] | None = None,
    units: Mapping[str, str] | None = None,
    wait: bool = False,
) -> BuildResult:
    """Stream samples into the dataset `out`, which is replaced only once all are stored.

    A sample is a dict with a unique text `key`, and fields that are arrays, numbers or texts. All
    samples have the same fields, each with one dtype and number of axes; sizes may vary. `classes`
    names the values 0, 1, ... of a label field, and `units` gives a field's unit.
    """
    options = BuildOptions.from_options({"shard_size": shard_size, "wait": wait})
    hints = _hints({} if classes is None else classes, {} if units is None else units)
    if isinstance(samples, Mapping) or not (isinstance(samples, Iterable) or hasattr(samples, "__getitem__")):
        raise UsageError(f"samples must be a list or a generator of dicts, not {type(samples).__name__}.")
    root = Path(out)
    existing_manifest(root)
    with claimed(root, wait=options.wait) as workspace:
        writer = ShardWriter(workspace.scratch, options.shard_size, hints, copy=True)
        for number, sample in enumerate(samples):
            rows = as_rows(sample)
            writer.add(rows)
            if number == 0:
                _check_first(rows, hints)
        finished = writer.finish()
        if not finished:
            raise DataError(f"{root}: there are no samples to write. Has the iterable been used up?")
        shards = [unfinished.shard for unfinished in finished]
        manifest = new_manifest(
            "arrays", shards, hints, {}, recipe={"command": "write", "sources": [], "parameters": {}}
        )
        written = []
        try:
            for path, shard in finished:
                target = root / shard["file"]
                if not target.exists() or file_checksum(target) != shard["checksum"]:
                    written.append((target, target.exists()))
                    rename(path, target)
            check_sample_keys(root, manifest)
        except DataError:
            for target, existed in written:
                if not existed:
                    target.unlink()
            raise
        changed = workspace.commit(with_own_summary(root, manifest, None))
        workspace.sweep_shards(shard["file"] for shard in shards)
        sweep_receipts(workspace, ())
    return BuildResult(
        samples=manifest.samples,
        shards=len(shards),
        shards_written=len(written),
        shards_reused=len(shards) - len(written),
        bytes=manifest.size,
        fingerprint=manifest.fingerprint,
        changed=changed,
    )


def _hints(classes: object, units: object) -> dict[str, FieldHint]:
    if not isinstance(units, Mapping) or not all(isinstance(unit, str) for unit in units.values()):
        raise UsageError('units must give a text for each field that it names, as in {"signal": "mV"}.')
    # A set has no order, and a dict or one text would give other names than were meant.
    if not isinstance(classes, Mapping) or not all(
        isinstance(names, Iterable) and not isinstance(names, str | bytes | Mapping | set | frozenset)
        for names in classes.values()
    ):
        raise UsageError('classes must list names in the order of their labels, as in {"label": ["rest", "walk"]}.')
    return {
        name: FieldHint(unit=units.get(name), classes=tuple(map(str, classes[name])) if name in classes else None)
        for name in {*classes, *units}
    }


def _check_first(rows: Rows, hints: Mapping[str, FieldHint]) -> None:
    """All later samples have the fields and types of this one."""
    for name in sorted(hints):
        if name not in rows.fields:
            raise UsageError(f"The samples have no field {name!r}. {suggestion(name, list(rows.fields))}")
        if hints[name].classes is not None and rows.fields[name].dtype == TEXT:
            raise DataError(
                f"Sample {rows.keys[0]!r}: {name!r} is a text, but a field with classes holds numbers. "
                "Give the class's place in that list, or leave classes= out."
            )
