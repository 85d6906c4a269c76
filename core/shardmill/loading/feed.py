"""One pass over a schedule: planning ahead, fetching in the background, and running the task."""

from collections import deque
from collections.abc import Generator, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from itertools import accumulate, islice, pairwise

import numpy as np
from numpy.typing import NDArray

from shardmill.loading.draws import Draws
from shardmill.loading.readahead import ReadAhead
from shardmill.loading.reading import Request
from shardmill.loading.sampling import Epoch
from shardmill.loading.task import Batch, Chain
from shardmill.loading.transfer import Prepared, Transfer
from shardmill.store.hashing import hash_labels, scramble

# Small batches are planned and fetched several at a time, which spreads the cost of a hand-over.
_JOINED_BYTES = 4_000_000
_JOINED_SAMPLES = 4096


@dataclass(frozen=True)
class Feed:
    chain: Chain
    transfer: Transfer
    seed: int
    rank: int
    augment: bool
    prefetch: int
    block: int | None

    def batches(self, epoch: Epoch, first_step: int) -> Generator[Batch, None, None]:
        """Yield the batches from `first_step` on. Closing the generator ends its threads."""
        fetcher = ThreadPoolExecutor(1, "shardmill-fetch")
        ahead = ReadAhead(self.chain.reading, self.block, epoch, self.rank, first_step) if self.block else None
        plans = (self._plan(epoch, steps, ahead) for steps in self._joined_steps(epoch, first_step))
        pending: deque[tuple[Request, Batch, Prepared | Future[Prepared]]] = deque()
        try:
            while True:
                for request, host, prepared in islice(plans, self.prefetch + 1 - len(pending)):
                    background = self.prefetch and (prepared.copies or self.transfer.device.type == "cuda")
                    fetching = fetcher.submit(self.transfer.fetch, prepared) if background else prepared
                    pending.append((request, host, fetching))
                    del prepared, fetching
                if not pending:
                    return
                yield from self._deliver(*pending.popleft())
        finally:
            fetcher.shutdown(cancel_futures=True)
            if ahead is not None:
                ahead.close()

    def _joined_steps(self, epoch: Epoch, first_step: int) -> Iterator[range]:
        schedule, item_bytes = epoch.schedule, self.chain.reading.item_bytes()
        steps, joined = schedule.steps(self.rank), 1
        if item_bytes is not None and self.transfer.may_join_batches and steps:
            size = max(1, int(schedule.stops[0, 0] - schedule.starts[0, 0]))
            joined = max(1, min(_JOINED_SAMPLES, _JOINED_BYTES // max(item_bytes, 1)) // size)
        return (range(start, min(start + joined, steps)) for start in range(first_step, steps, joined))

    def _plan(self, epoch: Epoch, steps: range, ahead: ReadAhead | None) -> tuple[Request, Batch, Prepared]:
        if ahead is not None:
            ahead.reach(steps.stop)
        batches = [epoch.schedule.batch(step, self.rank) for step in steps]
        bounds = [0, *accumulate(len(slots) for slots, _ in batches)]
        slots = np.concatenate([slots for slots, _ in batches])
        is_repeat = np.zeros(len(slots), bool)
        for (start, stop), (_, fresh) in zip(pairwise(bounds), batches, strict=True):
            is_repeat[start + fresh : stop] = True
        draws = Draws(partial(self._sample_seeds, epoch, slots))
        request = Request(epoch.items(slots), draws, self.augment, self.transfer.gathers_on_device)
        planned = {**self.chain.reading.plan(request), "index": request.items.copy(), "is_repeat": is_repeat}
        host = {name: value for name, value in planned.items() if isinstance(value, np.ndarray)}
        return request, host, self.transfer.prepare(planned, bounds)

    def _sample_seeds(self, epoch: Epoch, slots: NDArray[np.int64]) -> NDArray[np.uint64]:
        reading, items = self.chain.reading, epoch.items(slots)
        keys = reading.view.storage.column("key").text_hashes(reading.view.find(reading.samples(items)))
        seeds = scramble(keys, hash_labels("draws", self.seed, epoch.number))
        variants = reading.variants(items)
        seeds = scramble(np.zeros_like(items) if variants is None else variants, seeds)
        return scramble(np.zeros_like(items) if epoch.weighted is None else epoch.weighted.repeats[slots], seeds)

    def _deliver(self, request: Request, host: Batch, fetching: Prepared | Future[Prepared]) -> Iterator[Batch]:
        prepared = fetching.result() if isinstance(fetching, Future) else self.transfer.fetch(fetching)
        batches, bounds = deque(self.transfer.batches(prepared)), prepared.bounds
        # Whatever still refers to a batch keeps its buffer from being used again.
        del prepared, fetching
        for start, stop in pairwise(bounds):
            if self.chain.is_empty:
                yield batches.popleft()
            elif len(bounds) == 2:
                yield self.chain.run(batches.popleft(), request.draws, host, self.augment, self.transfer)
            else:
                own = {name: values[start:stop] for name, values in host.items()}
                draws = request.draws._between(start, stop)
                yield self.chain.run(batches.popleft(), draws, own, self.augment, self.transfer)
