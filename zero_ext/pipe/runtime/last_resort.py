"""Ends the job after a failure that may have left other ranks inside a collective, where no message reaches them."""

import contextlib
import os
import sys
import threading
import time
import traceback
from typing import Any

import psutil
import torch.distributed as dist

GRACE_SECONDS = 5.0
# A save that needs the other ranks never ends, and must not keep the job alive for ever.
STALLED_SAVE_SECONDS = 600.0
_WRITING_BYTES = 2**16


def end_job_unless_all_stop(error: BaseException, key: str) -> threading.Thread | None:
    """The caller raises. Unless the other ranks get here too, this process exits once it has saved what it wants.

    That makes the launcher end the job even when the script catches the error.
    """
    rank = dist.get_rank()
    if dist.get_world_size() == 1:
        return None
    _say(f"rank {rank} cannot recover from this error:\n{''.join(traceback.format_exception(error))}")
    all_stopped, caller = threading.Event(), threading.get_ident()
    # The store may hang, so it has a thread of its own.
    threading.Thread(target=_count_stopped, args=(key, all_stopped), daemon=True).start()
    watchdog = threading.Thread(target=_exit_when_idle, args=(rank, caller, all_stopped), daemon=True)
    watchdog.start()
    return watchdog


def _count_stopped(key: str, all_stopped: threading.Event) -> None:
    with contextlib.suppress(RuntimeError, ValueError):  # the store may have died with its rank
        store: Any = dist.distributed_c10d._get_default_store()
        world, stopped = dist.get_world_size(), store.add(key, 1)
        while stopped < world:
            time.sleep(0.1)
            stopped = store.add(key, 0)
        all_stopped.set()


def _exit_when_idle(rank: int, caller: int, all_stopped: threading.Event) -> None:
    written, last_write = _bytes_written(), time.monotonic()
    while not all_stopped.wait(GRACE_SECONDS):
        before, written = written, _bytes_written()
        if written - before >= _WRITING_BYTES:
            last_write = time.monotonic()
        elif not _handles_an_error(caller) or time.monotonic() - last_write > STALLED_SAVE_SECONDS:
            _say(f"rank {rank} exits to end the job, since other ranks still wait.")
            os._exit(1)


def _bytes_written() -> int:
    with contextlib.suppress(psutil.Error, AttributeError, OSError):
        return psutil.Process().io_counters().write_chars
    return 0


def _handles_an_error(thread: int) -> bool:
    """Whether it is in an ``except`` or ``finally`` block, where a script makes its emergency save."""
    return sys._current_exceptions().get(thread) not in (None, (None, None, None))  # a triple before Python 3.12


def _say(text: str) -> None:
    print(f"zero_ext: {text}", file=sys.stderr, flush=True)
