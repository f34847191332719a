"""Says which rank a long wait is for, and at which line of the user's code.

A rank often waits for a neighbour that is itself waiting. So a thread on each rank writes to the job's store what any
long wait is for, and a rank that is about to warn follows those entries to the ranks that are not waiting.
It also writes there when the rank stands still in a call of ``torch.distributed``, for the sake of ``roll_call``.
"""

import contextlib
import json
import math
import os
import sys
import sysconfig
import threading
import time
import traceback
import warnings
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch.distributed as dist

from zero_ext.comm.backend import process_groups
from zero_ext.comm.rounds import members_in
from zero_ext.errors import ZeroExtWarning
from zero_ext.wording import named_ranks

_LIBRARIES = (
    os.path.dirname(os.path.dirname(__file__)) + os.sep,
    *(sysconfig.get_path(name) + os.sep for name in ("stdlib", "purelib", "platlib")),
    *(os.path.dirname(sys.modules[name].__file__ or "") + os.sep for name in ("torch", "deepspeed")),
    "<frozen",
)
_COLLECTIVES = tuple(
    os.path.join(os.path.dirname(sys.modules[name].__file__ or ""), "") for name in (dist.__name__, "deepspeed.comm")
)
_LOOKS_PER_WARNING = 8
LOOK_SECONDS = 2.0

_warn_after: float | None = 60.0
_watchdogs: list["Watchdog"] = []


def set_slow_rank_warning(seconds: float | None) -> None:
    global _warn_after
    _warn_after = seconds
    for watchdog in _watchdogs:
        watchdog.alarm.set()


class Wait:
    """A ``with`` block in which this rank waits for ``ranks``, which may change as it goes."""

    def __init__(self, waits: list["Wait"], what: str, ranks: Sequence[int]) -> None:
        self._waits, self.what, self.ranks = waits, what, ranks
        self.blamed: list[int] | None = None
        self.due = 1

    def __enter__(self) -> "Wait":
        self.started, self.thread = time.monotonic(), threading.get_ident()
        self._waits.append(self)
        return self

    def __exit__(self, *_: object) -> None:
        self._waits.remove(self)


class Entry(NamedTuple):
    awaited: str  # a mask of ranks in hexadecimal, or nothing in a call of torch.distributed
    place: str
    identity: float  # the same for as long as the wait lasts
    written: float


class Watchdog:
    def __init__(self, rank: int, store: Any) -> None:
        self.waits: list[Wait] = []  # innermost last
        self.alarm = threading.Event()
        self._rank, self._shared_store, self._own_store = rank, store, None
        self._published = False
        self._collectives_begun: int | None = None  # at the last look, if the main thread was within one
        self._closed = False
        self._thread = threading.Thread(target=self._run, name="zero_ext watchdog", daemon=True)
        self._thread.start()
        _watchdogs.append(self)

    def close(self) -> None:
        self._closed = True
        self.alarm.set()
        _watchdogs.remove(self)
        if self._thread is not threading.current_thread():
            self._thread.join(5)

    def _run(self) -> None:
        while not self._closed:
            limit = _warn_after or math.inf
            interval = min(limit / _LOOKS_PER_WARNING, LOOK_SECONDS)
            if not self.alarm.wait(interval):
                self._look(limit, interval)
            self.alarm.clear()

    def _look(self, limit: float, interval: float) -> None:
        wait = next(iter(self.waits[-1:]), None)
        waited = time.monotonic() - wait.started if wait else 0
        with contextlib.suppress(RuntimeError):  # the store may have died with its rank
            self._publish(wait if waited >= interval else None)
        if wait is not None and waited >= wait.due * limit:
            wait.due += 1
            self._warn(wait, waited)

    def _store(self) -> Any:
        """The waiting thread may have locked the shared connection."""
        if self._own_store is None:
            self._own_store = self._shared_store.clone()
        return self._own_store

    def _publish(self, wait: Wait | None) -> None:
        main, text = threading.main_thread().ident or 0, ""
        before, self._collectives_begun = self._collectives_begun, None if wait else _collectives_begun_by(main)
        if wait is not None:
            awaited, place = hex(sum(1 << rank for rank in set(wait.ranks))), "{}:{}".format(*user_line(wait.thread))
            text = json.dumps(Entry(awaited, f"{wait.what} at {place}", wait.started, time.monotonic()))
        elif before is not None and before == self._collectives_begun:
            place = "a call of torch.distributed at {}:{}".format(*user_line(main))
            text = json.dumps(Entry("", place, before, time.monotonic()))
        if text or self._published:
            self._store().set(f"waiting/{self._rank}", text)
            self._published = bool(text)

    def _warn(self, wait: Wait, waited: float) -> None:
        file, line = user_line(wait.thread)
        missing, waiting = [rank for rank in wait.ranks if rank != self._rank], dict[int, Any]()
        with contextlib.suppress(RuntimeError):
            missing, waiting = self._trace(missing)
        if missing == wait.blamed or wait not in self.waits or not (missing or waiting):
            return
        wait.blamed = missing
        text = f"zero_ext: rank {self._rank} has waited {waited:.0f} s in {wait.what} at {file}:{line}"
        if missing:
            text += f" for {named_ranks(missing)}. Look there for slow work, or for a branch that skips this call."
        else:
            here = f"{wait.what} at {file}:{line}"
            other = next((rank for rank, place in waiting.items() if place != here), min(waiting))
            text += f", and all the ranks that it waits for are waiting too: rank {other} in {waiting[other]}."
        try:
            warnings.warn_explicit(f"{text} It waits on.", ZeroExtWarning, file, line)
        except ZeroExtWarning as warning:  # under -W error
            print(warning, file=sys.stderr, flush=True)

    def _trace(self, awaited: list[int]) -> tuple[list[int], dict[int, str]]:
        """The ranks that hold this one up and do not wait themselves, and where those in between wait."""
        missing, waiting, seen = [], {}, {self._rank, *awaited}
        while awaited:
            further = 0
            for rank, entry in zip(awaited, self.entries(awaited), strict=True):
                if entry and entry.awaited:
                    waiting[rank] = entry.place
                    further |= int(entry.awaited, 16)
                else:
                    missing.append(rank)
            awaited = [rank for rank in members_in(further) if rank not in seen]
            seen.update(awaited)
        return sorted(missing), waiting

    def entries(self, ranks: Sequence[int]) -> list[Entry | None]:
        """Reading an absent key would block. Halving finds a few absent ones among many in a few calls."""
        keys = [f"waiting/{rank}" for rank in ranks]
        if self._store().check(keys):
            return [Entry(*json.loads(text)) if text else None for text in self._store().multi_get(keys)]
        half = len(ranks) // 2
        return self.entries(ranks[:half]) + self.entries(ranks[half:]) if half else [None]


def _collectives_begun_by(thread: int) -> int | None:
    """None unless the thread is within one now."""
    frame = sys._current_frames().get(thread)
    if frame is None or not frame.f_code.co_filename.startswith(_COLLECTIVES):
        return None
    total = 0
    for group in process_groups():
        with contextlib.suppress(RuntimeError):  # not every backend counts
            total += group._get_sequence_number_for_group()
    return total


def user_line(thread: int) -> tuple[str, int]:
    """The innermost line outside the libraries. Autograd's threads have none, so the main thread is next."""
    frames = sys._current_frames()
    outermost = ("<unknown>", 0)
    for frame in (frames.get(thread), frames.get(threading.main_thread().ident or 0)):
        for current, line in traceback.walk_stack(frame) if frame else ():
            outermost = current.f_code.co_filename, line
            if not outermost[0].startswith(_LIBRARIES):
                return outermost
    return outermost
