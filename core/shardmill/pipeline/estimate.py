"""The figures of a dry run."""

import math
from collections.abc import Mapping, Sequence

from shardmill.pipeline.digests import SourceFiles
from shardmill.pipeline.job import Read
from shardmill.pipeline.plan import Lot
from shardmill.pipeline.produce import source_events
from shardmill.pipeline.receipts import Receipt, combined
from shardmill.pipeline.result import BuildResult
from shardmill.store.rows import Rows

_TRIAL_SOURCES = 16
_TRIAL_BYTES = 500_000_000


def estimate_result(
    read: Read | None, lots: Sequence[Lot], reused: Mapping[str, Receipt], files: SourceFiles, shard_size: int
) -> BuildResult:
    """Read a few of the sources that are due, evenly spaced, and scale the kind's estimate by what they give.

    Without `read`, the kind's estimate stands, and the samples that are due go uncounted.
    """
    due = [lot for lot in lots if lot.id not in reused]
    sized = [pair for lot in due for pair in zip(lot.work(files), lot.sizes.tolist(), strict=True)]
    expected = found = samples = 0.0
    for work, size in sized[:: max(1, math.ceil(len(sized) / _TRIAL_SOURCES))]:
        source_bytes = 0 if read else size
        for event in source_events(read, work) if read else ():
            if isinstance(event, Rows):
                source_bytes += event.size
                samples += len(event.keys)
                if source_bytes > _TRIAL_BYTES:
                    size = source_bytes
                    break
        expected, found = expected + size, found + source_bytes
        if found > _TRIAL_BYTES:
            break
    scale = sum(size for _, size in sized) / expected if expected else 0
    written = sum(math.ceil(lot.sizes.sum() * found / expected / shard_size) for lot in due)
    kept = combined(reused.values()).shards
    return BuildResult(
        samples=round(samples * scale) + sum(shard["samples"] for shard in kept),
        shards=written + len(kept),
        shards_written=written,
        shards_reused=len(kept),
        bytes=round(found * scale) + sum(shard["bytes"] for shard in kept),
        fingerprint=None,
        changed=bool(due),
        dry_run=True,
    )
