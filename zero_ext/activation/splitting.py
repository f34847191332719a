"""Hands a model to the splitter when the config has ``pipeline.stages``."""

from collections.abc import Callable, Mapping
from typing import Any

import torch.distributed as dist
from deepspeed.pipe import PipelineModule

from zero_ext import hf
from zero_ext.config.settings import Settings
from zero_ext.errors import ConfigError
from zero_ext.hf import entry
from zero_ext.memory import steps
from zero_ext.patching import Patches
from zero_ext.plan.schedules import RING

framework_patches = Patches()


def check_settings(settings: Settings, model: Any) -> None:
    pipeline = settings.pipeline
    if pipeline.stages is None:
        if pipeline.partition is not None:
            raise ConfigError(
                "zero_ext.pipeline.partition needs zero_ext.pipeline.stages and a Transformers model. "
                "A PipelineModule is cut by its own partition_method."
            )
        runs_a_pipeline = settings.enabled and pipeline.enabled and isinstance(model, PipelineModule)
        if pipeline.memory_budget is not None and not runs_a_pipeline:
            raise ConfigError(
                "zero_ext.pipeline.memory_budget needs zero_ext's pipeline engine. Set zero_ext.pipeline.stages "
                "(1 will do) for a Transformers model, or pass a PipelineModule, and leave the pipeline enabled."
            )
        return
    if not (settings.enabled and pipeline.enabled):
        raise ConfigError("zero_ext.pipeline.stages needs zero_ext.enabled and zero_ext.pipeline.enabled.")
    hf.require("zero_ext.pipeline.stages", *(["peft"] if getattr(model, "peft_config", None) else []))


def with_split_model(
    initialize: Any, arguments: Mapping[str, Any], settings: Settings, config: Mapping[str, Any]
) -> tuple[Callable[[], Any], Settings]:
    """``initialize`` is a ``functools.partial`` of DeepSpeed's. Returns it and the settings for the split model."""
    from zero_ext.hf.replay import earlier
    from zero_ext.hf.replay.build import split_arguments
    from zero_ext.hf.ring.build import ring_arguments

    split = ring_arguments if entry.takes_ring(settings.pipeline, config, dist.get_world_size()) else split_arguments
    replaced, pipeline = split(arguments, settings.pipeline, config)

    def initialize_split() -> Any:
        results = initialize.func(**{**arguments, **replaced})
        earlier.remember_engine(arguments["model"], results[0])
        return results

    return initialize_split, settings.model_copy(update={"pipeline": pipeline})


def for_the_script(results: Any, arguments: Mapping[str, Any], config: Mapping[str, Any]) -> Any:
    """The results of ``initialize``. A ring's core gets a front that behaves as a data-parallel engine does."""
    core, optimizer, _, scheduler = results
    if getattr(core, "schedule_name", None) != RING:
        return results
    from zero_ext.hf.ring import frameworks, gathering
    from zero_ext.hf.ring.engine import RingEngine

    framework_patches.undo()  # a framework may have been imported since the last ring
    frameworks.adapt(framework_patches)
    engine, core.collate_fn = RingEngine(core, config), arguments.get("collate_fn")
    steps.observe_calls(engine, core, steps.observer_of(core))
    gathering.attach(engine)
    if (data := arguments.get("training_data")) is not None:
        engine.training_dataloader = engine.deepspeed_io(data)
    return engine, optimizer, engine.training_dataloader, scheduler
