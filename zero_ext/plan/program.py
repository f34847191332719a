"""From a schedule's name to the verified program of one rank."""

from typing import NamedTuple

from zero_ext.collector import without_collections
from zero_ext.plan import schedules
from zero_ext.plan.collectives import with_gathers_and_reductions
from zero_ext.plan.early_receives import with_early_receives
from zero_ext.plan.lowering import Program, lower
from zero_ext.plan.overlap import tuned
from zero_ext.plan.schedules import Action, Placement
from zero_ext.plan.verifier import prove

# Planning as if transfers took time puts each receive at least one action ahead of its use.
OVERLAP_LATENCY = 1


class PlanOptions(NamedTuple):
    overlap: bool = False
    split_backward: bool = True
    gather_once: bool = False  # each stage is gathered once and reduced once in a step


def ordered_actions(name: str, placement: Placement, count: int, options: PlanOptions) -> list[list[Action]]:
    actions = schedules.all_actions(name, placement, count)
    if not options.split_backward:
        actions = [schedules.unsplit(mine) for mine in actions]
    return tuned(actions, placement, OVERLAP_LATENCY) if options.overlap else actions


@without_collections()  # a large plan is millions of tuples and no cycle; looking for one would double the time
def proven_program(name: str, placement: Placement, num_micro_batches: int, rank: int, options: PlanOptions) -> Program:
    """One rank's part of a plan that has passed the verifier."""
    actions = ordered_actions(name, placement, num_micro_batches, options)
    plan = lower(actions, placement, OVERLAP_LATENCY if options.overlap else None)
    # A rank may pass over an early receive, so the plan must hold both with and without them.
    variants = [plan.programs, with_early_receives(plan, placement.stages)] if options.overlap else [plan.programs]
    if options.gather_once:
        variants = [[with_gathers_and_reductions(mine, placement.stages) for mine in programs] for programs in variants]
    for programs in variants:
        prove(programs, placement, num_micro_batches, training=name != schedules.EVALUATION)
    return variants[-1][rank]
