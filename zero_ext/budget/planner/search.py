"""Finds the fastest schedule and recomputation that fit a memory budget, for stages that are already placed."""

import functools
import math
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from zero_ext.budget.planner import timeline
from zero_ext.budget.planner.costs import Choice, Link, Memory, StageCost, choices_of
from zero_ext.budget.planner.state import Training, Weights, footprint, traffic
from zero_ext.plan import schedules
from zero_ext.plan.program import PlanOptions, ordered_actions
from zero_ext.plan.schedules import Action, Placement

# The share of a budget that a plan may use. The rest is for kernels' scratch space and for fetched data.
USABLE = 0.975
# A later candidate must be this much better to win, since the times are only nominal.
_CLEARLY = 0.98

Budgets = tuple[float, ...]  # one for each rank of a pipeline


class Peaks(NamedTuple):
    in_passes: float = 0
    at_step: float = 0  # while gradients are reduced and the optimizer runs


class Job(NamedTuple):
    training: Training
    num_micro_batches: int
    budgets: Budgets
    link: Link = Link()
    overlap: bool = False
    unforeseen: tuple[Peaks, ...] = ()  # for each rank, what its allocator has shown on top of earlier plans


class Mode(NamedTuple):
    schedule: str
    reduce: str | None  # None below ZeRO-2


class RankPlan(NamedTuple):
    choices: tuple[Choice, ...]  # one for each of its stages
    resident: float
    peak: float  # from the start of initialize on
    phases: Peaks
    load: float  # the budget that it needs, over the one that it has
    busy_seconds: float
    sent: float  # bytes in a step
    spare_per_micro_batch: float  # bytes that each micro-batch in flight could hold on top


class Plan(NamedTuple):
    mode: Mode
    placement: Placement
    ranks: tuple[RankPlan, ...]
    seconds: float

    @property
    def load(self) -> float:
        return max(rank.load for rank in self.ranks)

    @property
    def peaks(self) -> list[float]:
        return [rank.peak for rank in self.ranks]

    @property
    def sent(self) -> float:
        return max(rank.sent for rank in self.ranks)

    @property
    def fits(self) -> bool:
        return self.load <= 1

    def choice_of(self, stage: int) -> Choice:
        rank = self.placement.rank_of(stage)
        return self.ranks[rank].choices[self.placement.stages_of(rank).index(stage)]


def modes(names: Iterable[str], zero_stage: int, reduce: str | None) -> list[Mode]:
    """The ways to run these schedules, given the user's ``pipeline.reduce``."""
    reductions = [None] if zero_stage < 2 else [reduce] if reduce else ["micro_batch", "step"]
    every = [Mode(name, reduction) for name in names for reduction in reductions]
    return [m for m in every if _splits(m, zero_stage) or not schedules.SCHEDULES[m.schedule].needs_split_backward]


def _splits(mode: Mode, zero_stage: int) -> bool:
    return zero_stage < 3 or mode.reduce == "step"


def best(plans: Iterable[Plan]) -> Plan:
    """The fastest that fits or, if none does, the one that comes closest."""
    plans = list(plans)
    fitting = [plan for plan in plans if plan.fits]
    if not fitting:
        return min(plans, key=lambda plan: plan.load)
    return functools.reduce(lambda old, new: new if new.seconds < old.seconds * _CLEARLY else old, fitting)


def plan_for(
    mode: Mode, placement: Placement, stages: Sequence[StageCost], weights: Sequence[Weights], job: Job
) -> Plan:
    """``weights`` has an entry for each rank of a pipeline."""
    ranks = tuple(
        fit_rank(mode, placement, rank, [stages[stage] for stage in placement.stages_of(rank)], weights[rank], job)
        for rank in range(placement.ranks)
    )
    plan = Plan(mode, placement, ranks, math.inf)
    if not plan.fits:
        return plan
    shared = [traffic(mine, job.training, mode.reduce).seconds(job.link) for mine in weights]
    timed = []
    for stage in range(placement.stages):
        own, (forward, backward, _) = plan.choice_of(stage), shared[placement.rank_of(stage)]
        forward, backward = forward / placement.stages_per_rank, backward / placement.stages_per_rank
        timed.append(
            own._replace(
                forward=own.forward + forward,
                backward=own.backward + backward,
                weight_backward=own.weight_backward + backward,
            )
        )
    transfers = [job.link.seconds(stage.output) for stage in stages]
    ends = timeline.step_seconds(_actions(mode, placement, job), placement, timed, transfers, job.overlap)
    return plan._replace(seconds=max(end + mine.per_step for end, mine in zip(ends, shared, strict=True)))


def fit_rank(
    mode: Mode, placement: Placement, rank: int, stages: Sequence[StageCost], weights: Weights, job: Job
) -> RankPlan:
    """The policy's choices, with which the rank fits, or, if nothing fits, those that need the least memory."""
    state, moments = footprint(weights, job.training, mode.reduce), _moments(mode, placement, job, rank)
    choices = [choices_of(stage) for stage in stages]
    gradients = [sum(block.gradients for block in stage.blocks) for stage in stages]
    # What waits to be sent, and what has arrived ahead of its pass.
    in_transit = (4 if job.overlap else 2) * max(max(stage.input, stage.output) for stage in stages)
    unforeseen = job.unforeseen[rank] if job.unforeseen else Peaks()
    fixed = state.resident + state.in_passes + in_transit + unforeseen.in_passes
    chosen = [each.leanest() for each in choices]

    def in_passes(position: int, choice: Choice) -> float:
        memory = [(choice if index == position else other).memory for index, other in enumerate(chosen)]
        return fixed + timeline.peak_in_passes(moments, memory, gradients, state)

    for position, each in enumerate(choices):
        chosen[position] = each.leanest(functools.partial(in_passes, position))
    usable, at_step = job.budgets[rank] * USABLE, state.resident + state.at_step + unforeseen.at_step
    limit = max(usable, at_step, state.at_start, in_passes(0, chosen[0]))
    # A later stage holds fewer micro-batches, so keeping one of its layers takes fewer bytes.
    for position in reversed(range(len(stages))):
        chosen[position] = choices[position].within(limit, functools.partial(in_passes, position)) or chosen[position]
    phases = Peaks(in_passes(0, chosen[0]), at_step)
    peak = max(*phases, state.at_start)
    sent = traffic(weights, job.training, mode.reduce)
    between, count = sent.seconds(job.link), job.num_micro_batches
    per_micro_batch = sent.per_forward + sent.per_backward + sum(stage.input + stage.output for stage in stages)
    busy = sum(choice.forward + choice.backward for choice in chosen) + between.per_forward + between.per_backward
    in_flight = 1 + max(sum(moment.held) + sum(moment.deferred) for moment in moments)
    spare = max(usable - phases.in_passes, 0) / in_flight
    in_step = busy * count, per_micro_batch * count + sent.per_step
    return RankPlan(tuple(chosen), state.resident, peak, phases, peak / usable, *in_step, spare)


def choice_within(stage: StageCost, planned: Choice, spare: float) -> Choice:
    """For a smaller micro-batch than the plan's: the choice that stays within the same bytes."""
    limits = Memory._make(figure + spare for figure in planned.memory)

    def excess(choice: Choice) -> float:
        return max(figure - limit for figure, limit in zip(choice.memory, limits, strict=True))

    return choices_of(stage).within(0, excess) or planned


_ordered = functools.lru_cache(maxsize=16)(ordered_actions)


def _actions(mode: Mode, placement: Placement, job: Job) -> list[list[Action]]:
    options = PlanOptions(job.overlap, _splits(mode, job.training.zero_stage))
    return _ordered(mode.schedule, placement, job.num_micro_batches, options)


@functools.lru_cache(maxsize=4096)
def _moments(mode: Mode, placement: Placement, job: Job, rank: int) -> frozenset[timeline.Moment]:
    return timeline.moments(_actions(mode, placement, job)[rank], placement.stages_of(rank))
