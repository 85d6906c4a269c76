"""Ending on Ctrl-C or SIGTERM by an exit, which, unlike the default, lets the clean-up run."""

import signal
import sys

_received: list[int] = []


def exit_on_signals() -> None:
    def stop(number: int, frame: object) -> None:
        _received.append(number)
        # A second signal ends us at once. That is safe too, and only leaves the clean-up to the next run.
        signal.signal(number, signal.SIG_DFL)
        sys.unraisablehook = lambda unraisable: None
        stop_if_asked()

    for number in (signal.SIGINT, signal.SIGTERM):
        # A shell starts background jobs with Ctrl-C ignored.
        if signal.getsignal(number) != signal.SIG_IGN:
            signal.signal(number, stop)


def stop_if_asked() -> None:
    """Exit, again if need be: a library's callback can swallow the first exit, or turn it into an error."""
    if _received:
        sys.exit(128 + _received[0])
