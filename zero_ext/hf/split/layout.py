"""The one place where a split model's schedule and partition are decided."""

from collections.abc import Mapping
from typing import Any

from zero_ext.config import PipelineSettings
from zero_ext.errors import ConfigError
from zero_ext.hf.split.anatomy import Anatomy
from zero_ext.pipe.plan import schedules


def choose(
    anatomy: Anatomy, settings: PipelineSettings, config: Mapping[str, Any]
) -> tuple[str, schedules.Placement, tuple[int, ...]]:
    """The schedule, its placement of stages on ranks, and the number of layers in each stage."""
    assert settings.stages is not None
    schedule, layers, partition = settings.schedule or "1f1b", len(anatomy.layers), settings.partition
    placement = schedules.placement_for(schedule, settings.stages, max(len(partition or ()) // settings.stages, 2))
    stages = placement.stages
    if partition is None and stages > layers:
        raise ConfigError(
            f"The schedule {schedule} makes {stages} stages on {settings.stages} ranks, and the model has only "
            f"{layers} layers. Lower zero_ext.pipeline.stages."
        )
    if partition is not None and (len(partition), sum(partition)) != (stages, layers):
        raise ConfigError(
            f"zero_ext.pipeline.partition is {list(partition)}. With the schedule {schedule} it needs {stages} "
            f"numbers that add up to the model's {layers} layers."
        )
    return schedule, placement, partition or tuple((layers + stages - 1 - stage) // stages for stage in range(stages))
