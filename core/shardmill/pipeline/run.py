"""Sharing the lots out among the workers."""

from collections import deque
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from itertools import pairwise
from pathlib import Path

import numpy as np

from shardmill.pipeline.digests import SourceFiles, counter
from shardmill.pipeline.plan import Lot
from shardmill.pipeline.produce import join_spills, make_lot, retry_sources, spill_sources
from shardmill.pipeline.receipts import Receipt
from shardmill.pipeline.workers import Call, Workers
from shardmill.settings import Progress


def still_valid(
    lots: Sequence[Lot], receipts: Mapping[str, Receipt], files: SourceFiles, workers: Workers
) -> dict[str, Receipt]:
    """Try failed sources again, and return the receipts whose failures all stand."""
    valid = {lot_id: receipt for lot_id, receipt in receipts.items() if not receipt.failed}

    def judge(receipt: Receipt, failed: dict[str, str]) -> None:
        if failed.keys() == receipt.failed.keys():
            valid[receipt.id] = replace(receipt, failed=failed)

    calls: deque[Call] = deque()
    for lot in lots:
        if (receipt := receipts.get(lot.id)) and receipt.failed:
            work = [one for one in lot.work(files) if one.source.key in receipt.failed]
            calls.append(Call(retry_sources, work, partial(judge, receipt)))
    workers.run(calls, lambda amount: None)
    return valid


def make_lots(lots: Sequence[Lot], files: SourceFiles, workers: Workers, progress: Progress) -> dict[str, Receipt]:
    """Make the lots, largest first, so that the workers finish together."""
    receipts: dict[str, Receipt] = {}
    calls: deque[Call] = deque()

    def keep(receipt: Receipt) -> None:
        receipts[receipt.id] = receipt

    fair_share = sum(lot.sizes.sum() for lot in lots) / workers.count
    for lot in sorted(lots, key=lambda lot: -lot.sizes.sum()):
        # Sharing a lot costs a trip through the disk, so only one that would hold up the rest is shared.
        if workers.count > 1 and len(lot.sources) > 1 and lot.sizes.sum() > 0.6 * fair_share:
            _share(lot, files, 4 * workers.count, calls, keep)
        else:
            calls.append(Call(make_lot, (lot.id, lot.work(files)), keep))
    workers.run(calls, counter(progress, "reading sources", sum(len(lot.sources) for lot in lots)))
    return receipts


def _share(lot: Lot, files: SourceFiles, shares: int, calls: deque[Call], keep: Callable[[Receipt], None]) -> None:
    work, ends = lot.work(files), lot.sizes.cumsum()
    bounds = sorted({0, len(work), *np.searchsorted(ends, np.arange(1, shares) * ends[-1] / shares).tolist()})
    spills: dict[int, Path] = {}

    def joined(receipt: Receipt) -> None:
        keep(receipt)
        for path in spills.values():
            path.unlink(missing_ok=True)

    def spilled(start: int, path: Path) -> None:
        spills[start] = path
        if len(spills) == len(bounds) - 1:
            calls.appendleft(Call(join_spills, (lot.id, [spills[start] for start in bounds[:-1]]), joined))

    calls.extend(Call(spill_sources, work[start:stop], partial(spilled, start)) for start, stop in pairwise(bounds))
