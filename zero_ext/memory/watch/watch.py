"""One watch for the process: memory is the process's, and a leak may outlast any one engine."""

import contextlib
import socket
import sys
import time
from collections.abc import Mapping
from datetime import datetime, timezone
from pathlib import Path
from typing import Any

import torch.distributed as dist

from zero_ext import comm
from zero_ext.config.settings import WatchSettings
from zero_ext.engine_view import Engine
from zero_ext.errors import warn
from zero_ext.memory.inventory import graph_count
from zero_ext.memory.records import RecordFile
from zero_ext.memory.watch.census import tensor_count
from zero_ext.memory.watch.findings import Finding
from zero_ext.memory.watch.idle import Activity, IdleEngines
from zero_ext.memory.watch.inquiry import Inquiry

_watches: dict[Path, "Watch"] = {}


def watch_for(settings: WatchSettings) -> "Watch":
    """Collective: the ranks' files get the same name for the run."""
    now = datetime.now(timezone.utc).isoformat(timespec="milliseconds")
    run = comm.world("the start of the leak watch").broadcast(now.encode(), 0).decode()
    folder = Path(settings.report_dir).expanduser().absolute()
    if folder not in _watches:
        _watches[folder] = Watch(folder, run)
    return _watches[folder]


class Watch:
    """It is local to the rank, and none of its failures reaches the training loop."""

    def __init__(self, folder: Path, run: str) -> None:
        self.findings: list[str] = []
        self._idle_engines = IdleEngines()
        self._rank = dist.get_rank()
        self._file = RecordFile(
            folder, self._rank, run=run, world_size=dist.get_world_size(), host=socket.gethostname()
        )
        self._started = time.monotonic()
        self._step = 0
        self._steps_seen = 0
        self._inquiries = [Inquiry(5, patient=False), Inquiry(128, patient=True), Inquiry(2048, patient=True)]
        self._named: set[str] = set()
        self._write_failed = False
        self._tensors_at_start = tensor_count()

    def add_engine(self, engine: Engine) -> Activity:
        if not self._idle_engines.any_alive():  # a new experiment in the same process
            self._named.clear()
            self.findings = []
        for inquiry in self._inquiries:
            inquiry.forget()
        return self._idle_engines.add(engine, self._steps_seen)

    def advance(self, engine_step: int) -> None:
        """With one engine the records carry its step numbers. With several they count the steps of all."""
        self._steps_seen += 1
        self._step = max(self._step + 1, engine_step)

    def sample(self, figures: Mapping[str, int]) -> None:
        tensors = tensor_count() - self._tensors_at_start
        self.record("sample", **figures, tensors_added=tensors)
        if not self._inquiries:
            return
        # The allocators' caches are left out: they grow until they fit the longest batch, and that is no leak.
        watched = {name: figures[name] for name in ("device_live_bytes", "heap_live_bytes") if name in figures}
        watched["process_bytes"] = figures["process_bytes"] - figures.get("heap_cached_bytes", 0)
        watched |= {"tensors": tensors, "graphs": graph_count()}
        try:
            found = self._idle_engines.check(self._steps_seen)
            for inquiry in self._inquiries:
                found += inquiry.add(watched)
        except Exception as error:
            self._inquiries = []
            _tell(f"the search for leaks on rank {self._rank} failed and is now off ({error!r}). Training goes on.")
        else:
            for finding in found:
                self._announce(finding)

    def record(self, kind: str, **fields: Any) -> None:
        try:
            self._file.write(kind, step=self._step, seconds=round(time.monotonic() - self._started, 3), **fields)
        except (OSError, ValueError) as error:
            if not self._write_failed:
                self._write_failed = True
                _tell(
                    f"rank {self._rank} cannot write {self._file.path} ({error}). Training and the watch go on, "
                    "and the file resumes when it can."
                )

    def _announce(self, finding: Finding) -> None:
        if finding.holder not in self._named:
            self._named.add(finding.holder)
            message = f"rank {self._rank} {finding.text}"
            self.findings.append(message)
            self.record("finding", holder=finding.holder, bytes_per_step=finding.bytes_per_step, message=message)
            _tell(message)


def _tell(message: str) -> None:
    try:
        warn(message)
    except Warning as warning:  # under -W error
        with contextlib.suppress(OSError):
            print(warning, file=sys.stderr)
