"""Builds the right engine for a pipeline module, or refuses on every rank."""

import functools
from contextlib import AbstractContextManager
from typing import Any

import deepspeed

from zero_ext import comm
from zero_ext.config.settings import PipelineSettings
from zero_ext.errors import ConfigError, warn
from zero_ext.patching import overridden
from zero_ext.pipe import customisations, experts, stock, support
from zero_ext.pipe.budget.keeper import MemoryBudget
from zero_ext.pipe.budget.setting import flattening_on_host
from zero_ext.pipe.engine import DualPipeVEngine, PipelineEngine, Verify
from zero_ext.pipe.layer_list import pipelined
from zero_ext.pipe.optim import placeholders, zero_init


def in_place_of_stock(settings: PipelineSettings, verify: Verify) -> AbstractContextManager[None]:
    """Within the block, ``deepspeed.initialize`` builds our engine for a pipeline module."""
    stock_classes = deepspeed.PipelineEngine, getattr(deepspeed, "DualPipeVEngine", stock.DualPipeVEngine)
    factory = functools.partial(_build_engine, settings, verify, stock_classes)
    return overridden(deepspeed, PipelineEngine=factory, DualPipeVEngine=factory)


def _build_engine(settings: PipelineSettings, verify: Verify, stock_classes: tuple[Any, Any], **arguments: Any) -> Any:
    """``arguments`` are those of DeepSpeed's constructor."""
    module, config, parsed = arguments["model"], arguments["config"], arguments["config_class"]
    verify(ranks := stock.meet_as_stock_would(module))
    model, zero_stage = pipelined(module), int(parsed.zero_optimization_stage)
    schedule, v_shaped = support.schedule_for(model.placement, settings), model.placement.v_shaped
    in_deepspeed = stock_classes[v_shaped]
    if feature := support.left_to_stock(config, zero_stage, schedule, model.runs_on_stock_executor):
        if settings.memory_budget is not None:
            raise ConfigError(
                f"{feature} needs DeepSpeed's own pipeline executor, which has no memory_budget. Drop one."
            )
        warn(
            f"the pipeline runs on DeepSpeed's own executor, because zero_ext's does not handle {feature}. "
            "It takes iterators only, and has stock's memory use and results."
        )
        return in_deepspeed(**arguments)

    expert_sizes, uneven = experts.survey_experts(module)
    support.check_setup(model.placement, config, parsed, schedule, bool(expert_sizes), uneven)
    support.reduce_mode(schedule, zero_stage, settings.reduce)
    with comm.Failures(comm.group(ranks, "checking the layers"), "Building the pipeline", ConfigError).together():
        support.check_layers(module)
    if uneven:
        experts.create_expert_groups(module, expert_sizes, parsed)
    placeholders.fit_optimizer(arguments, model.takes_whole_optimizer)
    zero_init.shard_from_host(module, config, parsed)
    kind = customisations.engine_class(module, PipelineEngine, DualPipeVEngine if v_shaped else None, in_deepspeed)
    with flattening_on_host(settings):
        engine = kind(settings=settings, verify=verify, **arguments)
    if settings.memory_budget is not None:
        engine.budget = MemoryBudget(engine, settings)
    return engine
