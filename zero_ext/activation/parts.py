"""Switches the three parts on, for the process and for each engine."""

import functools
import itertools
from collections.abc import Callable, Mapping
from contextlib import nullcontext
from typing import Any

import deepspeed
import torch.distributed as dist
from deepspeed.utils import groups

from zero_ext import _version, comm, compat, gather
from zero_ext.activation import grids, splitting
from zero_ext.activation.startup_check import StartupCheck
from zero_ext.checkpoint import methods as checkpoint_methods
from zero_ext.comm import subgroups
from zero_ext.config.settings import Settings
from zero_ext.errors import ConfigError, warn
from zero_ext.frozen import refuse_unfreezing
from zero_ext.hf import entry as hf_entry
from zero_ext.memory import hook as step_hook
from zero_ext.patching import Patches, names_for
from zero_ext.pipe import builder
from zero_ext.pipe.engine import PipelineEngine
from zero_ext.pipe.optim import zero_init
from zero_ext.zero3.init_context import after_first_sharding, number_parameters_alike, sharding_ranks

_STOCK_GATHER = deepspeed.zero.GatheredParameters
_gather_patches, _module_patches, _group_patches, _grid_patches = Patches(), Patches(), Patches(), Patches()
_engine_numbers = itertools.count()
_announced: set[str] = set()
_sharded_groups: set[tuple[int, ...]] = set()


def switch_on(settings: Settings) -> None:
    """Gathering is process-wide, since its callers name no engine. The latest section decides."""
    comm.set_slow_rank_warning(settings.slow_rank_warning)
    if not (settings.enabled and settings.gather.enabled):
        _restore_gather()
        return
    compat.check_release()
    gather.configure(settings.gather)
    if not _gather_patches:
        _gather_patches.rebind(_STOCK_GATHER, gather.GatheredParameters)


def switch_off() -> None:
    _restore_gather()
    _module_patches.undo()
    _group_patches.undo()
    _grid_patches.undo()
    _announced.clear()


def _restore_gather() -> None:
    if _gather_patches:
        _gather_patches.undo()
        # DeepSpeed loads some of its modules late, and those have copied the patched name.
        for module, name in names_for(gather.GatheredParameters):
            if module.__name__.startswith("deepspeed."):
                Patches().set(module, name, _STOCK_GATHER)


def begin_sharding(context: Any, settings: Settings) -> None:
    """``context`` is a ``zero.Init`` that has just been made. Gathers may follow it long before any engine does."""
    switch_on(settings)
    if not settings.enabled:
        return
    if settings.pipeline.enabled and not _module_patches:
        zero_init.shard_stages_separately(_module_patches)
    if context.enabled and (ranks := tuple(sharding_ranks(context))) not in _sharded_groups:
        _sharded_groups.add(ranks)
        after_first_sharding(context, functools.partial(StartupCheck(f"sharding{hash(ranks)}", settings).verify, ranks))


def build_engine(
    stock_initialize: Callable[[], Any], arguments: Mapping[str, Any], settings: Settings, config: Mapping[str, Any]
) -> Any:
    switch_on(settings)
    hf_entry.before_engine(arguments.get("model"), settings)
    runs_pipelines = settings.enabled and settings.pipeline.enabled
    if getattr(arguments.get("model"), "stages_per_rank", 1) > 1 and not runs_pipelines:
        raise ConfigError("A module with several stages per rank needs zero_ext.enabled and zero_ext.pipeline.enabled.")
    splitting.check_settings(settings, arguments.get("model"))
    if not settings.enabled:
        return stock_initialize()
    compat.check_release()
    compat.require("core", '"enabled": false')
    start_up = {name: arguments[name] for name in ("distributed_port", "dist_init_required") if name in arguments}
    deepspeed.init_distributed(**start_up)
    comm.select_device(arguments.get("args"))
    subgroups.extend_default_timeouts()
    if not _group_patches:
        subgroups.manage(_group_patches)
    is_pipeline = settings.pipeline.stages or isinstance(arguments.get("model"), deepspeed.PipelineModule)
    if not _grid_patches and (is_pipeline or groups.mpu is not None):  # a stock pipeline may have left its grid
        grids.keep_engines_apart(_grid_patches)
    check = StartupCheck(f"engine{next(_engine_numbers)}", settings, config)
    check.verify_if_all_arrive()
    is_ring = False
    if settings.pipeline.stages is not None:
        compat.require("splitting of models", '"pipeline": {"stages": null}')
        check.verify(range(dist.get_world_size()))
        is_ring = hf_entry.takes_ring(arguments.get("model"), settings.pipeline, config, dist.get_world_size())
    if is_ring:
        result = splitting.initialize_ring(stock_initialize, arguments, settings, config)
    else:
        result, settings = _initialize_other(stock_initialize, arguments, settings, config, check)
    # None of our own collectives may come before this: a rank without the plugin would not join it.
    check.verify(range(dist.get_world_size()))
    number_parameters_alike()

    engine = result[0]
    active = ["gather"] if settings.gather.enabled else []
    if isinstance(engine, PipelineEngine):
        active.append(f"pipeline ({engine.schedule_name}{', overlap' * settings.pipeline.overlap})")
    elif is_ring:
        active.append(f"pipeline ({engine.schedule_name})")
    elif settings.pipeline.schedule and not isinstance(engine.module, deepspeed.PipelineModule):
        warn("pipeline.schedule has no effect on this engine, whose model is not a pipeline module.")
    if not isinstance(engine, PipelineEngine):
        refuse_unfreezing(engine)
    active += step_hook.attach(engine, settings)
    if settings.checkpoint.enabled and not (is_ring or isinstance(engine.module, deepspeed.PipelineModule)):
        compat.require("checkpointing", '"checkpoint": false')
        checkpoint_methods.attach(engine)  # last, since the step hook's destroy undoes the patches inside it
    if settings.timeout is not None:
        comm.set_job_timeout(settings.timeout)
    _announce(f"zero_ext {_version.VERSION} active: {', '.join(active) or 'no part'}")
    return result


def _initialize_other(
    stock_initialize: Callable[[], Any],
    arguments: Mapping[str, Any],
    settings: Settings,
    config: Mapping[str, Any],
    check: StartupCheck,
) -> tuple[Any, Settings]:
    """A pipeline's engine or a plain one. The settings gain the schedule that has been chosen."""
    if settings.pipeline.stages is not None:
        stock_initialize, settings = splitting.with_split_model(stock_initialize, arguments, settings, config)
    with builder.in_place_of_stock(settings.pipeline, check.verify) if settings.pipeline.enabled else nullcontext():
        result = stock_initialize()
    if settings.pipeline.stages is not None:
        groups.mpu = None  # only DeepSpeed's MoE layers would still read it, and the script knows of no grid
    return result, settings


def _announce(line: str) -> None:
    if dist.get_rank() == 0 and line not in _announced:
        _announced.add(line)
        print(line, flush=True)
