"""A DeepSpeed plugin for training that neither leaks, hangs nor goes silently wrong.

Importing it patches nothing and loads neither torch nor DeepSpeed. A name that it does not define
is DeepSpeed's, so ``import zero_ext as deepspeed`` works.
"""

import importlib
import importlib.util
from typing import TYPE_CHECKING, Any

from zero_ext._version import VERSION

if TYPE_CHECKING:
    from zero_ext.activation import initialize, install, uninstall
    from zero_ext.errors import CheckpointError, ConfigError, ZeroExtError, ZeroExtWarning
    from zero_ext.gather import GatheredParameters, GatherError, iter_gathered
    from zero_ext.memory.hook import memory_stats, release_memory
    from zero_ext.pipe.chunked_loss.loss_fn import CrossEntropyLoss
    from zero_ext.pipe.data import SplitFetch, WholeBatch
    from zero_ext.pipe.engine import PipelineEngine
    from zero_ext.pipe.loss import LossSum
    from zero_ext.pipe.module import PipelineModule
    from zero_ext.pipe.reporting import pipeline_stats
    from zero_ext.pipe.runtime.failure import PipelineOutOfMemoryError, PipelineStepError

__version__ = VERSION

__all__ = [
    "CheckpointError",
    "ConfigError",
    "CrossEntropyLoss",
    "GatherError",
    "GatheredParameters",
    "LossSum",
    "PipelineEngine",
    "PipelineModule",
    "PipelineOutOfMemoryError",
    "PipelineStepError",
    "SplitFetch",
    "WholeBatch",
    "ZeroExtError",
    "ZeroExtWarning",
    "initialize",
    "install",
    "iter_gathered",
    "memory_stats",
    "pipeline_stats",
    "release_memory",
    "uninstall",
]

_HOMES = {
    "activation": ("initialize", "install", "uninstall"),
    "errors": ("CheckpointError", "ConfigError", "ZeroExtError", "ZeroExtWarning"),
    "gather": ("GatherError", "GatheredParameters", "iter_gathered"),
    "memory.hook": ("memory_stats", "release_memory"),
    "pipe.chunked_loss.loss_fn": ("CrossEntropyLoss",),
    "pipe.data": ("SplitFetch", "WholeBatch"),
    "pipe.engine": ("PipelineEngine",),
    "pipe.loss": ("LossSum",),
    "pipe.module": ("PipelineModule",),
    "pipe.reporting": ("pipeline_stats",),
    "pipe.runtime.failure": ("PipelineOutOfMemoryError", "PipelineStepError"),
}


def __getattr__(name: str) -> Any:
    for home, names in _HOMES.items():
        if name in names:
            return getattr(importlib.import_module(f"{__name__}.{home}"), name)
    # Tools probe modules for special names; that must not load DeepSpeed.
    if name.isidentifier() and (not name.startswith("_") or name.startswith(("__version_", "__git_"))):
        if importlib.util.find_spec(f"{__name__}.{name}"):
            return importlib.import_module(f"{__name__}.{name}")
        deepspeed = importlib.import_module("deepspeed")
        if hasattr(deepspeed, name):
            return getattr(deepspeed, name)
    raise AttributeError(f"neither zero_ext nor deepspeed has an attribute {name!r}")


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
