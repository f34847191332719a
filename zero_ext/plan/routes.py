"""Works out, once for all steps, where each pass of a rank's program gets its input and leaves its result."""

import functools
from typing import NamedTuple

from zero_ext.plan.lowering import Exchange, Expect, Gather, Message, Reduce, made_by, needed_by
from zero_ext.plan.program import PlanOptions, proven_program
from zero_ext.plan.schedules import Action, F, Placement, StageMap


class RoutedAction(NamedTuple):
    action: Action
    needs: Message | None
    sender: int | None  # None if what it needs is made on this rank
    makes: Message | None
    leaves_rank: bool  # whether what it makes is for another rank


class Fetch(NamedTuple):
    """Loads the data for a forward pass of the first stage or the last."""

    action: Action


RoutedProgram = list[RoutedAction | Fetch | Exchange | Expect | Gather | Reduce]


@functools.lru_cache(maxsize=16)
def routed_program(
    name: str, placement: Placement, num_micro_batches: int, rank: int, options: PlanOptions
) -> RoutedProgram:
    routed: RoutedProgram = []
    for item in proven_program(name, placement, num_micro_batches, rank, options):
        if isinstance(item, Action) and item.kind is F and item.stage in (0, placement.stages - 1):
            # A rank that is about to wait for its input fetches the labels meanwhile.
            only_waits = bool(routed) and isinstance(routed[-1], Exchange) and not routed[-1].sends
            routed.insert(len(routed) - only_waits, Fetch(item))
        routed.append(route(item, placement, rank) if isinstance(item, Action) else item)
    return routed


def route(action: Action, placement: StageMap, rank: int) -> RoutedAction:
    needs, makes = needed_by(action, placement.stages), made_by(action, placement.stages)
    sender = rank if needs is None else placement.rank_of(needs.source_stage, action.micro_batch)
    leaves_rank = makes is not None and placement.rank_of(makes.stage, action.micro_batch) != rank
    return RoutedAction(action, needs, None if sender == rank else sender, makes, leaves_rank)
