"""Turns the arguments of ``initialize`` for a Transformers model into those for its pipeline."""

import copy
import gc
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from types import SimpleNamespace
from typing import Any

import torch
import torch.distributed as dist
import transformers
from deepspeed.runtime.config import DeepSpeedConfig

from zero_ext import comm
from zero_ext.config import PipelineSettings
from zero_ext.errors import ConfigError
from zero_ext.hf import budget
from zero_ext.hf.pieces import base_of
from zero_ext.hf.split import absent, earlier, to_device
from zero_ext.hf.split.anatomy import Anatomy, SplitError
from zero_ext.hf.split.module import SplitModel
from zero_ext.hf.split.ownership import Ownership
from zero_ext.hf.split.shards import SetAsideShards
from zero_ext.hf.split.survey import Survey
from zero_ext.pipe import stock, support
from zero_ext.pipe.budget.placing import choose_layout
from zero_ext.pipe.plan.schedules import Placement, placement_for


def split_arguments(
    arguments: Mapping[str, Any], settings: PipelineSettings, config: Mapping[str, Any]
) -> tuple[dict[str, Any], PipelineSettings]:
    """The arguments to replace, and the settings with the chosen schedule. Collective over all ranks.

    A model that is refused is left as it was.
    """
    model, device = arguments["model"], comm.accelerator_device()
    replicas = dist.get_world_size() // (settings.stages or 1)
    failures = comm.Failures(comm.world("splitting the model"), "Splitting the model")
    with failures.together():
        _check_arguments(arguments, settings)
        parsed, split = _parse(config, replicas), earlier.take_back(model, settings.stages, settings.partition)
        shards = SetAsideShards(model)
    dtype = stock.engine_dtype(parsed)
    with shards:
        with failures.together(), _explained(model):
            anatomy = Anatomy(model)
            survey = split.survey if split else Survey(model, device, dtype, _autocast_dtype(parsed, device))
        _check_depth(len(anatomy.layers), settings)
        layouts = None
        if split:
            schedule, placement, partition = settings.schedule or split.schedule, split.placement, split.partition
        else:
            architecture, batch = budget.architecture_of(model, anatomy.layers), budget.expected.get(model)
            (plan, partition), layouts = choose_layout(
                architecture, batch, settings, config, arguments.get("optimizer")
            )
            schedule, placement = plan.mode.schedule, plan.placement
        schedule_is_open, settings = settings.schedule is None, settings.model_copy(update={"schedule": schedule})
        _check_setup(config, parsed, settings, placement)
        with failures.together(), _explained(model):
            if not split:
                survey.rehearse(partition)
        ownership = Ownership(anatomy, survey, partition)
        # DeepSpeed numbers the ranks stage by stage.
        stages = set(placement.stages_of(dist.get_rank() // replicas))
        mine = {tensor: name for tensor, name in ownership.names.items() if ownership.stages[tensor] & stages}
        tied = {tensor for tensor in mine if not ownership.stages[tensor] <= stages}
        shards.gather(mine, device, to_device.home_of(parsed, device))
    if device.type != "cpu":
        gc.collect()  # a copy whose modules refer to themselves would keep its scratch buffer
    with failures.together():
        to_device.place(model, mine, tied, parsed, device, dtype)
    for tensor, name in ownership.names.items():
        if tensor not in mine:
            absent.give_up(tensor, name, dtype)
    earlier.remember(model, survey, schedule, placement, partition)
    # On train() and eval(), Transformers picks kernels for this device, or else for the first parameter's.
    anatomy.base._kernels_device = device
    return {"model": SplitModel(ownership, placement, schedule_is_open, layouts)}, settings


def _check_arguments(arguments: Mapping[str, Any], settings: PipelineSettings) -> None:
    model = arguments["model"]
    if not isinstance(base_of(model), transformers.PreTrainedModel):
        raise ConfigError(
            f"zero_ext.pipeline.stages splits a Transformers model or a PEFT wrapper of one, and the model is a "
            f"{type(model).__name__}. Pass that model itself, or build a PipelineModule and remove the key."
        )
    if dist.get_world_size() % (settings.stages or 1):
        raise ConfigError(
            f"zero_ext.pipeline.stages is {settings.stages}, which does not divide the job's "
            f"{dist.get_world_size()} ranks. Choose a number that does."
        )
    if arguments.get("mpu") is not None or arguments.get("mesh_param") is not None:
        raise ConfigError("zero_ext.pipeline.stages places the ranks itself, and takes no mpu or mesh_param.")
    if any(isinstance(parameter, absent.AbsentParameter) for parameter in model.parameters()) and not earlier.was_split(
        model
    ):
        raise ConfigError(
            "This model holds one that has already been split. Save that, load it again, and wrap it then."
        )


def _check_depth(layers: int, settings: PipelineSettings) -> None:
    stages = placement_for(settings.schedule or "1f1b", settings.stages or 1).stages
    if settings.partition is None and stages > layers:
        raise ConfigError(
            f"The pipeline has {stages} stages on its {settings.stages} ranks, and the model has only {layers} layers. "
            "Lower zero_ext.pipeline.stages, or choose a schedule with one stage on each rank."
        )


def _parse(config: Mapping[str, Any], replicas: int) -> Any:
    return DeepSpeedConfig(copy.deepcopy(dict(config)), SimpleNamespace(get_data_parallel_world_size=lambda: replicas))


def _autocast_dtype(parsed: Any, device: torch.device) -> torch.dtype | None:
    if not parsed.torch_autocast_enabled:
        return None
    return parsed.torch_autocast_dtype or torch.get_autocast_dtype(device.type)


def _check_setup(config: Mapping[str, Any], parsed: Any, settings: PipelineSettings, placement: Placement) -> None:
    """What the engine would refuse later, when the model has already lost the other ranks' weights."""
    schedule, zero_stage = support.schedule_for(placement, settings), int(parsed.zero_optimization_stage)
    support.left_to_stock(config, zero_stage, schedule, SplitModel.runs_on_stock_executor)
    support.check_setup(placement, config, parsed, schedule, experts=False, uneven_experts=False)
    support.reduce_mode(schedule, zero_stage, settings.reduce)


@contextmanager
def _explained(model: Any) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        failed = f"A trial forward pass on plain text failed with {type(error).__name__}: {error}"
        raise SplitError(
            f"{type(model).__name__} cannot be split exactly. {error if isinstance(error, SplitError) else failed}\n"
            "Remove zero_ext.pipeline.stages to train it with ZeRO alone."
        ) from error
