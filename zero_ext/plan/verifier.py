"""Proves that a plan runs to its end and does all of its work."""

import itertools
from collections import deque
from collections.abc import Sequence

from zero_ext.plan import schedules
from zero_ext.plan.lowering import (
    Exchange,
    Expect,
    Gather,
    Message,
    PlanError,
    Program,
    Reduce,
    Transfer,
    made_by,
    needed_by,
)
from zero_ext.plan.schedules import Action, B, F, I, StageMap, W


def prove(programs: Sequence[Program], placement: StageMap, num_micro_batches: int, training: bool = True) -> None:
    """Run the plan under the strictest rules that a backend may have, and check that it does all the work.

    Nothing is buffered. A rank stays in an exchange until all of its transfers have met their other
    ends, and the transfers from one rank to another meet in the order of posting, whatever they hold.

    A gather or a reduction blocks until all replicas of the stage reach it. Replicas run the same
    programs, so each reaches it if this one does.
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
    last_passes = [B, W] if training else [F]
    for rank in ranks:
        if rank.gathered:
            raise PlanError(f"Rank {rank.index} gathers stage {min(rank.gathered)} and never reduces it.")
    for work in itertools.product(range(placement.stages), range(num_micro_batches)):
        if (rank := ranks[placement.rank_of(*work)]).progress.get(work) not in last_passes or rank.held:
            raise PlanError(f"The plan leaves work undone on rank {rank.index}.")


class _Rank:
    def __init__(self, index: int, program: Program, placement: StageMap) -> None:
        self.index, self._program, self._placement = index, iter(program), placement
        self.sends: list[Transfer] = []
        self.receives: list[Transfer] = []
        self.held: set[Message] = set()
        self.progress: dict[tuple[int, int], schedules.Pass] = {}
        self.gathered: set[int] = set()
        self._ungathered = {step.stage for step in program if isinstance(step, Gather | Reduce)}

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
                if isinstance(step, Action):
                    self._run(step)
                else:
                    self._join_replicas(step)
        return False

    def _join_replicas(self, step: Gather | Reduce) -> None:
        before, after = (
            (self._ungathered, self.gathered) if isinstance(step, Gather) else (self.gathered, self._ungathered)
        )
        if step.stage not in before:
            raise PlanError(f"Rank {self.index} runs {step} out of turn.")
        before.remove(step.stage)
        after.add(step.stage)

    def _run(self, action: Action) -> None:
        work = action.stage, action.micro_batch
        follows = None if action.kind is F else I if action.kind is W else F
        if self._placement.rank_of(*work) != self.index or self.progress.get(work) is not follows:
            raise PlanError(f"Rank {self.index} runs {action} out of turn.")
        if action.stage in self._ungathered:
            raise PlanError(f"Rank {self.index} runs {action} while that stage is not gathered.")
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
