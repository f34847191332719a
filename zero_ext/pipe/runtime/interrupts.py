"""Holds Ctrl-C back until the ranks can stop together, with no transfer or collective half done."""

import signal
import threading
from typing import Any


class DeferredInterrupt:
    """A second Ctrl-C raises at once, for a step that is stuck. A handler of the user's own is left alone."""

    def __init__(self) -> None:
        self.is_pending = False
        self._installed = False

    def __enter__(self) -> "DeferredInterrupt":
        in_main = threading.current_thread() is threading.main_thread()
        self._installed = in_main and signal.getsignal(signal.SIGINT) is signal.default_int_handler
        if self._installed:
            signal.signal(signal.SIGINT, self._note)
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: Any) -> None:
        if self._installed:
            signal.signal(signal.SIGINT, signal.default_int_handler)
        if self.is_pending and kind is None:
            raise KeyboardInterrupt

    def _note(self, *_: Any) -> None:
        if self.is_pending:
            raise KeyboardInterrupt
        self.is_pending = True
