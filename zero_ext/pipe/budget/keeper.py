"""Plans each training step within the budget. Every rank plans from the same figures, and so alike."""

import pickle
from collections import deque
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import torch

from zero_ext import comm
from zero_ext.config import PipelineSettings
from zero_ext.errors import ConfigError, warn
from zero_ext.pipe.budget import setting
from zero_ext.pipe.budget.meter import tensors_in
from zero_ext.pipe.budget.probe import StageProbe, leaving_no_trace, size_of
from zero_ext.pipe.data import Feed
from zero_ext.pipe.loss import Objective
from zero_ext.pipe.plan import report, schedules, search
from zero_ext.pipe.plan.costs import Choice, StageCost, ladder_of
from zero_ext.pipe.plan.search import Job, Plan
from zero_ext.pipe.plan.sizes import Costs, Measurements, Size, largest
from zero_ext.pipe.runtime.stage import Stage

_LOOKAHEAD = 0.01  # the share of the budget that micro-batches fetched ahead of their turn may take
_MUCH_SMALLER = 0.7  # a micro-batch that is this much smaller than any measured one is worth measuring too
_UNSEEN = Size()


class MemoryBudget:
    """``plan`` is the plan for the largest micro-batch so far, and None until the first training step."""

    def __init__(self, engine: Any, settings: PipelineSettings) -> None:
        self._placement, self._schedule, self._reduce = engine._wiring.placement, settings.schedule, settings.reduce
        if engine.pipelined.schedule_is_open:
            self._schedule = None
        self._budgets, self._overlap = setting.budgets_of(settings, self._placement.ranks), settings.overlap
        self._world, self._link = comm.world("the memory plan"), setting.measure_link(engine.device)
        self._kept_whole = setting.limit_weights_kept_whole(engine)
        self._chosen = engine.schedule_name, engine.reduce_mode
        self._measured_for: Any = None
        self._upcoming: dict[int, deque[tuple[frozenset[int], StageCost]]] = {}
        self._printed = ""
        self.plan: Plan | None = None
        self._forget()

    def _forget(self) -> None:
        self._measurements, self._largest = Measurements(), list[Size]()
        self._plans: dict[Any, tuple[Plan, Job]] = {}

    def before_step(self, engine: Any, feed: Feed, num_micro_batches: int, objective: Objective | None) -> None:
        """Collective. Measures the stages if this step has a micro-batch larger than any before, and plans."""
        self._upcoming = {}
        for stage in engine.stages:
            stage.recomputed = frozenset()
        try:
            self._plan_step(engine, feed, objective, self._agreed_sizes(engine, feed, num_micro_batches))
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
        stage.recomputed, cost = self._upcoming[stage.index].popleft()
        if size_of(inputs) > cost.input * 1.01 and self._may_differ:
            stage.recomputed = _layers_of(stage, cost, ladder_of(cost).lowest(lambda _: False))
            warn(
                f"stage {stage.index} got larger inputs than the memory plan foresaw, so it recomputes all that it "
                "can for them. The budget may not hold. Start training with the largest micro-batch."
            )

    def _agreed_sizes(self, engine: Any, feed: Feed, count: int) -> list[Size]:
        """Each micro-batch's largest size on any replica, as far as they can be fetched ahead."""
        sizes: list[Size] = []
        room, failed = min(self._budgets) * _LOOKAHEAD, False
        while engine.stages[0].index == 0 and len(sizes) < count and room > 0 and not failed:
            if not (failed := (batch := feed.peek(len(sizes))) is None):
                sizes.append(_size(batch[0]))
                room -= size_of(batch)
        seen = len(sizes) if engine.stages[0].index == 0 else count
        state = _what_costs_depend_on(engine.module)
        figures = [figure for size in [*sizes, *[_UNSEEN] * (count - len(sizes))] for figure in size]
        votes = state != self._measured_for, failed, count - seen, *figures
        changed, any_failed, unseen, *figures = self._world.max(*votes)
        if changed:
            self._forget()
            self._measured_for, self._may_differ = state, not engine.has_moe_layers
        if any_failed and not self._largest:
            raise _FetchFailed
        width = len(_UNSEEN)
        sizes = [
            Size(*figures[index * width : (index + 1) * width]) for index in range(0 if any_failed else count - unseen)
        ]
        return sizes + [_UNSEEN] * (count - len(sizes))

    def _plan_step(self, engine: Any, feed: Feed, objective: Objective | None, sizes: list[Size]) -> None:
        known = self._measurements
        by_size = sorted(
            {size for size in sizes if size != _UNSEEN} or {_UNSEEN}, key=lambda size: (-size.elements, size)
        )
        for size in by_size:
            if not known.covers(size):
                self._measure(engine, feed, objective, sizes.index(size), size)
        if (engine.schedule_name, engine.reduce_mode) != self._chosen:  # the script has called set_schedule
            self._schedule, self._reduce = engine.schedule_name, engine.reduce_mode

        widest = _maximal([*self._largest, *by_size])
        plan, job = self._plan_for(engine, widest, len(sizes))
        if not plan.fits:  # a bound that was stretched from another size is no ground for a refusal
            for size in [size for size in widest if size in sizes and size not in known.measured]:
                self._measure(engine, feed, objective, sizes.index(size), size)
            plan, job = self._plan_for(engine, widest, len(sizes))
        if not plan.fits:
            raise ConfigError(report.refusal(plan, job, self._remedies(engine)))
        self._largest = widest
        recomputes = any(choice.recomputed for rank in plan.ranks for choice in rank.choices)
        smallest = by_size[-1]
        if recomputes and 0 < smallest.elements < _MUCH_SMALLER * min(size.elements for size in known.measured):
            self._measure(engine, feed, objective, sizes.index(smallest), smallest, keep_plans=True)
        self._adopt(engine, plan, job, sizes)

    def _measure(
        self, engine: Any, feed: Feed, objective: Objective | None, index: int, size: Size, keep_plans: bool = False
    ) -> None:
        batch = feed.peek(index)
        if self._world.max(batch is None)[0]:
            raise _FetchFailed
        assert batch is not None
        probes = {
            stage.index: StageProbe(stage, engine.module, engine.pipelined.may_skip_layers) for stage in engine.stages
        }
        with _attached(probes.values()), leaving_no_trace(engine.module):
            engine.rehearse(engine.stages, *batch, objective)
        mine = engine.stage_id, {index: probe.cost for index, probe in probes.items()}, *setting.state_of(engine)
        everyone = [pickle.loads(message) for message in self._world.all_gather(pickle.dumps(mine))]
        self._measurements.measured[size] = tuple(
            largest((costs[stage],) for _, costs, _, _ in everyone if stage in costs)[0]
            for stage in range(self._placement.stages)
        )
        ranks = range(self._placement.ranks)
        self._weights = [max(weights for owner, _, weights, _ in everyone if owner == rank) for rank in ranks]
        self._training = max(everyone, key=lambda entry: entry[2].trainable)[3]._replace(kept_whole=self._kept_whole)
        if not keep_plans:
            self._plans.clear()

    def _plan_for(self, engine: Any, widest: list[Size], count: int) -> tuple[Plan, Job]:
        if (key := (*widest, count, engine.micro_batches, self._schedule, self._reduce)) not in self._plans:
            costs, job = self._costs(widest), Job(self._training, count, self._budgets, self._link, self._overlap)
            modes = self._modes(engine, self._schedule, self._reduce)
            plans = (search.plan_for(mode, self._placement, costs, self._weights, job) for mode in modes)
            self._plans[key] = search.best(plans), job
        return self._plans[key]

    def _costs(self, sizes: Sequence[Size]) -> Costs:
        return largest(map(self._measurements.at, sizes))

    def _modes(self, engine: Any, schedule: str | None, reduce: str | None) -> list[search.Mode]:
        fitting = schedules.schedules_for(self._placement)
        names = (
            [schedule] if schedule else [n for n in fitting if search.fills(n, self._placement, engine.micro_batches)]
        )
        return search.modes(names, self._training.zero_stage, reduce)

    def _remedies(self, engine: Any) -> list[str]:
        keys = [key for key, value in (("schedule", self._schedule), ("reduce", self._reduce)) if value]
        remedies = [f"leaving zero_ext.pipeline.{key} unset" for key in keys]
        if engine.module.activation_checkpoint_interval:
            remedies.append("an activation_checkpoint_interval of 0, which leaves recomputation to the budget")
        return [*remedies, f"another {engine.pipelined.partition_setting}"]

    def _adopt(self, engine: Any, plan: Plan, job: Job, sizes: list[Size]) -> None:
        if plan is not self.plan or (engine.schedule_name, engine.reduce_mode) != self._chosen:
            engine.set_schedule(*plan.mode)
            self.plan, self.costs = plan, self._costs(self._largest)
            self._chosen = engine.schedule_name, engine.reduce_mode
            self._announce(engine, plan, job)
        spare = plan.ranks[engine.stage_id].spare_per_micro_batch
        for stage in engine.stages:
            planned, cost = plan.choice_of(stage.index), self.costs[stage.index]
            picks = {_UNSEEN: (_layers_of(stage, cost, planned), cost)}
            for size in set(sizes) - {_UNSEEN} if planned.recomputed else ():
                own = self._measurements.at(size)[stage.index]
                picks[size] = _layers_of(stage, own, search.choice_within(own, planned, spare)), own
            self._upcoming[stage.index] = deque(picks.get(size, picks[_UNSEEN]) for size in sizes)

    def _announce(self, engine: Any, plan: Plan, job: Job) -> None:
        """Again only when a choice has changed."""
        choices_made = repr((plan.mode, [[choice.recomputed for choice in rank.choices] for rank in plan.ranks]))
        if engine.global_rank == 0 and choices_made != self._printed:
            partition = [len(cost.blocks) - 2 for cost in self.costs]
            title = f"zero_ext: memory plan for {job.num_micro_batches} micro-batches, {report.mode_text(plan)}"
            print(f"{title}\n{report.plan_table(plan, job, partition)}", flush=True)
        self._printed = choices_made


class _FetchFailed(Exception):
    pass


@contextmanager
def _attached(probes: Any) -> Iterator[None]:
    with ExitStack() as stack:
        for probe in probes:
            stack.enter_context(probe.attached())
        yield


def _layers_of(stage: Stage, cost: StageCost, choice: Choice) -> frozenset[int]:
    """Without those that the user's own settings recompute. A stage's first block is what precedes its layers."""
    return frozenset(stage.layers[position - 1] for position in choice.recomputed if cost.blocks[position].may_keep)


def _maximal(sizes: Sequence[Size]) -> list[Size]:
    return sorted({size for size in sizes if not any(size.is_within(other) and size != other for other in sizes)})


def _size(inputs: Any) -> Size:
    tensors = tensors_in(dict(inputs) if isinstance(inputs, Mapping) else inputs)
    floats = sum(tensor.numel() for tensor in tensors if tensor.is_floating_point())
    length = max((size for tensor in tensors for size in tensor.shape[1:]), default=1)
    mask = inputs.get("attention_mask") if isinstance(inputs, Mapping) else None
    padded = isinstance(mask, torch.Tensor) and not mask.all()
    return Size(sum(tensor.numel() for tensor in tensors) - floats, floats, length, int(padded))


def _what_costs_depend_on(module: Any) -> Any:
    checkpointed = sum(vars(part).get("gradient_checkpointing") is True for part in module.modules())
    return sum(p.requires_grad for p in module.parameters()), checkpointed, module.activation_checkpoint_interval
