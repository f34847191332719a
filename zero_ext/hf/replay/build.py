"""Turns the arguments of ``initialize`` for a Transformers model into those for its pipeline."""

from collections.abc import Mapping
from typing import Any

import torch.distributed as dist

from zero_ext import comm
from zero_ext.config.settings import PipelineSettings
from zero_ext.errors import ConfigError
from zero_ext.hf import budget, experts
from zero_ext.hf.replay import checks, earlier, to_device
from zero_ext.hf.replay.anatomy import Anatomy
from zero_ext.hf.replay.module import SplitModel
from zero_ext.hf.replay.ownership import Ownership
from zero_ext.hf.replay.shards import SetAsideShards
from zero_ext.hf.replay.survey import Survey
from zero_ext.patching import patches_of
from zero_ext.pipe import stock
from zero_ext.pipe.budget.placing import choose_layout
from zero_ext.plan.schedules import placement_for


def split_arguments(
    arguments: Mapping[str, Any], settings: PipelineSettings, config: Mapping[str, Any]
) -> tuple[dict[str, Any], PipelineSettings]:
    """The arguments to replace, and the settings with the chosen schedule. Collective over all ranks.

    A model that is refused is left as it was.
    """
    model, optimizer, device = arguments["model"], arguments.get("optimizer"), comm.accelerator_device()
    replicas = dist.get_world_size() // settings.stage_count
    with checks.together():
        checks.check_arguments(arguments, settings)
        parsed, split = (
            checks.parse(config, replicas),
            earlier.take_back(model, settings.stage_count, settings.partition),
        )
        shards = SetAsideShards(model)
    dtype = stock.engine_dtype(parsed)
    with shards:
        with checks.together(), checks.explained(model):
            anatomy = Anatomy(model)
            survey = split.survey if split else Survey(model, device, dtype, checks.autocast_dtype(parsed, device))
        _check_depth(len(anatomy.layers), settings)
        layouts = None
        if split:
            schedule, placement, partition = settings.schedule or split.schedule, split.placement, split.partition
        else:
            architecture, batch = budget.architecture_of(model, anatomy.layers), budget.expected.get(model)
            (plan, partition), layouts = choose_layout(architecture, batch, settings, parsed, optimizer)
            schedule, placement = plan.mode.schedule, plan.placement
        schedule_is_open, settings = settings.schedule is None, settings.model_copy(update={"schedule": schedule})
        checks.check_setup(model, config, parsed, settings, placement)
        with checks.together(), checks.explained(model):
            if not split:
                survey.rehearse(partition)
        ownership = Ownership(anatomy, survey, partition)
        # DeepSpeed numbers the ranks stage by stage.
        stages = set(placement.stages_of(dist.get_rank() // replicas))
        mine = {tensor: name for tensor, name in ownership.names.items() if ownership.stages[tensor] & stages}
        tied = {tensor for tensor in mine if not ownership.stages[tensor] <= stages}
        shards.gather(mine, device, to_device.home_of(parsed, device))
    to_device.keep_only(model, mine, tied, parsed)
    experts.adapt(model, patches_of(model))
    earlier.remember(model, survey, schedule, placement, partition)
    return {"model": SplitModel(ownership, placement, schedule_is_open, layouts)}, settings


def _check_depth(layers: int, settings: PipelineSettings) -> None:
    stages = placement_for(settings.schedule or "1f1b", settings.stage_count).stages
    if settings.partition is None and stages > layers:
        raise ConfigError(
            f"The pipeline has {stages} stages on its {settings.stages} ranks, and the model has only {layers} layers. "
            "Lower zero_ext.pipeline.stages, or choose a schedule with one stage on each rank."
        )
