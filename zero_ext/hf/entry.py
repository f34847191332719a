"""What ``initialize`` does for a Transformers model before the engine is built or the model is split."""

import sys
from types import FrameType
from typing import Any

from zero_ext.config import Settings
from zero_ext.errors import ConfigError


def before_engine(model: Any, settings: Settings) -> None:
    if "transformers" not in sys.modules:
        return
    if settings.enabled and settings.pipeline.enabled and settings.pipeline.stages:
        _refuse_stock_trainer()
    elif (loading := sys.modules.get("zero_ext.hf.loading")) and hasattr(model, "modules"):
        loading.read_whole(model)


def _refuse_stock_trainer() -> None:
    """It would call the engine as one calls a model. Only the stack tells it from a loop that calls train_batch."""
    stock = getattr(sys.modules.get("transformers.trainer"), "Trainer", ())
    frame: FrameType | None = sys._getframe()
    while frame is not None:
        caller = frame.f_locals.get("self") if "self" in frame.f_code.co_varnames else None
        if isinstance(caller, stock):
            if getattr(caller, "runs_pipelines", False):
                return
            raise ConfigError(
                f"{type(caller).__module__}.{type(caller).__name__} cannot run the pipeline that pipeline.stages asks "
                "for. Write `from zero_ext.hf import Trainer` (or SFTTrainer), or remove pipeline.stages."
            )
        frame = frame.f_back
