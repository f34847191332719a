"""How a failure on one rank becomes an error on all of them."""

import contextlib
import json
import os
import sys
import threading
import time
import traceback
from typing import Any, NamedTuple

import torch
import torch.distributed as dist

from zero_ext.comm import Channel
from zero_ext.errors import ZeroExtError

GRACE_SECONDS = 5
_REPORT_BYTES = 4096


class PipelineStepError(ZeroExtError):
    """A step failed on another rank. ``rank``, ``stage`` and ``micro_batch`` say where."""

    rank: int
    stage: int
    micro_batch: int


class PipelineOutOfMemoryError(PipelineStepError, torch.OutOfMemoryError):
    """Another rank ran out of memory, so ``except torch.OutOfMemoryError`` takes the same path on all ranks."""


class Place(NamedTuple):
    rank: int
    stage: int
    micro_batch: int
    activity: str

    def __str__(self) -> str:
        return f"rank {self.rank}, stage {self.stage}, micro-batch {self.micro_batch}, in the {self.activity}"


class Failure(NamedTuple):
    error: Exception
    place: Place

    @property
    def is_end_of_data(self) -> bool:
        return isinstance(self.error, StopIteration) and self.place.activity == "fetch"


def note_place(error: BaseException, place: Place) -> None:
    """Tracebacks show the note from Python 3.11 on."""
    error.__dict__.setdefault("__notes__", []).append(f"zero_ext: the pipeline step failed on {place}.")


def forget_frames(error: BaseException | None) -> None:
    """A traceback keeps every tensor that its frames held, while the step needs the memory back."""
    seen = set()
    while error is not None and id(error) not in seen:
        seen.add(id(error))
        traceback.clear_frames(error.__traceback__)
        error = error.__cause__ or error.__context__


class Ballot:
    """A maximum over a channel's ranks, in a buffer that is allocated once."""

    def __init__(self, channel: Channel, size: int) -> None:
        self._group = channel.group
        self._votes = torch.zeros(size, dtype=torch.int64, device=channel.device)

    def highest(self, *votes: int) -> list[int]:
        self._votes.copy_(torch.tensor(votes))
        dist.all_reduce(self._votes, dist.ReduceOp.MAX, self._group)
        return self._votes.tolist()


def urgency(failure: Failure | None) -> int:
    """The highest wins: an error before the end of the data, then the lowest rank."""
    return 0 if failure is None else dist.get_world_size() * (1 if failure.is_end_of_data else 2) - dist.get_rank()


def error_for_this_rank(highest: int, mine: Failure | None, channel: Channel) -> Exception:
    """Collective. A rank that failed keeps its own exception; the others get one that names the first failure."""
    source = -highest % dist.get_world_size()
    report = b""
    if mine is not None and dist.get_rank() == source:
        summary = "".join(traceback.format_exception_only(mine.error)).partition("\nzero_ext: the pipeline")[0]
        text = summary.strip().encode(errors="replace")[: _REPORT_BYTES // 8].decode(errors="ignore")
        report = json.dumps([mine.place, text, isinstance(mine.error, torch.OutOfMemoryError)]).encode()
    carrier = torch.frombuffer(bytearray(report.ljust(_REPORT_BYTES)), dtype=torch.uint8).to(channel.device)
    dist.broadcast(carrier, source, channel.group)
    where, text, out_of_memory = json.loads(bytes(carrier.tolist()))
    place = Place(*where)

    data_ran_out = highest <= dist.get_world_size()
    if mine is not None and (data_ran_out or not mine.is_end_of_data):
        return mine.error
    if data_ran_out:
        return StopIteration(f"The data ran out on {place}. No optimizer step was taken.")
    kind = PipelineOutOfMemoryError if out_of_memory else PipelineStepError
    error = kind(f"The pipeline step failed on {place}: {text}\nNo optimizer step was taken.")
    error.rank, error.stage, error.micro_batch = place[:3]
    return error


def end_job_unless_all_stop(error: BaseException, key: str) -> None:
    """For a failure that may have left other ranks inside a collective, where no message reaches them.

    The caller raises. If the other ranks do not get here too, this process exits, which makes the
    launcher end the job even when the script catches the error.
    """
    rank, world = dist.get_rank(), dist.get_world_size()
    if world == 1:
        return
    store: Any = dist.distributed_c10d._get_default_store()
    report = "".join(traceback.format_exception(error))
    print(f"zero_ext: rank {rank} cannot recover from this error:\n{report}", file=sys.stderr, flush=True)

    def exit_now() -> None:
        print(f"zero_ext: rank {rank} exits to end the job, since other ranks still wait.", file=sys.stderr, flush=True)
        os._exit(1)

    timer = threading.Timer(GRACE_SECONDS, exit_now)

    def wait_for_others() -> None:
        with contextlib.suppress(RuntimeError):  # the store may have died with its rank
            stopped = store.add(key, 1)
            while stopped < world:
                time.sleep(0.1)
                stopped = store.add(key, 0)
            timer.cancel()

    for thread in (timer, threading.Thread(target=wait_for_others)):
        thread.daemon = True
        thread.start()
