"""Lowers all ranks' actions, together, into actions and transfers.

The planner plays the schedule on a clock and gives both ends of each transfer the same tick. Every
rank posts its transfers in tick order, so the oldest one always has both ends posted. That rules out
deadlock even on NCCL, which matches untagged transfers strictly in order.
"""

from collections import Counter, defaultdict
from collections.abc import Sequence
from typing import NamedTuple

from zero_ext.errors import ZeroExtError
from zero_ext.pipe.schedules import Action, B, F, I, Placement, W

TICKS = {F: 1, B: 2, I: 1, W: 1}
# A blocking receive waits until one of the next two actions needs it. Earlier costs memory, later adds bubbles.
_LOOKAHEAD = 2


class Message(NamedTuple):
    """What ``stage`` needs for one micro-batch: its input, or the gradient of its output."""

    is_gradient: bool
    stage: int
    micro_batch: int


class Transfer(NamedTuple):
    message: Message
    sender: int
    receiver: int


class Exchange(NamedTuple):
    """The transfers that one rank posts as a batch: at most one to each peer, and one from it."""

    sends: tuple[Transfer, ...]
    receives: tuple[Transfer, ...]


Program = list[Action | Exchange]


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


class Lowered(NamedTuple):
    programs: list[Program]
    starts: list[list[tuple[int, Action]]]
    ticks: int


def lower(actions: Sequence[Sequence[Action]], placement: Placement, latency: int | None) -> Lowered:
    """With no ``latency``, a transfer takes place once both of its ends are between actions.

    With one, transfers run beside the actions and take that many ticks. An action joins its program
    when it ends, so a receive that falls due during an action is posted before it.
    """
    ranks = range(placement.ranks)
    programs: list[Program] = [[] for _ in ranks]
    starts: list[list[tuple[int, Action]]] = [[] for _ in ranks]
    ends: dict[int, int] = {}
    arrivals: dict[Message, int] = {}
    offered: list[Transfer] = []

    def can_block_for(transfer: Transfer) -> bool:
        done = len(starts[transfer.receiver])
        soon = (needed_by(action, placement.stages) for action in actions[transfer.receiver][done : done + _LOOKAHEAD])
        return transfer.sender not in ends and transfer.receiver not in ends and transfer.message in soon

    left, tick, last_event = sum(map(len, actions)), 0, 0
    while True:
        for rank in [rank for rank, end in ends.items() if end == tick]:
            del ends[rank]
            action = starts[rank][-1][1]
            programs[rank].append(action)
            left, last_event = left - 1, tick
            if message := made_by(action, placement.stages):
                if (receiver := placement.rank_of(message.stage)) == rank:
                    arrivals[message] = tick
                else:
                    offered.append(Transfer(message, rank, receiver))
        due: list[Transfer] = []
        waiting: list[Transfer] = []
        for transfer in offered:
            (due if latency is not None or can_block_for(transfer) else waiting).append(transfer)
        offered = waiting
        arrivals.update((transfer.message, tick + (latency or 0)) for transfer in due)
        _post(due, programs)
        if not left:
            return Lowered(programs, starts, tick)

        for rank in ranks:
            if rank not in ends and len(starts[rank]) < len(actions[rank]):
                action = actions[rank][len(starts[rank])]
                message = needed_by(action, placement.stages)
                if message is None or arrivals.get(message, tick + 1) <= tick:
                    starts[rank].append((tick, action))
                    ends[rank] = tick + TICKS[action.kind]
        if not ends and tick > last_event + (latency or 0):
            stuck = {rank: actions[rank][len(starts[rank])] for rank in ranks if len(starts[rank]) < len(actions[rank])}
            raise PlanError(f"The schedule deadlocks. The ranks wait to run {stuck}.")
        tick += 1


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
