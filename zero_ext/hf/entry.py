"""What ``initialize`` does for a Transformers model before the engine is built or the model is split."""

import sys
import traceback
from collections.abc import Mapping
from typing import Any

from zero_ext.config.settings import PipelineSettings, Settings
from zero_ext.config.source import BATCH_KEYS
from zero_ext.errors import ConfigError
from zero_ext.plan.schedules import RING


def before_engine(model: Any, settings: Settings) -> None:
    is_split = settings.enabled and settings.pipeline.enabled and settings.pipeline.stages
    if not is_split and (loading := sys.modules.get("zero_ext.hf.loading")) and hasattr(model, "modules"):
        loading.read_whole(model)


def takes_ring(settings: PipelineSettings, config: Mapping[str, Any], ranks: int) -> bool:
    """Without a schedule, whether the script treats every rank as data-parallel, and so calls the model on each."""
    trainer = _calling_stock_trainer()
    if trainer is not None and settings.schedule not in (None, RING):
        raise ConfigError(
            f"{type(trainer).__module__}.{type(trainer).__name__} cannot run the schedule {settings.schedule}. "
            "Leave zero_ext.pipeline.schedule out, or write `from zero_ext.hf import Trainer` (or SFTTrainer)."
        )
    if settings.schedule is not None or trainer is not None:
        return settings.schedule in (None, RING)
    total, rows, count = sizes = [config.get(key) for key in BATCH_KEYS]
    return settings.stages != 1 and all(type(size) is int for size in sizes) and total == rows * count * ranks  # type: ignore[operator]


def _calling_stock_trainer() -> Any:
    """Its config may leave out a batch size. Only the stack then tells it from a loop that calls train_batch."""
    stock = getattr(sys.modules.get("transformers.trainer"), "Trainer", ())
    for frame, _ in traceback.walk_stack(sys._getframe()):
        if isinstance(caller := frame.f_locals.get("self") if "self" in frame.f_code.co_varnames else None, stock):
            return None if getattr(caller, "runs_pipelines", False) else caller
    return None
