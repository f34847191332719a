"""Chooses the placement and the partition from estimates. Layers cannot move once they are placed."""

import math
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from zero_ext.budget.planner import report, search
from zero_ext.budget.planner.costs import StageCost
from zero_ext.budget.planner.partition import ModelCost, Partition, best_partition, can_cut, plan_of
from zero_ext.budget.planner.search import Budgets, Job, Mode, Plan
from zero_ext.config.settings import PipelineSettings
from zero_ext.errors import ConfigError
from zero_ext.plan.schedules import SCHEDULES, Placement, filled_by, placement_for

# With several stages on a rank, ranks wait for each other more often, which costs most when micro-batches differ
# in size. The simulator knows only equal ones, so such a layout must win by this factor.
_MORE_HANDOVERS = 1.15
_UNCERTAIN = 1.05  # the margin on the peak of a layout that has not run


class Layout(NamedTuple):
    plan: Plan
    partition: Partition

    def places_like(self, other: "Layout") -> bool:
        return (self.plan.placement, self.partition) == (other.plan.placement, other.partition)


class Layouts(NamedTuple):
    """All that the choice depends on. Nothing in it is timed, so the same budget always gets the same layout."""

    usual: ModelCost
    large: ModelCost  # for a micro-batch that must fit too
    settings: PipelineSettings
    job: Job
    shorter: tuple[ModelCost, ...] = ()  # for ever smaller micro-batches, if the usual one is only a guess

    def best(self, budgets: Budgets = ()) -> Layout:
        """The fastest for the usual micro-batch among those that can also take the large one, or the leanest."""
        job = self.job._replace(budgets=budgets or self.job.budgets)
        options = _options(self.usual, self.settings, job)
        found = {}
        for mode, placement in options if math.isfinite(job.budgets[0]) else options[:1]:
            for partition in self._partitions(mode, placement, job):
                if (plan := plan_of(self.large, partition, mode, placement, job)).fits:
                    plan = plan_of(self.usual, partition, mode, placement, job)
                    break
            handicap = _MORE_HANDOVERS if placement.stages_per_rank > 1 else 1
            found[plan._replace(seconds=plan.seconds * handicap)] = partition
        plan = search.best(found)
        for cost in () if plan.fits else self.shorter:  # the guess was too long for this budget
            lean, partition = Layouts(cost, cost, self.settings, _starved(job)).best()
            if (fitted := plan_of(cost, partition, lean.mode, lean.placement, job)).fits or cost is self.shorter[-1]:
                return Layout(fitted, partition)
        return Layout(plan_of(self.usual, found[plan], plan.mode, plan.placement, job), found[plan])

    def leanest(self) -> Layout:
        """Of the schedules with one stage on each rank. With more, a rank holds about as much and sends more."""
        options = _options(self.large, self.settings, self.job)
        mode, placement = next((option for option in options if option[1].stages_per_rank == 1), options[0])
        partition = best_partition(self.large, mode, placement, _starved(self.job))
        return Layout(plan_of(self.large, partition, mode, placement, self.job), partition)

    def _partitions(self, mode: Mode, placement: Placement, job: Job) -> Iterator[Partition]:
        """From the fastest to the leanest, which is the same for any size of budget."""
        if self.settings.partition:
            yield self.settings.partition
            return
        for cost in dict.fromkeys((self.usual, self.large)):
            yield best_partition(cost, mode, placement, job)
        yield best_partition(self.large, mode, placement, _starved(job))

    def enough(self, budgets: Budgets, peaks_of: Callable[[Layout], Sequence[float]]) -> Budgets:
        """``budgets`` suffice for the present layout, but may choose another. They are raised until that fits too."""
        now = self.best()
        while not (layout := self.best(budgets)).places_like(now):
            needs = report.budgets_for([peak * _UNCERTAIN for peak in peaks_of(layout)], budgets)
            if budgets == (budgets := tuple(map(max, budgets, needs))):
                break
        return budgets

    def least_peaks(self, now: Layout, stages: Sequence[StageCost], job: Job, other: Layout) -> list[float]:
        """Of the ``other`` layout, from the ``stages`` that were measured in the layout ``now``."""
        model, blocks = self.usual, [block for stage in stages for block in stage.blocks[1:-1]]
        measured = model._replace(
            embedding=model.embedding._replace(block=stages[0].blocks[0]),
            layers=tuple(part._replace(block=block) for part, block in zip(model.layers, blocks, strict=True)),
            head=model.head._replace(block=stages[-1].blocks[-1]),
            hidden=max(stage.output for stage in stages),
        )

        def peaks(layout: Layout) -> list[float]:
            modes = [mode for mode, placed in _options(model, self.settings, job) if placed == layout.plan.placement]
            plans = (plan_of(measured, layout.partition, mode, layout.plan.placement, _starved(job)) for mode in modes)
            return search.best(plans).peaks

        left_out = max(real - modelled for real, modelled in zip(now.plan.peaks, peaks(now), strict=True))
        return [peak + max(left_out, 0) for peak in peaks(other)]


def _starved(job: Job) -> Job:
    return job._replace(budgets=tuple(budget / max(job.budgets) for budget in job.budgets))


def _options(model: ModelCost, settings: PipelineSettings, job: Job) -> list[tuple[Mode, Placement]]:
    given, total, ranks = settings.partition, len(model.layers), len(job.budgets)
    per_rank = max(len(given or ()) // ranks, 2)
    placements = {
        name: placement_for(name, ranks, per_rank) for name in ([settings.schedule] if settings.schedule else SCHEDULES)
    }
    if given:
        _check_partition(model, given, sorted({placement.stages for placement in placements.values()}))
        placements = {name: placement for name, placement in placements.items() if placement.stages == len(given)}
    if not (names := [name for name, placement in placements.items() if can_cut(model, placement.stages)]):
        stages = min(placement.stages for placement in placements.values())
        raise ConfigError(
            f"The model has {total} layers, which make at most {total + 2} stages, and the pipeline needs "
            f"{stages}. Lower zero_ext.pipeline.stages, or choose a schedule with one stage on each rank."
        )
    names = [name for name in names if name in filled_by(job.num_micro_batches, placements[name])] or names
    # A schedule that the user's other settings rule out is kept, for the engine to refuse with its remedy.
    modes = search.modes(names, job.training.zero_stage, settings.reduce) or [Mode(names[0], settings.reduce)]
    return [(mode, placements[mode.schedule]) for mode in modes]


def _check_partition(model: ModelCost, partition: Partition, stage_counts: list[int]) -> None:
    name, total = f"zero_ext.pipeline.partition is {list(partition)}", len(model.layers)
    if len(partition) not in stage_counts:
        counts = " or ".join(map(str, stage_counts))
        raise ConfigError(
            f"{name}, for {len(partition)} stages, and the pipeline has {counts}. Give a number for each."
        )
    if sum(partition) != total:
        raise ConfigError(f"{name}, which makes {sum(partition)} layers, and the model has {total}.")
