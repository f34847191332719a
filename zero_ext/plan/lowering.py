"""Lowers all ranks' actions, together, into actions and transfers.

The planner plays the schedule on a clock and gives both ends of each transfer the same tick. Every
rank posts its transfers in tick order, so the oldest one always has both ends posted. That rules out
deadlock even on NCCL, which matches untagged transfers strictly in order.
"""

import itertools
from collections import Counter, defaultdict, deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import NamedTuple

from zero_ext.errors import ZeroExtError
from zero_ext.plan.schedules import Action, B, F, I, StageMap, W

TICKS = {F: 1, B: 2, I: 1, W: 1}
_HELD = {F: 1, B: -1, I: 0, W: -1}
# A blocking receive waits until one of the next two actions needs it. Earlier costs memory, later adds bubbles.
_LOOKAHEAD = 2


class Message(NamedTuple):
    """What ``stage`` needs for one micro-batch: its input, or the gradient of its output."""

    is_gradient: bool
    stage: int
    micro_batch: int

    @property
    def source_stage(self) -> int:
        return self.stage + (1 if self.is_gradient else -1)


class Transfer(NamedTuple):
    message: Message
    sender: int
    receiver: int


class Exchange(NamedTuple):
    """The transfers that one rank posts as a batch: at most one to each peer, and one from it."""

    sends: tuple[Transfer, ...]
    receives: tuple[Transfer, ...]


class Expect(NamedTuple):
    """Receives of the rank's next exchange, which it may post ahead of the actions in between.

    It does so only if both ends take the sizes in that whole exchange for granted. Otherwise one of
    them would wait for a header that the other has yet to send.
    """

    receives: tuple[Transfer, ...]
    exchange: Exchange


class Gather(NamedTuple):
    """Makes a stage's sharded weights whole for the rest of the step. Collective over the stage's replicas."""

    stage: int


class Reduce(NamedTuple):
    """Reduces a stage's gradients and shards its weights again. Collective over the stage's replicas."""

    stage: int


Program = list[Action | Exchange | Expect | Gather | Reduce]


class PlanError(ZeroExtError):
    """A schedule or a plan cannot run to its end."""


def needed_by(action: Action, stages: int) -> Message | None:
    kind, stage, micro_batch = action
    if kind is W or stage == (0 if kind is F else stages - 1):
        return None
    return Message(kind is not F, stage, micro_batch)


def made_by(action: Action, stages: int) -> Message | None:
    kind, stage, micro_batch = action
    if kind is W or stage == (stages - 1 if kind is F else 0):
        return None
    return Message(kind is not F, stage + 1 if kind is F else stage - 1, micro_batch)


def in_flight(actions: Iterable[Action]) -> Iterator[int]:
    """After each action, how many more micro-batches' activations the rank holds than before the first."""
    return itertools.accumulate(_HELD[action.kind] for action in actions)


class Lowered(NamedTuple):
    programs: list[Program]
    starts: list[list[tuple[int, Action]]]
    ticks: int

    def ticks_of_use(self, stages: int) -> dict[Message | None, int]:
        """When the action that needs each message starts."""
        return {needed_by(action, stages): tick for mine in self.starts for tick, action in mine}


# Given a rank, its remaining actions and a test of readiness: the index of the action to start now, if any.
Chooser = Callable[[int, deque[Action], Callable[[Action], bool]], int | None]


def _in_order(rank: int, remaining: deque[Action], is_ready: Callable[[Action], bool]) -> int | None:
    return 0 if is_ready(remaining[0]) else None


def lower(
    actions: Sequence[Sequence[Action]], placement: StageMap, latency: int | None, choose: Chooser = _in_order
) -> Lowered:
    """With no ``latency``, a transfer takes place once both of its ends are between actions.

    With one, transfers run beside the actions and take that many ticks. An action joins its program
    when it ends, so a receive that falls due during an action is posted before it.
    """
    stages, remaining = placement.stages, [deque(mine) for mine in actions]
    programs: list[Program] = [[] for _ in actions]
    starts: list[list[tuple[int, Action]]] = [[] for _ in actions]
    ends: dict[int, int] = {}
    arrivals: dict[Message, int] = {}
    offered: list[Transfer] = []
    tick = last_end = 0

    def is_ready(action: Action) -> bool:
        message = needed_by(action, stages)
        return message is None or arrivals.get(message, tick + 1) <= tick

    def can_block_for(transfer: Transfer) -> bool:
        soon = (needed_by(action, stages) for action in itertools.islice(remaining[transfer.receiver], _LOOKAHEAD))
        return transfer.sender not in ends and transfer.receiver not in ends and transfer.message in soon

    while ends or any(remaining):
        for rank in [rank for rank, end in ends.items() if end == tick]:
            last_end, action = ends.pop(rank), starts[rank][-1][1]
            programs[rank].append(action)
            if message := made_by(action, stages):
                if (receiver := placement.rank_of(message.stage, message.micro_batch)) == rank:
                    arrivals[message] = tick
                else:
                    offered.append(Transfer(message, rank, receiver))
        due = [transfer for transfer in offered if latency is not None or can_block_for(transfer)]
        arrivals.update((transfer.message, tick + (latency or 0)) for transfer in due)
        offered = [transfer for transfer in offered if transfer.message not in arrivals]
        _post(due, programs)

        for rank, mine in enumerate(remaining):
            if mine and rank not in ends and (index := choose(rank, mine, is_ready)) is not None:
                starts[rank].append((tick, mine[index]))
                ends[rank] = tick + TICKS[mine[index].kind]
                del mine[index]
        if not ends and tick > last_end + (latency or 0):
            stuck = {rank: mine[0] for rank, mine in enumerate(remaining) if mine}
            raise PlanError(f"The schedule deadlocks. The ranks wait to run {stuck}.")
        tick += 1
    return Lowered(programs, starts, last_end)


def _post(transfers: list[Transfer], programs: list[Program]) -> None:
    """A second transfer from one rank to another goes into a second batch, on both of them."""
    rounds: Counter[tuple[int, int]] = Counter()
    batches: dict[tuple[int, int], tuple[list[Transfer], list[Transfer]]] = defaultdict(lambda: ([], []))
    for transfer in transfers:
        rounds[transfer.sender, transfer.receiver] += 1
        number = rounds[transfer.sender, transfer.receiver]
        batches[number, transfer.sender][0].append(transfer)
        batches[number, transfer.receiver][1].append(transfer)
    for (_, rank), (sends, receives) in sorted(batches.items()):
        programs[rank].append(Exchange(tuple(sends), tuple(receives)))
