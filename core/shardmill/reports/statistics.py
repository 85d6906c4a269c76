"""`inspect --stats`: one pass over the shards."""

from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from shardmill.reports.oddities import UNPLACED, oddities
from shardmill.reports.tallies import Tally
from shardmill.settings import Progress
from shardmill.splits.roles import content_fields
from shardmill.splits.summary import WHOLE
from shardmill.store.parts import NO_PART, assignment_of, read_split
from shardmill.store.view import View

# All parts and fields go through one stretch before the next, so the disk is read once, and in order.
_STRETCH_BYTES = 32_000_000
_STRETCH_SAMPLES = 65_536


def statistics(view: View, split: str | None, progress: Progress | None) -> dict[str, Any]:
    """Return `fields` (name -> part -> figures) and `warnings`. Without a split, the one part is `all`."""
    manifest = view.storage.manifest
    assignment = assignment_of(view, split) if split else None
    made = read_split(view.storage.root, split, with_parts=False) if split else None
    stratify = made.recipe.get("stratify") if made else None
    parts = {0: WHOLE} if assignment is None else {**dict(enumerate(assignment.parts)), NO_PART: UNPLACED}
    names = [name for name in manifest.fields if name != "key"]
    tallies: dict[int, dict[str, Tally]] = {}
    with np.errstate(all="ignore"):
        for positions in _stretches(view):
            codes = np.zeros(len(positions), np.int16) if assignment is None else assignment.codes[positions]
            for code in parts:
                located = view.find(positions[codes == code])
                if len(located.rows):
                    if code not in tallies:
                        tallies[code] = {name: Tally(view, name, stratify) for name in names}
                    for tally in tallies[code].values():
                        tally.add(located)
            view.storage.arena.release()
            if progress:
                progress("reading samples", int(positions[-1]) + 1, len(view))
        fields = {
            name: {part: tallies[code][name].result() for code, part in parts.items() if code in tallies}
            for name in names
        }
    empty = [f"The part {part} has no samples." for code, part in parts.items() if code not in (NO_PART, *tallies)]
    return {
        "split": split,
        "fields": fields,
        "warnings": [*empty, *oddities(manifest, fields, content_fields(manifest))],
    }


def _stretches(view: View) -> Iterator[NDArray[np.int64]]:
    storage = view.storage
    for shard, first in zip(storage.manifest.shards, storage.bounds.tolist(), strict=False):
        size = min(_STRETCH_SAMPLES, max(1, _STRETCH_BYTES * shard["samples"] // shard["bytes"]))
        for start in range(0, shard["samples"], size):
            yield first + np.arange(start, min(start + size, shard["samples"]))
