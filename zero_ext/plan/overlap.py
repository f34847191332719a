"""Fits a schedule to transfers that take time and run beside the passes. No rank needs more memory for it."""

import itertools
from collections import deque
from collections.abc import Callable, Sequence

from zero_ext.plan.lowering import TICKS, Lowered, in_flight, lower, made_by
from zero_ext.plan.schedules import Action, B, F, I, Placement, W

_WINDOW = 8

Actions = Sequence[Sequence[Action]]


def tuned(actions: Actions, placement: Placement, latency: int) -> list[list[Action]]:
    given = lower(actions, placement, latency)
    eager = lower(actions, placement, latency, _Eager(actions).choose)
    order = [[action for _, action in mine] for mine in eager.starts]
    # The new order must pay on a slow link and cost nothing on a fast one.
    pays = eager.ticks < given.ticks and lower(order, placement, 0).ticks <= lower(actions, placement, 0).ticks
    return _rejoined(eager if pays else given, placement, latency)


class _Eager:
    """A rank that would wait for a transfer runs a later action that is ready."""

    def __init__(self, actions: Actions) -> None:
        self._room = [max(in_flight(mine)) for mine in actions]

    def choose(self, rank: int, remaining: deque[Action], is_ready: Callable[[Action], bool]) -> int | None:
        passed: list[Action] = []
        for action in itertools.islice(remaining, _WINDOW):
            if is_ready(action) and self._may_overtake(rank, action, passed):
                self._room[rank] -= next(in_flight([action]))
                return len(passed)
            passed.append(action)
        return None

    def _may_overtake(self, rank: int, action: Action, passed: list[Action]) -> bool:
        for other in passed:
            if other.stage == action.stage and (other.kind is action.kind or other.micro_batch == action.micro_batch):
                return False
        return action.kind is not F or max([0, *in_flight(passed)]) < self._room[rank]


def _rejoined(plan: Lowered, placement: Placement, latency: int) -> list[list[Action]]:
    """Each split backward pass made whole again where that delays nothing.

    Splitting is not free: the weight pass reads activations and gradients from memory a second time.
    Where an input pass is followed by an older micro-batch's weight pass, the two weight passes trade places.
    """
    wanted = plan.ticks_of_use(placement.stages)
    joined: list[list[Action]] = [[] for _ in plan.starts]
    traded: dict[Action, Action] = {}
    for rank, (mine, result) in enumerate(zip(plan.starts, joined, strict=True)):
        for tick, planned in mine:
            action = traded.pop(planned, planned)
            if action.kind is W and (last := result[-1]).kind is I and last.stage == action.stage:
                message = made_by(last, placement.stages)
                travels = message is not None and placement.rank_of(message.stage) != rank
                if not travels or wanted[message] >= tick + TICKS[W] + latency:
                    result[-1] = last._replace(kind=B)
                    traded[last._replace(kind=W)] = action
                    continue
            result.append(action)
    return joined
