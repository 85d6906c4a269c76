"""`slice` as a build whose sources are the samples of a parent dataset."""

import os
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np

from shardmill.errors import DataError, UsageError
from shardmill.pipeline.building import build
from shardmill.pipeline.digests import MEMORY, read_remembered
from shardmill.pipeline.job import Item, Job, Note, Skip, Source
from shardmill.pipeline.options import BuildOptions
from shardmill.pipeline.result import BuildResult
from shardmill.settings import PathLike, Progress, Settings
from shardmill.store.dataset import Dataset, open, view_of
from shardmill.store.fields import FieldHint
from shardmill.store.hashing import new_checksum
from shardmill.store.rows import Block, Sample
from shardmill.store.view import View
from shardmill.store.workspace import WORK

Cut: TypeAlias = Callable[[Sample], Iterable[Item]]

# Mapped pages count as a process's memory until they are released.
_RELEASE_BYTES = 64_000_000


@dataclass(frozen=True, kw_only=True)
class Slicer:
    """How to slice one parent dataset; the fields that `Job` also has mean the same.

    cut: picklable. It gets a parent sample, whose arrays are read-only, and yields its slices. They
        are given `key` (`<parent>/<n>`, unless they have one), `parent`, and the `carried` fields.
    carried: fields that each slice takes from its parent, where the parent has them. `subset` always is.
    growth: the slices' bytes for each byte of their parent.
    """

    command: str
    version: int
    settings: Settings
    cut: Cut
    carried: Sequence[str] = ()
    growth: float = 1.0
    identity: Any = None
    fields: Mapping[str, FieldHint] = field(default_factory=dict)
    attrs: Mapping[str, Any] = field(default_factory=dict)
    roles: Mapping[str, Any] = field(default_factory=dict)
    warnings: Sequence[str] = ()


def slice_dataset(
    make_slicer: Callable[[Dataset], Slicer],
    dataset: PathLike,
    out: PathLike,
    options: BuildOptions,
    progress: Progress | None = None,
) -> BuildResult:
    """Bring `out` up to date with its parent's samples and splits."""
    if os.path.realpath(dataset) == os.path.realpath(out):
        raise UsageError(f"{out}: is the dataset to be sliced. Give another folder as OUT.")

    def make_job() -> Job:
        parent = open(dataset)
        slicer = make_slicer(parent)
        view = view_of(parent)
        current: dict[str, str] = {}
        sources = list(_parent_sources(view, read_remembered(Path(out, WORK, MEMORY)), current, options.limit))
        carried = [name for name in dict.fromkeys([*slicer.carried, "subset"]) if name in parent.fields]
        hints = {
            name: FieldHint(unit=parent.fields[name].unit, classes=parent.fields[name].classes) for name in carried
        }
        return Job(
            command=slicer.command,
            kind=parent.kind,
            version=slicer.version,
            inputs=[Path(dataset)],
            settings=slicer.settings,
            sources=sources,
            read=_ReadSlices(view, slicer.cut, carried),
            estimate=lambda source, size: size * slicer.growth,
            identity=slicer.identity,
            fields={**hints, **slicer.fields},
            attrs=slicer.attrs,
            roles=slicer.roles,
            warnings=slicer.warnings,
            parent=view,
            remembered=current,
        )

    return build(make_job, out, options, progress)


def _parent_sources(
    view: View, known: Mapping[str, str], current: dict[str, str], limit: int | None
) -> Iterator[Source]:
    """Yield a source for each sample. Hashes and sizes are remembered under their shard's checksum."""
    storage = view.storage
    for shard, first in zip(storage.manifest.shards, storage.bounds.tolist(), strict=False):
        if limit is not None and first >= limit:
            break
        samples = view.select(np.arange(first, first + shard["samples"]))
        entries = str(known.get(shard["checksum"], "")).split()
        if len(entries) != 2 * len(samples) or not "".join(entries[1::2]).isdecimal():
            _verify(view, first)
            entries = _hash_samples(samples)
        current[shard["checksum"]] = " ".join(entries)
        for row, key in enumerate(samples.texts("key")):
            yield Source(key, data=entries[2 * row], place=first + row, size=int(entries[2 * row + 1]))


def _verify(view: View, position: int) -> None:
    """Keep damage in a parent from passing, with a fresh checksum, into its slices."""
    storage = view.storage
    (number,) = view.find(np.array([position])).shards
    shard, base = storage.manifest.shards[number], storage.arena.bases[number]
    checksum = new_checksum()
    checksum.update(storage.arena.bytes[base : base + shard["bytes"]].data)
    if checksum.hexdigest() != shard["checksum"]:
        raise DataError(f"{storage.root / shard['file']}: damaged. Delete it and build that dataset again.")


def _hash_samples(samples: View) -> list[str]:
    fields = samples.storage.manifest.fields
    types = repr([(name, described.dtype) for name, described in fields.items()])
    entries = []
    for arrays in zip(*map(samples.arrays, fields), strict=True):
        checksum = new_checksum()
        checksum.update(f"{types}{[array.shape for array in arrays]}".encode())
        for array in arrays:
            checksum.update(array.reshape(-1).view(np.uint8).data)
        entries += [checksum.hexdigest(), str(sum(array.nbytes for array in arrays))]
    samples.storage.arena.release()
    return entries


@dataclass
class _ReadSlices:
    view: View
    cut: Cut
    carried: Sequence[str]
    bytes_read: int = 0

    def __call__(self, source: Source) -> Iterator[Item]:
        parent = self.view.sample(source.place, copy=False)
        shared = {"parent": source.key, **{name: parent[name] for name in self.carried}}
        count = 0
        for item in self.cut(parent):
            if isinstance(item, Skip | Note):
                yield item
            elif isinstance(item, Block):
                keys = [f"{source.key}/{number}" for number in range(count, count + len(item))]
                repeated = {name: _repeat(value, len(item)) for name, value in shared.items()}
                yield Block({"key": keys, **repeated, **item.fields})
                count += len(item)
            else:
                yield {"key": f"{source.key}/{count}", **shared, **item}
                count += 1
        self.bytes_read += source.size or 0
        if self.bytes_read > _RELEASE_BYTES:
            self.view.storage.arena.release()
            self.bytes_read = 0


def _repeat(value: Any, count: int) -> Any:
    return [value] * count if isinstance(value, str) else np.repeat(np.asarray(value)[None], count, axis=0)
