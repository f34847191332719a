"""Lets clean-up code run when the command is told to stop."""

import signal
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any

_STOPS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)


def interruptible() -> AbstractContextManager[None]:
    """Within the block, every request to stop raises KeyboardInterrupt."""
    return _handled_by(signal.default_int_handler)


def uninterrupted() -> AbstractContextManager[None]:
    """An impatient second Ctrl-C must not cut a clean-up short."""
    return _handled_by(signal.SIG_IGN)


@contextmanager
def _handled_by(handler: Any) -> Iterator[None]:
    # A signal that is ignored stays so: that is what nohup asks for.
    before = {stop: signal.signal(stop, handler) for stop in _STOPS if signal.getsignal(stop) is not signal.SIG_IGN}
    try:
        yield
    finally:
        for stop, previous in before.items():
            signal.signal(stop, previous)
