"""Hands a model to the splitter when the config has ``pipeline.stages``."""

from collections.abc import Callable, Mapping
from typing import Any

from deepspeed.pipe import PipelineModule

from zero_ext import hf
from zero_ext.config import Settings
from zero_ext.errors import ConfigError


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
    from zero_ext.hf.split import earlier, split_arguments

    replaced, pipeline = split_arguments(arguments, settings.pipeline, config)

    def initialize_split() -> Any:
        results = initialize.func(**{**arguments, **replaced})
        earlier.remember_engine(arguments["model"], results[0])
        return results

    return initialize_split, settings.model_copy(update={"pipeline": pipeline})
