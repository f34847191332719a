"""Hands a model to the ring or to the replay when the config has ``pipeline.stages``."""

import functools
import sys
import weakref
from collections.abc import Callable, Mapping
from typing import Any

import deepspeed
from deepspeed.pipe import PipelineModule
from torch import nn

from zero_ext import comm, compat, hf
from zero_ext.config.settings import Settings
from zero_ext.errors import ConfigError
from zero_ext.patching import Patches, overridden
from zero_ext.ring import support
from zero_ext.ring.engine import RingEngine, ring_of
from zero_ext.ring.library import Library
from zero_ext.ring.ring import Ring

framework_patches = Patches()
_settings_of_rings: "weakref.WeakKeyDictionary[Ring, Settings]" = weakref.WeakKeyDictionary()


def with_earlier_ring(model: Any, settings: Settings | None) -> Settings | None:
    """A ring's model stays split under a config that has no stages, such as Lightning's for validating."""
    ring = ring_of(model) if isinstance(model, nn.Module) else None
    if ring is None or not all(ring.store.slot_of(weight) or not weight.numel() for weight in model.parameters()):
        return settings
    earlier = _settings_of_rings[ring]
    if settings is None:
        return earlier
    return settings if settings.pipeline.stages else settings.model_copy(update={"pipeline": earlier.pipeline})


def check_settings(settings: Settings, model: Any) -> None:
    pipeline = settings.pipeline
    if pipeline.stages is None:
        if pipeline.partition is not None:
            raise ConfigError(
                "zero_ext.pipeline.partition needs zero_ext.pipeline.stages. "
                "A PipelineModule is cut by its own partition_method."
            )
        runs_a_pipeline = settings.enabled and pipeline.enabled and isinstance(model, PipelineModule)
        if pipeline.memory_budget is not None and not runs_a_pipeline:
            raise ConfigError(
                "zero_ext.pipeline.memory_budget needs zero_ext's pipeline engine. Set zero_ext.pipeline.stages "
                '("auto" will do), or pass a PipelineModule, and leave the pipeline enabled.'
            )
        return
    if not (settings.enabled and pipeline.enabled):
        raise ConfigError("zero_ext.pipeline.stages needs zero_ext.enabled and zero_ext.pipeline.enabled.")
    if _has_transformers(model) or pipeline.schedule not in (None, "ring"):
        hf.require("zero_ext.pipeline.stages", *(["peft"] if getattr(model, "peft_config", None) else []))


def initialize_ring(
    initialize: Callable[[], Any], arguments: Mapping[str, Any], settings: Settings, config: Mapping[str, Any]
) -> Any:
    """Collective. DeepSpeed's own ``initialize`` runs, with the config as it is, and builds our engine."""
    model = arguments["model"]
    compat.require("ring", '"pipeline": {"stages": null}')
    with comm.Failures(comm.world("building the ring"), "Building the ring", ConfigError).together():
        support.check(arguments, settings, config)
        library = _library_of(model)
    engine = functools.partial(RingEngine, settings=settings.pipeline, library=library)
    with overridden(deepspeed, DeepSpeedEngine=engine):
        results = initialize()
    named = settings.pipeline.model_copy(update={"schedule": "ring"})
    _settings_of_rings[results[0].ring] = settings.model_copy(update={"pipeline": named})
    if _has_transformers(model):
        from zero_ext.hf.ring import frameworks, models

        framework_patches.undo()  # a framework may have been imported since the last ring
        frameworks.adapt(framework_patches)
        models.adapt(results[0])
    return results


def with_split_model(
    initialize: Any, arguments: Mapping[str, Any], settings: Settings, config: Mapping[str, Any]
) -> tuple[Callable[[], Any], Settings]:
    """``initialize`` is a ``functools.partial`` of DeepSpeed's. Returns it and the settings for the replay."""
    from zero_ext.hf.replay import earlier
    from zero_ext.hf.replay.build import split_arguments

    if isinstance(arguments["model"], nn.Module) and ring_of(arguments["model"]) is not None:
        raise ConfigError(
            "This model has already been split for the ring, and lacks the other ranks' weights. Keep that schedule, "
            "or save and reload it."
        )
    replaced, pipeline = split_arguments(arguments, settings.pipeline, config)

    def initialize_split() -> Any:
        results = initialize.func(**{**arguments, **replaced})
        earlier.remember_engine(arguments["model"], results[0])
        return results

    return initialize_split, settings.model_copy(update={"pipeline": pipeline})


def _has_transformers(model: Any) -> bool:
    base = getattr(sys.modules.get("transformers.modeling_utils"), "PreTrainedModel", ())
    return isinstance(model, nn.Module) and any(isinstance(module, base) for module in model.modules())


def _library_of(model: nn.Module) -> Library:
    if not _has_transformers(model):
        return Library()
    from zero_ext.hf.ring.library import TransformersLibrary

    return TransformersLibrary(model)
