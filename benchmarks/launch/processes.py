"""Runs launchers side by side, reads their output, and leaves none of their processes behind."""

import contextlib
import os
import queue
import signal
import subprocess
import threading
from collections.abc import Iterator
from typing import NamedTuple

from benchmarks import ROOT
from benchmarks.launch.signals import uninterrupted

GRACE_SECONDS = 5


class Command(NamedTuple):
    arguments: list[str]
    variables: dict[str, str]


class Output(NamedTuple):
    """A line from a launcher or, with no line, its exit status."""

    launcher: int
    line: str | None
    status: int | None = None


class Launchers:
    def __init__(self, commands: list[Command]) -> None:
        self._commands = commands
        self._processes: list[subprocess.Popen[str]] = []
        self._outputs: queue.SimpleQueue[Output] = queue.SimpleQueue()

    def __enter__(self) -> "Launchers":
        try:
            for index, command in enumerate(self._commands):
                self._start(index, command)
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *_: object) -> None:
        with uninterrupted():
            # SIGTERM first, on which a launcher ends its ranks on other machines.
            for index in range(len(self._processes)):
                self.signal(index, signal.SIGTERM)
            for index, process in enumerate(self._processes):
                with contextlib.suppress(subprocess.TimeoutExpired):
                    process.wait(GRACE_SECONDS)
                self.signal(index, signal.SIGKILL)
                process.wait()

    def signal(self, launcher: int, number: int) -> None:
        """Signal a launcher and everything that it started on this machine."""
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self._processes[launcher].pid, number)

    def outputs(self, silence: float | None = None) -> Iterator[Output]:
        """Until all have ended. Raises ``queue.Empty`` after ``silence`` seconds without output."""
        running = len(self._processes)
        while running:
            output = self._outputs.get(timeout=silence)
            running -= output.line is None
            yield output

    def _start(self, index: int, command: Command) -> None:
        paths = filter(None, (str(ROOT), os.environ.get("PYTHONPATH")))
        process = subprocess.Popen(
            command.arguments,
            env={**os.environ, "PYTHONPATH": os.pathsep.join(paths), **command.variables},
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            errors="replace",
            start_new_session=True,
        )
        self._processes.append(process)
        threading.Thread(target=self._read, args=(index, process), daemon=True).start()

    def _read(self, index: int, process: "subprocess.Popen[str]") -> None:
        assert process.stdout is not None
        with process.stdout as lines:
            for line in lines:
                self._outputs.put(Output(index, line.rstrip("\n")))
        self._outputs.put(Output(index, None, process.wait()))
