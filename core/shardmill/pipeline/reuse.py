"""Finding the lots that need not be made again."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from shardmill.pipeline.digests import checksums, counter
from shardmill.pipeline.plan import Lot
from shardmill.pipeline.receipts import Receipt, load_receipt
from shardmill.pipeline.workers import Workers
from shardmill.settings import Progress
from shardmill.store.workspace import Workspace


class Finished(NamedTuple):
    """`verified` names the lots among `receipts` that were read to be sure of, and whose record is stale."""

    receipts: dict[str, Receipt]
    verified: set[str]


def finished_lots(
    workspace: Workspace, committed: Mapping[str, Receipt], lots: Sequence[Lot], workers: Workers, progress: Progress
) -> Finished:
    """Find the lots whose shards are all there and sound, in the dataset or from an unfinished build."""
    root = workspace.root
    finished, touched = {}, []
    for lot in lots:
        saved, receipt = load_receipt(workspace, lot.id), committed.get(lot.id)
        is_settled = receipt is not None and not receipt.failed and receipt.is_in_place(root)
        # The saved one has a checksum, so it also mends a manifest that was tampered with.
        if saved and (not is_settled or (not saved.receipt.failed and saved.receipt.is_in_place(root))):
            receipt = saved.receipt
        if receipt is not None and receipt.is_in_place(root):
            finished[lot.id] = receipt
            if not saved or saved.receipt.shards != receipt.shards or saved.mtimes != receipt.mtimes(root):
                touched.append(receipt)
    sizes = {f"{root}/{shard['file']}": shard["bytes"] for receipt in touched for shard in receipt.shards}
    found = checksums(sizes, workers, counter(progress, "checking shards", len(sizes)))
    for receipt in touched:
        if any(found[f"{root}/{shard['file']}"] != shard["checksum"] for shard in receipt.shards):
            del finished[receipt.id]
    return Finished(finished, {receipt.id for receipt in touched} & finished.keys())
