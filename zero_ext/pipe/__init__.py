"""The pipeline engine: one executor over schedules held as data.

Names load on first use, so that schedules, plans and the simulator can be imported without torch.
A name that is not defined here is ``deepspeed.pipe``'s, such as ``LayerSpec``.
"""

import importlib
import importlib.util
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from zero_ext.pipe.chunked_loss import CrossEntropyLoss
    from zero_ext.pipe.data import SplitFetch, WholeBatch
    from zero_ext.pipe.engine import PipelineEngine
    from zero_ext.pipe.loss import LossSum
    from zero_ext.pipe.module import PipelineModule
    from zero_ext.pipe.reporting import pipeline_stats
    from zero_ext.pipe.runtime.failure import PipelineOutOfMemoryError, PipelineStepError

__all__ = [
    "CrossEntropyLoss",
    "LossSum",
    "PipelineEngine",
    "PipelineModule",
    "PipelineOutOfMemoryError",
    "PipelineStepError",
    "SplitFetch",
    "WholeBatch",
    "pipeline_stats",
]

_HOMES = {
    "CrossEntropyLoss": "chunked_loss",
    "LossSum": "loss",
    "DualPipeVEngine": "engine",
    "PipelineEngine": "engine",
    "PipelineModule": "module",
    "PipelineOutOfMemoryError": "runtime.failure",
    "PipelineStepError": "runtime.failure",
    "SplitFetch": "data",
    "WholeBatch": "data",
    "pipeline_stats": "reporting",
}


def __getattr__(name: str) -> Any:
    if name.startswith("_") or not name.isidentifier() or importlib.util.find_spec(f"{__name__}.{name}"):
        raise AttributeError(name)
    return getattr(importlib.import_module(f"{__name__}.{_HOMES[name]}" if name in _HOMES else "deepspeed.pipe"), name)
