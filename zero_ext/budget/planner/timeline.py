"""Plays a schedule with real costs, to find a step's seconds and a rank's peak bytes."""

from collections import deque
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from zero_ext.budget.planner.costs import Choice, Memory
from zero_ext.budget.planner.state import Footprint
from zero_ext.plan.lowering import Message, PlanError, made_by, needed_by
from zero_ext.plan.schedules import Action, B, F, I, Pass, Placement, W


class Moment(NamedTuple):
    """A pass, and what each of the rank's stages holds meanwhile for other micro-batches."""

    kind: Pass
    position: int  # of its stage on the rank
    held: tuple[int, ...]
    deferred: tuple[int, ...]
    has_gradients: tuple[bool, ...]


def moments(actions: Sequence[Action], stages: Sequence[int]) -> frozenset[Moment]:
    """The fullest ones. Their number does not grow with the number of micro-batches."""
    held, deferred, has_gradients = [0] * len(stages), [0] * len(stages), [False] * len(stages)
    found = set()
    for kind, stage, _ in actions:
        position = stages.index(stage)
        held[position] -= kind in (B, I)
        deferred[position] -= kind is W
        found.add(Moment(kind, position, tuple(held), tuple(deferred), tuple(has_gradients)))
        held[position] += kind is F
        deferred[position] += kind is I
        has_gradients[position] |= kind is not F
    return frozenset(moment for moment in found if not any(map(found.__contains__, _one_fuller(moment))))


def _one_fuller(moment: Moment) -> Iterator[Moment]:
    for field in ("held", "deferred"):
        counts = getattr(moment, field)
        for index, count in enumerate(counts):
            change: dict[str, Any] = {field: (*counts[:index], count + 1, *counts[index + 1 :])}
            yield moment._replace(**change)


def peak_in_passes(
    moments: frozenset[Moment], memory: Sequence[Memory], gradients: Sequence[float], footprint: Footprint
) -> float:
    """The most that a rank's stages hold in activations and whole gradients."""

    def size(moment: Moment) -> float:
        total, own = 0.0, memory[moment.position]
        for index, stage in enumerate(memory):
            total += moment.held[index] * stage.held + moment.deferred[index] * stage.deferred
            total += gradients[index] * (footprint.keeps_gradients and moment.has_gradients[index])
        allocates = footprint.piles_up_gradients and not (
            footprint.keeps_gradients and moment.has_gradients[moment.position]
        )
        if moment.kind in (I, W):
            return total + own.split_peak + gradients[moment.position] * allocates
        return total + (own.first_peak if moment.kind is B and allocates else own.peak)

    return max(map(size, moments))


def pass_seconds(choice: Choice, kind: Pass) -> float:
    if kind in (F, B):
        return choice.forward if kind is F else choice.backward
    return choice.input_backward if kind is I else choice.weight_backward


def step_seconds(
    actions: Sequence[Sequence[Action]],
    placement: Placement,
    choices: Sequence[Choice],
    transfers: Sequence[float],
    overlap: bool,
) -> list[float]:
    """When each rank ends. ``transfers`` has the seconds of each stage's output, which its gradient takes too."""
    clocks, remaining = [0.0] * placement.ranks, [deque(mine) for mine in actions]
    arrivals: dict[Message, float] = {}
    stages, runnable = placement.stages, deque(range(placement.ranks))
    while runnable:
        rank = runnable.popleft()
        while remaining[rank]:
            action = remaining[rank][0]
            if (message := needed_by(action, stages)) is not None:
                if message not in arrivals:
                    break
                clocks[rank] = max(clocks[rank], arrivals.pop(message))
            clocks[rank] += pass_seconds(choices[action.stage], action.kind)
            remaining[rank].popleft()
            if (message := made_by(action, stages)) is not None:
                receiver = placement.rank_of(message.stage)
                travel = transfers[min(action.stage, message.stage)] * (receiver != rank)
                arrivals[message] = clocks[rank] + travel
                clocks[rank] += travel * (not overlap)
                runnable.append(receiver)
    if any(remaining):
        raise PlanError("The schedule deadlocks.")
    return clocks
