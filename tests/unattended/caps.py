"""Caps on the memory and the processor time of a block of code."""

import mmap
import resource
import signal
from contextlib import contextmanager
from pathlib import Path

# A call that blocks takes no processor time.
_BLOCKED_SECONDS = 60


class TooSlow(BaseException):
    """Not an Exception, which the build would report as a bad source."""


@contextmanager
def capped(seconds=5, megabytes=500):
    def give_up(*_):
        raise TooSlow(f"over {seconds} s of processor time, or blocked")

    in_use = int(Path("/proc/self/statm").read_text().split()[0]) * mmap.PAGESIZE
    limits = resource.getrlimit(resource.RLIMIT_AS)
    handlers = {number: signal.signal(number, give_up) for number in (signal.SIGPROF, signal.SIGALRM)}
    resource.setrlimit(resource.RLIMIT_AS, (in_use + megabytes * 10**6, limits[1]))
    signal.setitimer(signal.ITIMER_PROF, seconds)
    signal.alarm(_BLOCKED_SECONDS)
    try:
        yield
    finally:
        signal.setitimer(signal.ITIMER_PROF, 0)
        signal.alarm(0)
        for number, handler in handlers.items():
            signal.signal(number, handler)
        resource.setrlimit(resource.RLIMIT_AS, limits)
