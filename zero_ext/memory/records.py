"""The report files: one per rank, with one JSON object to a line.

A ``start`` record gives the format's version and opens a run. Later runs are appended, so a job
that restarts after a crash does not erase the record of the crash.
"""

import json
import os
from pathlib import Path
from typing import Any

FORMAT = "zero_ext.memory"
VERSION = 1


def file_name(rank: int) -> str:
    return f"rank{rank}.jsonl"


class RecordFile:
    """Each record goes straight to the kernel, so a killed process loses at most part of one line."""

    def __init__(self, folder: Path, rank: int, **about: Any) -> None:
        self.path = folder / file_name(rank)
        self._start: bytes = _line({"type": "start", "format": FORMAT, "version": VERSION, "rank": rank, **about})
        self._descriptor: int | None = None

    def write(self, kind: str, **fields: Any) -> None:
        """After an OSError the record is lost, and the next call tries again."""
        line = _line({"type": kind, **fields})
        try:
            if self._descriptor is None:
                line = self._open() + self._start + line
            while line and self._descriptor is not None:
                line = line[os.write(self._descriptor, line) :]
        except OSError:
            self.close()
            raise

    def close(self) -> None:
        descriptor, self._descriptor = self._descriptor, None
        if descriptor is not None:
            os.close(descriptor)

    def _open(self) -> bytes:
        """Returns what it takes to end a line that an earlier write left unfinished."""
        self.path.parent.mkdir(parents=True, exist_ok=True)
        self._descriptor = os.open(self.path, os.O_RDWR | os.O_CREAT | os.O_APPEND, 0o666)
        size = os.fstat(self._descriptor).st_size
        return b"\n" if size and os.pread(self._descriptor, 1, size - 1) != b"\n" else b""


def _line(record: dict[str, Any]) -> bytes:
    return json.dumps(record, separators=(",", ":")).encode() + b"\n"
