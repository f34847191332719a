"""How a failure on one rank becomes an error on all of them."""

import gc
import json
import traceback
import types
from typing import Any, NamedTuple

import torch
import torch.distributed as dist

from zero_ext.errors import ZeroExtError
from zero_ext.pipe.runtime.clock import Activity, Clock

_END, _ERROR, _INTERRUPT = 1, 2, 3
_REPORT_CHARACTERS = 2000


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
    micro_batch: int | None
    activity: str

    @classmethod
    def of(cls, clock: Clock) -> "Place":
        return cls(dist.get_rank(), clock.stage, clock.micro_batch, clock.activity.value)

    def __str__(self) -> str:
        which = "" if self.micro_batch is None else f", micro-batch {self.micro_batch}"
        return f"rank {self.rank}, stage {self.stage}{which}, in the {self.activity}"


class Failure(NamedTuple):
    error: BaseException
    place: Place

    @classmethod
    def noted(cls, error: BaseException, clock: Clock) -> "Failure":
        note_place(error, Place.of(clock))
        return cls(error, Place.of(clock))

    @property
    def is_end_of_data(self) -> bool:
        return isinstance(self.error, StopIteration) and self.place.activity == Activity.FETCH


def note_place(error: BaseException, place: Place) -> None:
    """Tracebacks show the note from Python 3.11 on."""
    error.__dict__.setdefault("__notes__", []).append(f"zero_ext: the pipeline step failed on {place}.")


def forget_frames(error: BaseException | None) -> None:
    """A traceback keeps every tensor that its frames held, while the step needs the memory back."""
    seen = set()
    while error is not None and id(error) not in seen:
        seen.add(id(error))
        for frame, _ in traceback.walk_tb(error.__traceback__):
            # A cleared frame keeps its function. For a module with hooks, that is a closure over the call's arguments.
            if (frame.f_code.co_filename, frame.f_code.co_name) == (torch.nn.modules.module.__file__, "inner"):
                for cell in gc.get_referents(frame):
                    if isinstance(cell, types.CellType):
                        cell.cell_contents = None
        traceback.clear_frames(error.__traceback__)
        error = error.__cause__ or error.__context__


def urgency(failure: Failure | None) -> int:
    """The highest wins: Ctrl-C, then an error, then the end of the data; among equals, the lowest rank."""
    if failure is None:
        return 0
    cause = _INTERRUPT if isinstance(failure.error, KeyboardInterrupt) else _END if failure.is_end_of_data else _ERROR
    return dist.get_world_size() * cause - dist.get_rank()


def error_for_this_rank(highest: int, mine: Failure | None, world: Any, stepped: bool = False) -> BaseException:
    """Collective. A rank that failed keeps its own exception; the others get one that names the first failure."""
    cause, source = -(-highest // dist.get_world_size()), -highest % dist.get_world_size()
    report = b""
    if mine is not None and dist.get_rank() == source:
        summary = "".join(traceback.format_exception_only(mine.error)).partition("\nzero_ext: the pipeline")[0]
        out_of_memory = isinstance(mine.error, torch.OutOfMemoryError)
        report = json.dumps([mine.place, summary.strip()[:_REPORT_CHARACTERS], out_of_memory]).encode()
    where, text, out_of_memory = json.loads(world.broadcast(report, source))
    place = Place(*where)
    outcome = "The step was completed first." if stepped else "No optimizer step was taken."

    if mine is not None and urgency(mine) > (cause - 1) * dist.get_world_size():
        return mine.error
    if cause == _INTERRUPT:
        return KeyboardInterrupt(f"Rank {place.rank} was interrupted. {outcome}")
    if cause == _END:
        return StopIteration(f"The data ran out on {place}. {outcome}")
    kind = PipelineOutOfMemoryError if out_of_memory else PipelineStepError
    error = kind(f"The pipeline step failed on {place}: {text}\n{outcome}")
    error.rank, error.stage, error.micro_batch = place.rank, place.stage, place.micro_batch or 0
    return error
