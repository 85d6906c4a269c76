"""A build from start to finish. Until the manifest is replaced, OUT is the old dataset."""

import os
from collections.abc import Callable, Mapping, Sequence
from contextlib import nullcontext
from dataclasses import replace
from pathlib import Path
from typing import Any, TypeVar

from shardmill.errors import DataError, counted, some
from shardmill.pipeline.checks import check_sample_keys, check_source_keys, earlier_sources
from shardmill.pipeline.digests import examine_files
from shardmill.pipeline.estimate import estimate_result
from shardmill.pipeline.job import Job
from shardmill.pipeline.options import BuildOptions
from shardmill.pipeline.plan import Lot, plan_lots
from shardmill.pipeline.produce import Mill, unreadable_sources_error
from shardmill.pipeline.receipts import (
    Receipt,
    combined,
    committed_receipts,
    load_receipt,
    receipt_path,
    save_receipt,
    sweep_receipts,
)
from shardmill.pipeline.result import BuildResult
from shardmill.pipeline.run import make_lots, still_valid
from shardmill.pipeline.workers import local_workers, usable_cores
from shardmill.settings import PathLike, Progress, Settings, parameters
from shardmill.splits.inheriting import inherited_changes
from shardmill.store.manifest import Manifest, new_manifest
from shardmill.store.view import Storage, View
from shardmill.store.workspace import Workspace, claimed, existing_manifest

SettingsT = TypeVar("SettingsT", bound=Settings)


def split_options(settings_type: type[SettingsT], options: Mapping[str, Any]) -> tuple[SettingsT, BuildOptions]:
    """Sort a public function's keyword arguments into the kind's settings and the build's."""
    return (
        settings_type.from_options(options, parameters(BuildOptions)),
        BuildOptions.from_options(options, parameters(settings_type)),
    )


def build(
    make_job: Callable[[], Job], out: PathLike, options: BuildOptions, progress: Progress | None = None
) -> BuildResult:
    """Bring the dataset `out` up to date. `make_job` lists the sources, once OUT is known to be usable."""
    root = Path(out)
    existing_manifest(root)
    job = make_job()
    _check_job(job)
    with nullcontext(Workspace(root)) if options.dry_run else claimed(root, wait=options.wait) as workspace:
        if workspace.waited:
            job = make_job()
            _check_job(job)
        result = _build(job, workspace, options, progress or (lambda stage, done, total: None))
    return replace(result, warnings=list(job.warnings))


def _check_job(job: Job) -> None:
    if not job.sources:
        raise DataError(f"{some(job.inputs)}: holds nothing for `{job.command}` to read. Check the path.")
    check_source_keys(job.sources)


def _build(job: Job, workspace: Workspace, options: BuildOptions, progress: Progress) -> BuildResult:
    old = existing_manifest(workspace.root)
    committed = committed_receipts(old)
    sources = job.sources[: options.limit]
    mill = Mill(workspace, job.read, job.fields, options.shard_size)
    memory = workspace.work / "hashes.json"
    with local_workers(mill, options.jobs or usable_cores()) as workers:
        files = examine_files((file for source in sources for file in source.files), memory, workers, progress)
        lots = plan_lots(job, sources, files, options.shard_size)
        earlier, keys = earlier_sources(workspace, committed, lots), {source.key for source in sources}
        if not options.allow_shrink:
            earlier.check_kept(keys)
        finished = {} if options.force else _finished(workspace, committed, lots)
        reused = still_valid(lots, finished, files, workers)
        if options.dry_run:
            estimated = estimate_result(job.read, lots, reused, files, options.shard_size)
            changed = estimated.changed or list(committed) != [lot.id for lot in lots]
            return replace(estimated, changed=changed, gone=earlier.gone(keys))
        if files.to_remember is not None:
            workspace.replace(memory, files.to_remember)
        made = make_lots([lot for lot in lots if lot.id not in reused], files, workers, progress)

    receipts = [reused.get(lot.id) or made[lot.id] for lot in lots]
    total = combined(receipts)
    try:
        _check_outcome(job, total, options)
        if total.failed and not options.allow_shrink:
            earlier.check_kept(keys - total.failed.keys())
        manifest = _describe(job, options, receipts)
        if job.lists_checksums:
            manifest.recipe["checksums"] = {
                os.path.abspath(file): files.digests[file] for file in sorted(files.digests)
            }
        if old is None or old.fingerprint != manifest.fingerprint:
            check_sample_keys(workspace.root, manifest)
    except DataError:
        # Keep the finished shards for the next run, but not those of every failed run before.
        if old is not None:
            _sweep(workspace, [*committed.values(), *receipts], old)
        raise
    for lot, receipt in zip(lots, receipts, strict=True):
        if not receipt_path(workspace, lot.id).exists():
            save_receipt(workspace, receipt, (source.key for source in lot.sources))
    changed = workspace.commit(manifest)
    if job.parent is not None:
        changed |= _inherit_splits(workspace, job.parent, manifest)
    _sweep(workspace, receipts, manifest)
    written = sum(len(receipt.shards) for receipt in made.values())
    return BuildResult(
        samples=manifest.samples,
        shards=len(manifest.shards),
        shards_written=written,
        shards_reused=len(manifest.shards) - written,
        bytes=manifest.size,
        fingerprint=manifest.fingerprint,
        changed=changed,
        skipped=manifest.skipped,
        failed=list(total.failed),
        gone=earlier.gone(keys),
        notes=manifest.notes,
    )


def _finished(workspace: Workspace, committed: Mapping[str, Receipt], lots: Sequence[Lot]) -> dict[str, Receipt]:
    """Return the receipts of the lots whose shards are all there, from the dataset or an unfinished build."""
    finished = {}
    for lot in lots:
        receipt = committed.get(lot.id)
        if receipt is None or receipt.failed or not receipt.is_in_place(workspace.root):
            loaded = load_receipt(workspace, lot.id)
            receipt = loaded[0] if loaded else receipt
            if receipt is None or not receipt.is_in_place(workspace.root):
                continue
        finished[lot.id] = receipt
    return finished


def _check_outcome(job: Job, total: Receipt, options: BuildOptions) -> None:
    if total.failed and not total.shards:
        raise unreadable_sources_error(total.failed, "No sample is left to store.")
    if total.failed and options.on_error == "fail":
        raise unreadable_sources_error(total.failed, "Mend what is named, or pass --on-error skip to go on without.")
    if not total.shards:
        reasons = some((f"{key}: {reason}" for key, reason in total.skipped.items()), 3)
        raise DataError(
            f"{some(job.inputs)}: {counted(total.sources, 'source')} gave no sample"
            f"{f' ({reasons})' if reasons else ''}. Check the parameters."
        )


def _describe(job: Job, options: BuildOptions, receipts: Sequence[Receipt]) -> Manifest:
    total = combined(receipts)
    chosen = {"shard_size": options.shard_size, "limit": options.limit, "on_error": options.on_error}
    if not total.failed:
        # It made no difference, so it must not touch the manifest.
        chosen["on_error"] = "fail"
    return new_manifest(
        job.kind,
        total.shards,
        job.fields,
        job.attrs,
        roles=dict(job.roles),
        recipe={
            "command": job.command,
            "sources": [os.path.abspath(path) for path in job.inputs],
            "parameters": {**job.settings.as_dict(), **chosen},
        },
        skipped=[{"key": key, "reason": reason} for key, reason in {**total.failed, **total.skipped}.items()],
        notes=[
            {"message": message, "count": count, "examples": examples}
            for message, (count, examples) in total.notes.items()
        ],
        build=[receipt.for_manifest() for receipt in receipts],
    )


def _inherit_splits(workspace: Workspace, parent: View, manifest: Manifest) -> bool:
    changes = inherited_changes(parent, View(Storage(workspace.root, manifest)))
    for path, content in changes.items():
        if content is None:
            path.unlink()
        else:
            workspace.replace(path, content)
    return bool(changes)


def _sweep(workspace: Workspace, receipts: Sequence[Receipt], manifest: Manifest) -> None:
    workspace.sweep_shards(shard["file"] for shard in [*manifest.shards, *combined(receipts).shards])
    sweep_receipts(workspace, {receipt.id for receipt in receipts})
