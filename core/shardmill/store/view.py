"""The engine's side of a dataset: mapped shards, and a selection of their samples."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from shardmill.errors import DataError, UnknownNameError, UsageError, suggestion
from shardmill.store.arena import Arena
from shardmill.store.columns import Column, Located
from shardmill.store.copies import Copy
from shardmill.store.fields import array_bytes
from shardmill.store.hashing import decode_text
from shardmill.store.manifest import MANIFEST, Manifest, read_manifest

# Whole columns are read this many samples at a time, to bound the temporary arrays.
CHUNK = 16_384
_OPEN_ATTEMPTS = 10
_MOST_REMEMBERED_HASHES = 2_000_000


class Storage:
    """A manifest with all its shards mapped, so later builds may delete them. Pickles as the manifest."""

    def __init__(self, root: Path, manifest: Manifest) -> None:
        self.root, self.manifest = root, manifest
        try:
            self.arena = Arena(root, manifest.shards, _largest_sample_bytes(manifest))
            self._columns = {name: Column(root, manifest, self.arena, name) for name in manifest.fields}
        except (ValueError, KeyError, TypeError, OverflowError) as error:
            raise DataError(f"{root / MANIFEST}: damaged ({error}). Build the dataset again.") from None
        self.bounds = np.cumsum([0] + [shard["samples"] for shard in manifest.shards])

    def __reduce__(self) -> tuple[Any, ...]:
        return Storage, (self.root, self.manifest)

    def column(self, name: str) -> Column:
        if name not in self._columns:
            raise UnknownNameError(f"{self.root}: no field {name!r}. {suggestion(name, list(self._columns))}")
        return self._columns[name]


def open_storage(root: Path) -> Storage:
    manifest = read_manifest(root)
    for _ in range(_OPEN_ATTEMPTS):
        try:
            return Storage(root, manifest)
        except DataError:
            # A commit may have come between reading the manifest and mapping its shards.
            previous, manifest = manifest, read_manifest(root)
            if manifest.fingerprint == previous.fingerprint:
                raise
    return Storage(root, manifest)


def _largest_sample_bytes(manifest: Manifest) -> int:
    """Bound what a padded copy may read past a sample's start."""
    largest = 0
    for name, field in manifest.fields.items():
        if field.varies:
            places = [shard["fields"][name] for shard in manifest.shards]
            shape = np.array([place.get("largest", place["shape"]) for place in places], np.int64).max(axis=0)
            largest = max(largest, array_bytes(field.dtype, shape.clip(min=1).tolist()))
    if not 0 <= largest < 2**46:
        raise ValueError("a sample of impossible size")
    return largest


@dataclass(frozen=True, eq=False)
class View:
    """Some samples of a storage: all of them if `rows` is None. Positions count within the view."""

    storage: Storage
    rows: NDArray[np.int64] | None = None

    def __len__(self) -> int:
        return int(self.storage.bounds[-1]) if self.rows is None else len(self.rows)

    def __getstate__(self) -> dict[str, Any]:
        return {"storage": self.storage, "rows": self.rows}

    def stored_rows(self, positions: NDArray[np.int64]) -> NDArray[np.int64]:
        return positions if self.rows is None else self.rows[positions]

    def select(self, positions: NDArray[np.int64]) -> "View":
        return View(self.storage, self.stored_rows(positions))

    def find(self, positions: NDArray[np.int64]) -> Located:
        rows = self.stored_rows(positions)
        shards = self.storage.bounds.searchsorted(rows, "right") - 1
        return Located(shards, rows - self.storage.bounds[shards])

    def chunks(self) -> Iterator[Located]:
        for start in range(0, max(len(self), 1), CHUNK):
            yield self.find(np.arange(start, min(start + CHUNK, len(self))))

    def locate(self, name: str, positions: NDArray[np.int64]) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
        """Return the address and shape of a field in each of these samples, for planning a `Copy`."""
        return self.storage.column(name).locate(self.find(positions))

    def shapes(self, name: str) -> NDArray[np.int64]:
        """Return a field's shape in every sample, as (samples, rank)."""
        column = self.storage.column(name)
        return np.concatenate([column.locate(located)[1] for located in self.chunks()])

    def plan(self, names: Iterable[str], positions: NDArray[np.int64]) -> dict[str, Any]:
        """Plan a batch: a list for text, a `Copy` for numbers, and `<field>_shape` where sizes vary."""
        located = self.find(positions)
        planned: dict[str, Any] = {}
        for name in names:
            column = self.storage.column(name)
            if column.is_text:
                planned[name] = column.texts(located)
            else:
                planned[name], shapes = column.stacked(located)
                if shapes is not None:
                    planned[f"{name}_shape"] = shapes
        return planned

    def take(self, names: Iterable[str], positions: NDArray[np.int64]) -> dict[str, Any]:
        return {
            name: value.run(self.storage.arena) if isinstance(value, Copy) else value
            for name, value in self.plan(names, positions).items()
        }

    def arrays(self, name: str) -> Iterator[NDArray[Any]]:
        """Yield a field of every sample as a read-only view of its shard. Never give one to torch."""
        column = self.storage.column(name)
        for located in self.chunks():
            yield from column.views(located)

    def sample(self, position: int, *, copy: bool) -> dict[str, Any]:
        """Return one sample. Without `copy`, its arrays are read-only views of the shard."""
        located = self.find(np.array([position]))
        sample: dict[str, Any] = {}
        for name in self.storage.manifest.fields:
            column = self.storage.column(name)
            (values,) = column.views(located)
            if column.is_text:
                sample[name] = decode_text(values.tobytes())
            else:
                sample[name] = values[()] if not values.ndim else values.copy() if copy else values
        return sample

    def texts(self, name: str) -> list[str]:
        column = self.storage.column(name)
        return [text for located in self.chunks() for text in column.texts(located)]

    def categories(self, name: str) -> tuple[list[Any], NDArray[np.int64]]:
        """Return a field's distinct values in order of appearance, and each sample's place among them."""
        column = self.storage.column(name)
        if column.field.shape:
            raise UsageError(f"{self.storage.root}: {name!r} holds arrays. Choose a field of texts or numbers.")
        if name == "key" and (self.rows is None or (np.diff(self.rows) > 0).all()):
            return self.texts(name), np.arange(len(self))
        places: dict[Any, int] = {}
        codes = []
        for located in self.chunks():
            if column.is_text:
                values = column.texts(located)
            else:
                numbers = column.stacked(located)[0].run(self.storage.arena)
                if numbers.dtype.kind in "fc" and np.isnan(numbers).any():
                    raise DataError(f"{self.storage.root}: {name!r} is NaN in some samples. Choose another field.")
                values = numbers.tolist()
            for value in dict.fromkeys(values):
                places.setdefault(value, len(places))
            codes.append(np.fromiter(map(places.__getitem__, values), np.int64, len(values)))
        return list(places), np.concatenate(codes)

    def key_hashes(self) -> NDArray[np.uint64]:
        column = self.storage.column("key")
        return np.concatenate([column.text_hashes(located) for located in self.chunks()])

    def key_hashes_at(self, positions: NDArray[np.int64]) -> NDArray[np.uint64]:
        """Return some keys' hashes. Augmentation asks every epoch, so all but huge views remember them."""
        if len(self) > _MOST_REMEMBERED_HASHES:
            return self.storage.column("key").text_hashes(self.find(positions))
        unknown = positions[self._remembered_hashes[positions] == 0]
        if len(unknown):
            self._remembered_hashes[unknown] = self.storage.column("key").text_hashes(self.find(unknown))
        return self._remembered_hashes[positions]

    @cached_property
    def _remembered_hashes(self) -> NDArray[np.uint64]:
        return np.zeros(len(self), np.uint64)

    @cached_property
    def key_index(self) -> tuple[NDArray[np.uint64], NDArray[np.intp]]:
        """The keys' hashes in ascending order, and their positions: 16 bytes a sample, unlike a dict."""
        hashes = self.key_hashes()
        order = hashes.argsort(kind="stable")
        return hashes[order], order
