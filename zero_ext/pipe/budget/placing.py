"""Gathers what the choice of a layout needs, before any weight is placed or read."""

import math
from typing import Any

from deepspeed.accelerator import get_accelerator

from zero_ext import comm
from zero_ext.budget.estimate import Architecture, BatchShape, Precision, estimate
from zero_ext.budget.measuring import budgets_of, optimizer_cost
from zero_ext.budget.planner import report
from zero_ext.budget.planner.costs import Link, nominal_device
from zero_ext.budget.planner.layouts import Layout, Layouts
from zero_ext.budget.planner.partition import ModelCost
from zero_ext.budget.planner.search import Job
from zero_ext.budget.planner.state import OptimizerCost
from zero_ext.config.settings import PipelineSettings
from zero_ext.errors import ConfigError
from zero_ext.pipe.budget import setting

# Sequence lengths to assume where nothing is known. A budget assumes the worse, since the layers cannot move later.
_USUAL_LENGTH, _LONG_LENGTH = 1024, 4096
# A layout must leave room, by recomputing, for micro-batches this much larger than expected.
_HEADROOM = 1.5
_SHORTER = 1, 1 / 2, 1 / 8, 1 / 32, 1 / 512  # of a guessed length that does not fit


def choose_layout(
    model: Architecture, batch: BatchShape | None, settings: PipelineSettings, parsed: Any, optimizer: Any = None
) -> tuple[Layout, Layouts]:
    """Collective over the job. ``batch`` is the one to expect, if that is known. ``parsed`` is a DeepSpeedConfig."""
    device, has_budget = comm.accelerator_device(), settings.memory_budget is not None
    rates = nominal_device(device.type)
    budgets = budgets_of(settings, settings.stage_count)
    is_known = has_budget and hasattr(optimizer, "param_groups")
    updates = optimizer_cost(optimizer, device) if is_known else OptimizerCost()
    training = setting.training_of(parsed, model.whole, updates, device)
    link = rates.link if has_budget else Link()
    job = Job(training, parsed.gradient_accumulation_steps, budgets, link, settings.overlap)
    precision = Precision(training.weight_bytes, 2 if parsed.torch_autocast_enabled else training.weight_bytes)

    length = min(model.longest_row or _LONG_LENGTH, _LONG_LENGTH if has_budget else _USUAL_LENGTH)
    is_guess, batch = batch is None, batch or BatchShape(parsed.train_micro_batch_size_per_gpu * length, length)
    figures = is_guess, *batch[:2], round(100 * batch.targets)
    any_guess, tokens, length, percent = comm.world("the choice of a partition").max(*figures)

    def cost_at(scale: float) -> ModelCost:
        scaled = BatchShape(math.ceil(tokens * scale), math.ceil(length * scale), percent / 100)
        return estimate(model, scaled, precision, rates)

    shorter = tuple(cost_at(scale) for scale in _SHORTER if any_guess and has_budget)
    layouts = Layouts(cost_at(1), cost_at(_HEADROOM), settings, job, shorter)
    layout = layouts.best()
    # A refusal is left to the first step, which knows the smallest budget exactly, unless it would never get there.
    if not layout.plan.fits and max(rank.resident for rank in layout.plan.ranks) > get_accelerator().total_memory():
        raise ConfigError(
            f"{report.refusal(layout.plan, job)} These are estimates, for micro-batches of {tokens} tokens."
        )
    return layout, layouts
