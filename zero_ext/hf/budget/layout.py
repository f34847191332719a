"""Chooses the placement and the partition. The first training step then measures the stages and plans the rest."""

import math
import weakref
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch.distributed as dist
from deepspeed.accelerator import get_accelerator
from torch import nn

from zero_ext import comm
from zero_ext.config import PipelineSettings
from zero_ext.errors import ConfigError
from zero_ext.hf.budget.estimate import CPU, GPU, Batch, Precision, estimate
from zero_ext.pipe.budget import setting
from zero_ext.pipe.plan import report, search
from zero_ext.pipe.plan.costs import Link
from zero_ext.pipe.plan.partition import ModelCost, Partition, best_partition, can_cut, plan_of
from zero_ext.pipe.plan.schedules import SCHEDULES, Placement, placement_for
from zero_ext.pipe.plan.search import Job, Mode, Plan
from zero_ext.pipe.plan.state import OptimizerCost

# Sequence lengths to assume where nothing is known. A budget assumes the worse, since the layers cannot move later.
_USUAL_LENGTH, _LONG_LENGTH = 1024, 4096
# A layout must leave room, by recomputing, for micro-batches this much larger than expected.
_HEADROOM = 1.5
# With several stages on a rank, ranks wait for each other more often, which costs most when micro-batches differ
# in size. The simulator knows only equal ones, so such a layout must win by this factor.
_MORE_HANDOVERS = 1.15

_expected: weakref.WeakKeyDictionary[nn.Module, Batch] = weakref.WeakKeyDictionary()


class Layout(NamedTuple):
    schedule: str
    placement: Placement
    partition: Partition


def expect_batch(model: nn.Module, tokens: int, length: int, targets: float = 1.0) -> None:
    """Before ``initialize``: say how large a long micro-batch is, and what share of its tokens carries a loss."""
    if not (1 <= length <= tokens and 0 <= targets <= 1):
        raise ConfigError(
            f"expect_batch needs 1 <= length <= tokens and a share of targets, and got {tokens, length, targets}."
        )
    _expected[model] = Batch(tokens, length, targets)


def is_expected(model: nn.Module) -> bool:
    return model in _expected


def choose_layout(
    model: Any,
    layers: Sequence[nn.Module],
    settings: PipelineSettings,
    config: Mapping[str, Any],
    optimizer: Any = None,
) -> Layout:
    """Collective over the job."""
    ranks = settings.stages or 1
    device, has_budget = comm.accelerator_device(), settings.memory_budget is not None
    replicas = dist.get_world_size() // ranks
    rows, count = _batch_sizes(config, replicas)
    width = max((p.element_size() for p in model.parameters() if p.requires_grad), default=4)
    updates = (
        setting.optimizer_cost(optimizer, device)
        if has_budget and hasattr(optimizer, "param_groups")
        else OptimizerCost()
    )
    training = setting.training_of(config, replicas, width, updates, device)
    link = setting.measure_link(device) if has_budget else Link()
    job = Job(training, count, setting.budgets_of(settings, ranks), link, settings.overlap)
    precision = Precision(
        training.weight_bytes, 2 if setting.is_enabled(config, "torch_autocast") else training.weight_bytes
    )
    batch = _expected.get(model) or _guessed_batch(model, rows, _LONG_LENGTH if has_budget else _USUAL_LENGTH)
    tokens, length, percent = comm.world("the choice of a partition").max(*batch[:2], round(100 * batch.targets))
    batch = Batch(tokens, length, percent / 100)

    def cost_at(scale: float) -> ModelCost:
        scaled = batch._replace(tokens=math.ceil(batch.tokens * scale), length=math.ceil(batch.length * scale))
        return estimate(model, layers, scaled, precision, CPU if device.type == "cpu" else GPU)

    plan, partition = best_layout(cost_at(1), cost_at(_HEADROOM), settings, ranks, job)
    # A refusal is left to the first step, which knows the smallest budget exactly, unless it would never get there.
    if not plan.fits and max(rank.resident for rank in plan.ranks) > get_accelerator().total_memory():
        raise ConfigError(f"{report.refusal(plan, job)} This assumes micro-batches of {batch.tokens} tokens.")
    return Layout(plan.mode.schedule, plan.placement, partition)


def best_layout(
    usual: ModelCost, large: ModelCost, settings: PipelineSettings, ranks: int, job: Job
) -> tuple[Plan, Partition]:
    """The fastest for the ``usual`` micro-batch among those that can also take the ``large`` one, or the leanest."""
    options, has_budget = _options(usual, settings, ranks, job), math.isfinite(job.budgets[0])
    found: dict[Plan, Partition] = {}
    leanest: dict[Plan, Partition] = {}
    for mode, placement in options if has_budget else options[:1]:
        partition = settings.partition or best_partition(usual, mode, placement, job)
        if has_budget and not plan_of(large, partition, mode, placement, job).fits:
            if not settings.partition and large is not usual:
                partition = best_partition(large, mode, placement, job)
            if not (at_large := plan_of(large, partition, mode, placement, job)).fits:
                leanest[at_large] = partition
                continue
        plan = plan_of(usual, partition, mode, placement, job)
        handicap = _MORE_HANDOVERS if placement.stages_per_rank > 1 else 1
        found[plan._replace(seconds=plan.seconds * handicap)] = partition
    plan = search.best(found or leanest)
    partition = (found or leanest)[plan]
    return plan_of(usual, partition, plan.mode, plan.placement, job), partition


def _options(model: ModelCost, settings: PipelineSettings, ranks: int, job: Job) -> list[tuple[Mode, Placement]]:
    given, total = settings.partition, len(model.layers)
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
    names = [name for name in names if search.fills(name, placements[name], job.num_micro_batches)] or names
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


def _batch_sizes(config: Mapping[str, Any], replicas: int) -> tuple[int, int]:
    """The rows of a micro-batch and the micro-batches of a step. DeepSpeed checks these settings later."""
    keys = "train_batch_size", "train_micro_batch_size_per_gpu", "gradient_accumulation_steps"
    total, rows, count = (value if type(value := config.get(key)) is int else 0 for key in keys)
    rows = rows or total // (replicas * (count or 1))
    return max(rows, 1), max(count or total // (replicas * max(rows, 1)), 1)


def _guessed_batch(model: Any, rows: int, at_most: int) -> Batch:
    longest = getattr(model.config.get_text_config(), "max_position_embeddings", None)
    length = min(longest, at_most) if type(longest) is int and longest > 0 else at_most
    return Batch(rows * length, length)
