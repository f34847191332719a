"""Plans each training step within the budget. Every rank plans from the same figures, and so alike."""

import itertools
import math
import operator
import pickle
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from typing import Any, NamedTuple

from zero_ext import comm
from zero_ext.budget.allocator import AllocatorPeak, has_statistics
from zero_ext.budget.measuring import budgets_of, size_of_inputs
from zero_ext.budget.meter import ByteMeter
from zero_ext.budget.offload import Offload
from zero_ext.budget.planner import report, search
from zero_ext.budget.planner.costs import Choice, StageCost, choices_of, nominal_device
from zero_ext.budget.planner.layouts import Layout
from zero_ext.budget.planner.search import USABLE, Job, Peaks, Plan
from zero_ext.budget.planner.sizes import Costs, Measurements, Size, largest
from zero_ext.budget.planner.state import Training, Weights
from zero_ext.config.settings import PipelineSettings
from zero_ext.errors import ConfigError, warn
from zero_ext.pipe.budget import setting
from zero_ext.pipe.budget.batches import Lookahead, Sizes
from zero_ext.pipe.budget.rehearsal import measure_stages
from zero_ext.pipe.data import Feed
from zero_ext.pipe.loss import Objective
from zero_ext.pipe.protocol import SteppingEngine
from zero_ext.pipe.runtime.stage import Stage
from zero_ext.plan import schedules
from zero_ext.tensors import size_of

_LOOKAHEAD = 0.01  # the share of the budget that micro-batches fetched ahead of their turn may take
_MUCH_SMALLER = 0.7  # a micro-batch that is this much smaller than any measured one is worth measuring too
_CHECKED_STEPS = 2  # after each new plan. The first step of all may lack the optimizer's state.


class _Step(NamedTuple):
    engine: SteppingEngine
    feed: Feed
    objective: Objective | None
    sizes: list[Sizes]


class _FetchFailed(Exception):
    pass


class MemoryBudget:
    """``plan`` is the plan for the largest micro-batch so far, and None until the first training step."""

    def __init__(self, engine: SteppingEngine, settings: PipelineSettings) -> None:
        model = engine.pipelined
        self._placement, self._layouts, self._rank = model.placement, model.layouts, engine.stage_id
        self._schedule = None if model.schedule_is_open else settings.schedule
        self._reduce: str | None = settings.reduce
        self._budgets, self._overlap = budgets_of(settings, self._placement.ranks), settings.overlap
        self._world = comm.world("the memory plan")
        self._link = nominal_device(engine.device.type).link
        self._lookahead = Lookahead(self._world, has_inputs=engine.stages[0].index == 0)
        self._kept_whole, self._has_statistics = setting.limit_weights_kept_whole(engine), has_statistics(engine.device)
        self._chosen = engine.schedule_name, engine.reduce_mode
        self._measured_for: Any = None
        self._upcoming: dict[int, deque[tuple[Choice, StageCost, Sizes]]] = {}
        self._resident_at: dict[int, int] = {}  # by the number of steps taken
        self._printed, self._steps_to_check, self._is_evaluating = "", 0, False
        self.plan: Plan | None = None
        self._forget()

    def _forget(self) -> None:
        self._measurements, self._largest = Measurements(), list[Size]()
        self._plans: dict[Any, tuple[Plan, Job]] = {}
        self._unforeseen, self._all_unforeseen = Peaks(), (Peaks(),) * self._placement.ranks  # this rank's, and agreed

    def before_step(self, engine: SteppingEngine, feed: Feed, count: int, objective: Objective | None) -> None:
        """Collective. Measures the stages if this step has a micro-batch larger than any before, and plans."""
        self._upcoming = {}
        for stage in engine.stages:
            stage.recomputed, stage.is_tiled, stage.offload = frozenset(), False, None
        state = _what_costs_depend_on(engine.module, engine.pipelined.model)
        changed, *unforeseen = self._world.max(state != self._measured_for, *self._by_rank(*self._unforeseen))
        self._all_unforeseen = tuple(map(Peaks, unforeseen[::2], unforeseen[1::2]))
        if changed:
            self._forget()
            self._measured_for, self._may_differ = state, not engine.has_moe_layers
        if (engine.schedule_name, engine.reduce_mode) != self._chosen:  # the script has called set_schedule
            self._schedule, self._reduce = engine.schedule_name, engine.reduce_mode
        try:
            step = _Step(engine, feed, objective, self._sizes(feed, count, min(self._budgets) * _LOOKAHEAD))
            plan, job = self._plan_step(step)
            if not plan.fits:  # a larger budget would look further ahead, and must suffice for what it finds there
                plan, job = self._plan_step(step := step._replace(sizes=self._sizes(feed, count, math.inf)))
            if not plan.fits:
                raise self._refusal(step, plan, job)
            self._adopt(step, plan, job)
        except _FetchFailed:
            pass  # the step raises that error in its turn
        except comm.CommError:
            raise
        except Exception:
            feed.skip_rest()  # the input stage has read ahead of the loss stage
            raise

    def before_forward(self, stage: Stage, inputs: Any) -> None:
        if not self._upcoming:
            return
        choice, cost, sizes = self._upcoming[stage.index].popleft()
        is_new = stage.index == 0 and not sizes and not self._measurements.covers(size_of_inputs(inputs))
        if (is_new or size_of(inputs) > cost.input * 1.01) and self._may_differ:
            choice = choices_of(cost).leanest()
            warn(
                f"stage {stage.index} got other or larger inputs than the memory plan foresaw, so it recomputes all "
                "that it can for them. The budget may not hold. Start training with the largest micro-batch."
            )
        # A stage's first block is what precedes its layers. The user's own settings recompute those that may not keep.
        chosen = (position for position in choice.recomputed if cost.blocks[position].may_keep)
        stage.recomputed = frozenset(stage.layers[position - 1] for position in chosen)
        stage.is_tiled, stage.offload = choice.is_tiled, Offload() if choice.is_offloaded else None

    @contextmanager
    def checking(self, engine: SteppingEngine) -> Iterator[Callable[[], None]]:
        """Around a step, which calls what this gives when its passes are over. The next plan has what was missed."""
        if self.plan is None or not (self._has_statistics and self._steps_to_check):
            yield lambda: None
            return
        planned, budget, rises = self.plan.ranks[self._rank], self._budgets[self._rank], []
        before, allocator = setting.resident_bytes(engine), AllocatorPeak(planned.peak - planned.resident)
        yield lambda: rises.append(allocator.peak)
        # The optimizer's state counts for the passes even if this step has only just made it.
        in_passes = max(planned.resident, setting.resident_bytes(engine)) + rises[0]
        at_step = before + allocator.peak if allocator.peak > rises[0] else 0

        def missed(real: float, foreseen: float) -> float:
            if real <= foreseen + budget * (1 - USABLE):
                return 0
            return (real if real > budget else min(real, budget * USABLE - 1)) - foreseen  # never refuse what fits

        more = map(missed, (in_passes, at_step), planned.phases)
        self._unforeseen = Peaks(*map(operator.add, self._all_unforeseen[self._rank], more))
        self._steps_to_check -= 1

    @contextmanager
    def evaluating(self, engine: SteppingEngine) -> Iterator[None]:
        """Collective. An evaluation keeps no activations, so there is nothing to choose: it fits, or it is refused."""
        if self._is_evaluating:
            yield
            return
        if engine.global_steps not in self._resident_at:
            self._resident_at = {engine.global_steps: setting.resident_bytes(engine)}
        resident, self._is_evaluating = self._resident_at[engine.global_steps], True
        room = self._budgets[self._rank] - resident
        try:
            with nullcontext(AllocatorPeak(room)) if self._has_statistics else ByteMeter() as meter:
                yield
        finally:
            self._is_evaluating = False
        rise, *peaks = self._world.max(meter.peak, *self._by_rank(resident + meter.peak))
        if any(peak > budget for peak, budget in zip(peaks, self._budgets, strict=True)):
            enough = tuple(map(max, report.budgets_for(peaks, self._budgets), self._budgets))
            if self._layouts is not None:
                enough = self._layouts.enough(enough, lambda other: [rank.resident + rise for rank in other.plan.ranks])
            raise ConfigError(report.refusal_of_evaluation(peaks, self._budgets, enough))

    def _by_rank(self, *figures: float) -> Iterator[int]:
        """For a vote that gives each rank of a pipeline the largest figures of its replicas."""
        return (int(figure) * (rank == self._rank) for rank in range(self._placement.ranks) for figure in figures)

    def _sizes(self, feed: Feed, count: int, room: float) -> list[Sizes]:
        if (sizes := self._lookahead.sizes(feed, count, room)) is None and not self._largest:
            raise _FetchFailed
        return sizes or [()] * count

    def _plan_step(self, step: _Step) -> tuple[Plan, Job]:
        known, new = self._measurements, _largest_first(step.sizes)
        for size in new:
            if not known.covers(size):
                self._measure(step, size)
        widest = self._widest(step)
        if not self._plan_for(step, widest)[0].fits:  # a bound from other sizes is no ground for a refusal
            for size in widest:
                if size in new and size not in known.measured:
                    self._measure(step, size)
        return self._plan_for(step, widest)

    def _widest(self, step: _Step) -> list[Size]:
        sizes = {*self._largest, *itertools.chain(*step.sizes)}
        return sorted(size for size in sizes if not any(size.is_within(other) and size != other for other in sizes))

    def _measure(self, step: _Step, size: Size, keep_plans: bool = False) -> None:
        """Each replica runs its own micro-batch of that number, and the costs go to the size of its kind."""
        engine, index = step.engine, next(index for index, sizes in enumerate(step.sizes) if size in sizes)
        batch = step.feed.peek(index)
        if self._world.max(batch is None)[0]:
            raise _FetchFailed
        assert batch is not None
        costs = measure_stages(engine, batch, step.objective, self._budgets[self._rank] * USABLE, self._world)
        kind = size_of_inputs(batch[0]).kind if 0 in costs else None
        mine = _Findings(engine.grid.data_parallel_id, self._rank, kind, costs, *setting.state_of(engine))
        everyone: list[_Findings] = [pickle.loads(message) for message in self._world.all_gather(pickle.dumps(mine))]
        for each in step.sizes[index]:
            replicas = {found.replica for found in everyone if found.kind == each.kind}
            alike = [found.costs for found in everyone if found.replica in replicas]
            self._measurements.measured[each] = tuple(
                largest((costs[stage],) for costs in alike if stage in costs)[0]
                for stage in range(self._placement.stages)
            )
        ranks = range(self._placement.ranks)
        self._weights = [max(found.weights for found in everyone if found.rank == rank) for rank in ranks]
        training = max(everyone, key=lambda found: found.weights.trainable).training
        self._training = training._replace(kept_whole=self._kept_whole)
        if not keep_plans:
            self._plans.clear()

    def _plan_for(self, step: _Step, widest: list[Size]) -> tuple[Plan, Job]:
        count, usual_count = len(step.sizes), step.engine.micro_batches
        key = *widest, count, usual_count, self._schedule, self._reduce, self._all_unforeseen
        if key not in self._plans:
            job = Job(self._training, count, self._budgets, self._link, self._overlap, self._all_unforeseen)
            names = [self._schedule] if self._schedule else schedules.filled_by(usual_count, self._placement)
            modes = search.modes(names, job.training.zero_stage, self._reduce)
            plans = (search.plan_for(mode, self._placement, self._costs(widest), self._weights, job) for mode in modes)
            self._plans[key] = search.best(plans), job
        return self._plans[key]

    def _costs(self, sizes: Sequence[Size]) -> Costs:
        return largest(map(self._measurements.at, sizes))

    def _refusal(self, step: _Step, plan: Plan, job: Job) -> ConfigError:
        keys = [key for key, value in (("schedule", self._schedule), ("reduce", self._reduce)) if value]
        remedies = [f"leaving zero_ext.pipeline.{key} unset" for key in keys]
        if step.engine.module.activation_checkpoint_interval:
            remedies.append("an activation_checkpoint_interval of 0, which leaves recomputation to the budget")
        remedies.append(f"another {step.engine.pipelined.partition_setting}")
        enough = as_placed = report.budgets_for(plan.peaks, self._budgets)
        costs = self._costs(self._widest(step))
        if (layouts := self._layouts) is not None:
            now = Layout(plan, _partition_of(costs))
            enough = layouts.enough(as_placed, lambda other: layouts.least_peaks(now, costs, job, other))
        if enough != as_placed:
            remedies.append(
                f"zero_ext.pipeline.partition {list(_partition_of(costs))} with schedule {plan.mode.schedule}, "
                f"for which {report.budgets_text(as_placed)} will do"
            )
        return ConfigError(report.refusal(plan, job, remedies, enough))

    def _adopt(self, step: _Step, plan: Plan, job: Job) -> None:
        engine, known, self._largest = step.engine, self._measurements, self._widest(step)
        if any(choice.saves_memory for rank in plan.ranks for choice in rank.choices):
            for size in _largest_first(step.sizes)[::-1]:
                if size.elements < _MUCH_SMALLER * known.fewest_elements(size):
                    self._measure(step, size, keep_plans=True)
        if plan is not self.plan or (engine.schedule_name, engine.reduce_mode) != self._chosen:
            engine.set_schedule(*plan.mode)
            self.plan, self.costs, self._steps_to_check = plan, self._costs(self._largest), _CHECKED_STEPS
            self._chosen = engine.schedule_name, engine.reduce_mode
            self._announce(engine, plan, job)
        spare = plan.ranks[self._rank].spare_per_micro_batch
        for stage in engine.stages:
            planned, cost = plan.choice_of(stage.index), self.costs[stage.index]
            picks: dict[Sizes, tuple[Choice, StageCost]] = {(): (planned, cost)}
            for sizes in set(step.sizes) - {()} if planned.saves_memory else ():
                own = largest((known.at(size)[stage.index],) for size in sizes)[0]
                picks[sizes] = search.choice_within(own, planned, spare), own
            self._upcoming[stage.index] = deque((*picks.get(sizes, picks[()]), sizes) for sizes in step.sizes)

    def _announce(self, engine: SteppingEngine, plan: Plan, job: Job) -> None:
        """Again only when a choice has changed."""
        choices = (choice for rank in plan.ranks for choice in rank.choices)
        choices_made = repr((plan.mode, [(each.recomputed, each.is_tiled, each.is_offloaded) for each in choices]))
        if engine.global_rank == 0 and choices_made != self._printed:
            title = f"zero_ext: memory plan for {job.num_micro_batches} micro-batches, {report.mode_text(plan)}"
            print(f"{title}\n{report.plan_table(plan, job, _partition_of(self.costs))}", flush=True)
        self._printed = choices_made


class _Findings(NamedTuple):
    """Of one rank's measuring."""

    replica: int
    rank: int  # in its pipeline
    kind: int | None  # of the micro-batch, which only the first stage sees
    costs: dict[int, Any]
    weights: Weights
    training: Training


def _partition_of(costs: Costs) -> tuple[int, ...]:
    return tuple(len(cost.blocks) - 2 for cost in costs)


def _largest_first(sizes: list[Sizes]) -> list[Size]:
    return sorted(set(itertools.chain(*sizes)), key=lambda size: (-size.elements, size))


def _what_costs_depend_on(module: Any, model: Any) -> Any:
    checkpointed = sum(vars(part).get("gradient_checkpointing") is True for part in model.modules())
    return sum(p.requires_grad for p in module.parameters()), checkpointed, module.activation_checkpoint_interval
