"""Running tasks in this process, or in a pool of processes that never outlive it."""

import ctypes
import math
import multiprocessing
import os
import signal
import sys
import threading
import time
import warnings
from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import FIRST_COMPLETED, Future, ProcessPoolExecutor, wait
from concurrent.futures.process import BrokenProcessPool
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, NamedTuple, Protocol, TypeAlias

from shardmill.errors import ShardmillError

Tick: TypeAlias = Callable[[int], None]
"""Adds to the amount of work done."""

_PR_SET_PDEATHSIG = 1
_POLL_SECONDS = 0.1


class Call(NamedTuple):
    """A worker runs `function(shared, argument, tick)`; the caller then runs `then(result)`."""

    function: Callable[[Any, Any, Tick], Any]
    argument: Any
    then: Callable[[Any], None]


class Workers(Protocol):
    """Each worker has its own copy of one `shared` object."""

    count: int

    def run(self, calls: deque[Call], tick: Tick) -> None:
        """Work the calls off from the left. A `then` may add more."""


@contextmanager
def local_workers(shared: object, count: int) -> Iterator[Workers]:
    workers = _Pool(shared, count)
    try:
        yield workers
    finally:
        workers.stop()


def usable_cores() -> int:
    """Count the cores that affinity and a container's CPU quota leave to this process."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    for files in (["cpu.max"], ["cpu/cpu.cfs_quota_us", "cpu/cpu.cfs_period_us"]):
        with suppress(OSError, ValueError):
            quota, period = " ".join(Path("/sys/fs/cgroup", file).read_text() for file in files).split()
            if int(quota) > 0:
                cores = min(cores, math.ceil(int(quota) / int(period)))
    return cores


class _Pool:
    """Starts its processes only once there is work for more than one."""

    def __init__(self, shared: object, count: int) -> None:
        self.count = count
        self._shared = shared
        self._executor: ProcessPoolExecutor | None = None

    def run(self, calls: deque[Call], tick: Tick) -> None:
        while calls and (self.count == 1 or len(calls) == 1):
            call = calls.popleft()
            call.then(call.function(self._shared, call.argument, tick))
        if calls:
            try:
                self._run_in_processes(calls, tick)
            except BrokenProcessPool:
                raise ShardmillError(
                    "A worker process died; the system may have run out of memory. Run the command again, "
                    "with fewer --jobs or a smaller --shard-size: it goes on from the finished shards."
                ) from None

    def _run_in_processes(self, calls: deque[Call], tick: Tick) -> None:
        executor = self._executor or self._start()
        running: dict[Future[Any], Call] = {}
        reported = sum(self._ticks)
        while calls or running:
            while calls and len(running) <= self.count:
                call = calls.popleft()
                with warnings.catch_warnings():
                    # Python warns of forking beside threads. Our workers use none of the parent's.
                    warnings.filterwarnings("ignore", ".*use of fork", DeprecationWarning)
                    running[executor.submit(_work, call.function, call.argument)] = call
            finished, _ = wait(running, _POLL_SECONDS, FIRST_COMPLETED)
            for future in finished:
                running.pop(future).then(future.result())
            done = sum(self._ticks)
            tick(done - reported)
            reported = done

    def _start(self) -> ProcessPoolExecutor:
        # Fork starts at once, shares the imports, and needs no __main__ guard in the user's script.
        context = multiprocessing.get_context("fork" if sys.platform == "linux" else "spawn")
        self._ticks = context.RawArray("q", self.count)
        self._executor = ProcessPoolExecutor(
            self.count, context, _start_worker, (self._shared, self._ticks, context.Value("i"), os.getpid())
        )
        return self._executor

    def stop(self) -> None:
        if self._executor is not None:
            # Busy or not: whatever they have finished is on disk.
            for process in list(self._executor._processes.values()):
                process.kill()
            self._executor.shutdown(cancel_futures=True)


_shared: object
_tick: Tick


def _start_worker(shared: object, ticks: Any, started: Any, parent: int) -> None:
    global _shared, _tick
    # The parent handles Ctrl-C, and ends its workers.
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
    threading.Thread(target=_end_with, args=(parent,), daemon=True).start()
    with started.get_lock():
        own = started.value
        started.value += 1

    def tick(amount: int) -> None:
        ticks[own] += amount

    _shared, _tick = shared, tick


def _end_with(parent: int) -> None:
    while os.getppid() == parent:
        time.sleep(5 * _POLL_SECONDS)
    os._exit(1)


def _work(function: Callable[[Any, Any, Tick], Any], argument: Any) -> Any:
    return function(_shared, argument, _tick)
