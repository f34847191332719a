"""One line that says what a suite is doing."""

import shutil
import time
from typing import TextIO

SECONDS_BETWEEN_LOG_LINES = 10


class Progress:
    """A terminal's line is rewritten in place. A file gets a new line now and then."""

    def __init__(self, suite: str, stream: TextIO) -> None:
        self._suite, self._stream = suite, stream
        self._due = 0.0

    def show(self, doing: str) -> None:
        line = f"{self._suite}: {doing}"
        if self._stream.isatty():
            print(f"\r\033[K{line[: shutil.get_terminal_size().columns - 1]}", end="", file=self._stream, flush=True)
        elif time.monotonic() >= self._due:
            self._due = time.monotonic() + SECONDS_BETWEEN_LOG_LINES
            print(line, file=self._stream, flush=True)

    def finish(self, outcome: str) -> None:
        erase = "\r\033[K" if self._stream.isatty() else ""
        print(f"{erase}{self._suite}: {outcome}", file=self._stream, flush=True)
