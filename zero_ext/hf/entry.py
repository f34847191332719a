"""What ``initialize`` does for a Transformers model before the engine is built or the model is split."""

import sys
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from zero_ext.config.settings import PipelineSettings, Settings
from zero_ext.config.source import BATCH_KEYS, SECTION
from zero_ext.errors import ConfigError
from zero_ext.plan.schedules import RING

_pooling: list[None] = []  # an entry for each of our own Trainers that is building a pipeline


def before_engine(model: Any, settings: Settings) -> None:
    is_split = settings.enabled and settings.pipeline.enabled and settings.pipeline.stages
    if not is_split and (loading := sys.modules.get("zero_ext.hf.loading")) and hasattr(model, "modules"):
        loading.read_whole(model)


@contextmanager
def for_pooled_batches() -> Iterator[None]:
    """Within the block, ``initialize`` builds a pipeline for ``train_batch``, whatever the config looks like."""
    _pooling.append(None)
    try:
        yield
    finally:
        _pooling.pop()


def takes_ring(model: Any, settings: PipelineSettings, config: Mapping[str, Any], ranks: int) -> bool:
    """Without a schedule, whether the script treats every rank as data-parallel, and so calls the model on each."""
    if _pooling:
        return False
    plugin = _accelerates_plugin(config)
    if settings.schedule not in (None, RING) and hasattr(
        getattr(plugin, "hf_ds_config", None), "trainer_config_process"
    ):
        raise ConfigError(
            f"The stock Trainer and its subclasses cannot run the schedule {settings.schedule}. "
            "Leave zero_ext.pipeline.schedule out, or write `from zero_ext.hf import Trainer` (or SFTTrainer)."
        )
    if settings.schedule is not None:
        return settings.schedule == RING
    if settings.needs_ring or plugin is not None or not _is_pretrained(model):
        return True
    total, rows, count = (config.get(key) for key in BATCH_KEYS)
    if settings.stages == 1 or type(total) is not int or type(rows) is not int:
        return False
    if count is None:  # DeepSpeed works it out, as for OpenRLHF
        return config.get("zero_optimization", {}).get("stage") == 3 and total % (rows * ranks) == 0
    return total == rows * count * ranks


def _is_pretrained(model: Any) -> bool:
    """Only such a model, or a PEFT wrapper of one, can take another schedule."""
    base = getattr(sys.modules.get("transformers.modeling_utils"), "PreTrainedModel", ())
    return isinstance(model.get_base_model() if hasattr(type(model), "get_base_model") else model, base)


def _accelerates_plugin(config: Mapping[str, Any]) -> Any:
    """The one whose config this is. TRL passes a changed copy of it for a reference model."""
    accelerate = sys.modules.get("accelerate.state")
    plugins = accelerate.AcceleratorState._shared_state.get("deepspeed_plugins") if accelerate else None
    for plugin in plugins.values() if isinstance(plugins, dict) else filter(None, [plugins]):
        if all(plugin.deepspeed_config.get(key) == config.get(key) for key in (SECTION, *BATCH_KEYS)):
            return plugin
    return None
