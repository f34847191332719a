"""The votes that keep all ranks on one course: before a step, before its update, and after it."""

import itertools
import json
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import NamedTuple, NoReturn

from zero_ext import comm
from zero_ext.budget.randomness import StepSeeds
from zero_ext.errors import ZeroExtError
from zero_ext.pipe.runtime import failure, last_resort
from zero_ext.pipe.runtime.clock import Clock
from zero_ext.pipe.runtime.failure import Failure
from zero_ext.pipe.runtime.interrupts import DeferredInterrupt

_engine_numbers = itertools.count()


class StepRequest(NamedTuple):
    """What a rank was asked to do. Ranks that differ in this would wait for each other for ever."""

    call: str
    num_micro_batches: int
    schedule: str | None = None
    reduce_output: str | None = None
    bcast_loss: bool = True


class Consensus:
    def __init__(self, clock: Clock, replica: int, replicas_are_independent: bool) -> None:
        """Independent replicas share no collective in evaluation, so their numbers of micro-batches may differ."""
        self._world, self._clock = comm.world("a pipeline step"), clock
        self._replica, self._independent = replica, replicas_are_independent
        self._number = next(_engine_numbers)
        self._fatal_error: str | None = None
        self._all_raise = False

    @contextmanager
    def step(self) -> Iterator[DeferredInterrupt]:
        """An error that the ranks did not agree on may have left some of them inside a collective."""
        if self._fatal_error:
            raise ZeroExtError(f"This engine cannot run after the error that it met earlier: {self._fatal_error}")
        self._all_raise = False
        self._clock.start_step()
        with DeferredInterrupt() as interrupt:
            try:
                yield interrupt
            except BaseException as error:
                if not self._all_raise:
                    self._fatal_error = repr(error)
                    if isinstance(error, Exception):
                        last_resort.end_job_unless_all_stop(error, f"zero_ext/stopped/{self._number}")
                raise
            finally:
                self._clock.end_step(keep=False)

    def before_passes(self, request: StepRequest, check: Callable[[], None] = lambda: None) -> None:
        """Raises on all ranks if ``check`` does on one, or if they were not asked for the same step."""
        mine = None
        try:
            if type(count := request.num_micro_batches) is not int or count < 1:
                raise ValueError(f"num_micro_batches must be a whole number, 1 or more, and is {count!r}.")
            check()
        except Exception as error:
            mine = Failure.noted(error, self._clock)
        digest = zlib.crc32(repr(request).encode())
        urgency, highest, lowest = self._world.max(failure.urgency(mine), digest, -digest)
        if urgency:
            self.raise_on_all([failure.error_for_this_rank(urgency, mine, self._world)])
        if highest + lowest and (difference := self._difference(request)):
            advice = "Every rank must make the same call, with the same arguments and batch size."
            self.raise_on_all([ZeroExtError(f"The ranks disagree on the next step: {difference}. {advice}")])

    def after_passes(self, mine: Failure | None, seeds: StepSeeds) -> list[BaseException]:
        """The error for :meth:`raise_on_all`, if the step has failed anywhere. The vote also settles the seeds."""
        urgency, drew = self._world.max(failure.urgency(mine), seeds.were_used)
        if drew:
            seeds.advance()
        return [failure.error_for_this_rank(urgency, mine, self._world)] if urgency else []

    def after_update(self, interrupt: DeferredInterrupt) -> list[BaseException]:
        """Likewise, for a Ctrl-C that came too late to stop the update."""
        mine = Failure.noted(KeyboardInterrupt(), self._clock) if interrupt.is_pending else None
        (urgency,) = self._world.max(failure.urgency(mine))
        return [failure.error_for_this_rank(urgency, mine, self._world, stepped=True)] if urgency else []

    def raise_on_all(self, errors: list[BaseException]) -> NoReturn:
        """Takes a list, because a name for the error in any frame would make a cycle through its traceback."""
        self._all_raise = True
        raise errors.pop()

    def _difference(self, mine: StepRequest) -> str | None:
        answers = [json.loads(answer) for answer in self._world.all_gather(json.dumps([self._replica, mine]).encode())]
        first_of_replica: dict[int, int] = {}
        for rank, (replica, request) in enumerate(answers):
            for index, field in enumerate(StepRequest._fields):
                may_differ = field == "num_micro_batches" and self._independent and request[0] == "eval_batch"
                other = first_of_replica.setdefault(replica, rank) if may_differ else 0
                if request[index] == (theirs := answers[other][1][index]):
                    continue
                if field == "call":
                    return f"rank {other} called {theirs} and rank {rank} called {request[index]}"
                return f"{field} is {theirs!r} on rank {other} and {request[index]!r} on rank {rank}"
        return None
