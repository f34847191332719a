"""Proves a plan free of deadlock, and measures a schedule, without a cluster."""

import functools
import gc
from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import NamedTuple

from zero_ext.pipe.plan import schedules
from zero_ext.pipe.plan.early_receives import with_early_receives
from zero_ext.pipe.plan.lowering import (
    TICKS,
    Exchange,
    Expect,
    Message,
    PlanError,
    Program,
    Transfer,
    in_flight,
    lower,
    made_by,
    needed_by,
)
from zero_ext.pipe.plan.overlap import tuned
from zero_ext.pipe.plan.schedules import Action, B, F, I, Placement, W

# Planning as if transfers took time puts each receive at least one action ahead of its use.
OVERLAP_LATENCY = 1


@contextmanager
def _without_collections() -> Iterator[None]:
    """A large plan is millions of tuples and no cycle. Looking for one would double the time."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


@functools.lru_cache(maxsize=16)
@_without_collections()
def proven_program(name: str, placement: Placement, count: int, rank: int, overlap: bool, split: bool) -> Program:
    """One rank's part of a plan that has passed :func:`prove`."""
    actions = all_actions(name, placement, count)
    if not split:
        actions = [schedules.unsplit(mine) for mine in actions]
    if overlap:
        actions = tuned(actions, placement, OVERLAP_LATENCY)
    plan = lower(actions, placement, OVERLAP_LATENCY if overlap else None)
    variants = [plan.programs, with_early_receives(plan, placement.stages)] if overlap else [plan.programs]
    for programs in variants:
        prove(programs, placement, count, training=name != schedules.EVALUATION)
    return variants[-1][rank]


def all_actions(name: str, placement: Placement, count: int) -> list[list[Action]]:
    return [schedules.actions_of(name, placement, count, rank) for rank in range(placement.ranks)]


def prove(programs: Sequence[Program], placement: Placement, count: int, training: bool = True) -> None:
    """Run the plan under the strictest rules that a backend may have, and check that it does all the work.

    Nothing is buffered. A rank stays in an exchange until all of its transfers have met their other
    ends, and the transfers from one rank to another meet in the order of posting, whatever they hold.
    """
    ranks = [_Rank(rank, program, placement) for rank, program in enumerate(programs)]
    runnable = deque(ranks)
    while runnable:
        rank = runnable.popleft()
        while rank.advance():
            pairs = [(rank, ranks[transfer.receiver]) for transfer in rank.sends]
            pairs += [(ranks[transfer.sender], rank) for transfer in rank.receives]
            for sender, receiver in pairs:
                if _meet(sender, receiver):
                    runnable.append(receiver if sender is rank else sender)
    if stuck := {rank.index: [*rank.sends, *rank.receives] for rank in ranks if rank.sends or rank.receives}:
        raise PlanError(f"The plan deadlocks. The ranks wait for {stuck}.")
    for rank in ranks:
        last_passes = [B, W] if training else [F]
        finished = sum(kind in last_passes for kind in rank.progress.values())
        if finished != count * placement.stages_per_rank or rank.held:
            raise PlanError(f"The plan leaves work undone on rank {rank.index}.")


class _Rank:
    def __init__(self, index: int, program: Program, placement: Placement) -> None:
        self.index, self._program, self._placement = index, iter(program), placement
        self.sends: list[Transfer] = []
        self.receives: list[Transfer] = []
        self.held: set[Message] = set()
        self.progress: dict[tuple[int, int], schedules.Pass] = {}

    def advance(self) -> bool:
        """Run up to the next exchange and post it. False while the last one is open, and at the end."""
        if not (self.sends or self.receives):
            for step in self._program:
                if isinstance(step, Expect):
                    self.receives = list(step.receives)
                    return True
                if isinstance(step, Exchange):
                    self.sends = list(step.sends)
                    self.receives = [transfer for transfer in step.receives if transfer.message not in self.held]
                    return True
                self._run(step)
        return False

    def _run(self, action: Action) -> None:
        work = action.stage, action.micro_batch
        follows = None if action.kind is F else I if action.kind is W else F
        if self._placement.rank_of(action.stage) != self.index or self.progress.get(work) is not follows:
            raise PlanError(f"Rank {self.index} runs {action} out of turn.")
        self.progress[work] = action.kind
        if message := needed_by(action, self._placement.stages):
            self.take(message)
        if message := made_by(action, self._placement.stages):
            self.held.add(message)

    def take(self, message: Message) -> None:
        if message not in self.held:
            raise PlanError(f"Rank {self.index} uses {message} before it has it.")
        self.held.remove(message)


def _meet(sender: _Rank, receiver: _Rank) -> bool:
    send = next((transfer for transfer in sender.sends if transfer.receiver == receiver.index), None)
    receive = next((transfer for transfer in receiver.receives if transfer.sender == sender.index), None)
    if not (send and receive):
        return False
    if send != receive:
        raise PlanError(f"The plan delivers {send} where {receive} is expected.")
    sender.sends.remove(send)
    receiver.receives.remove(receive)
    sender.take(send.message)
    receiver.held.add(send.message)
    return True


class Figures(NamedTuple):
    """A schedule on equal stages with free transfers, where a backward pass takes twice a forward pass."""

    starts: list[list[tuple[int, Action]]]
    ticks: int
    busy_ticks: int
    stages_in_flight: list[int]
    stages_per_rank: int

    @property
    def over_limit(self) -> float:
        return self.ticks / self.busy_ticks

    @property
    def bubble(self) -> float:
        return 1 - self.busy_ticks / self.ticks

    @property
    def peak_activations(self) -> float:
        """On the worst rank, in units of one micro-batch through all of that rank's layers."""
        return max(self.stages_in_flight) / self.stages_per_rank


def simulate(name: str, placement: Placement, count: int) -> Figures:
    schedules.check_fit(name, placement, count)
    actions = all_actions(name, placement, count)
    _, starts, ticks = lower(actions, placement, latency=0)
    busy = sum(TICKS[action.kind] for action in actions[0])
    return Figures(starts, ticks, busy, [max(in_flight(mine)) for mine in actions], placement.stages_per_rank)
