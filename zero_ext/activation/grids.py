"""DeepSpeed keeps the latest pipeline's grid of ranks in a global, ``groups.mpu``, which all engines read."""

from collections.abc import Callable
from typing import Any

from deepspeed import DeepSpeedEngine
from deepspeed.runtime.pipe.topology import PipelineParallelGrid
from deepspeed.utils import groups

from zero_ext.patching import Patches, overridden


def keep_engines_apart(patches: Patches) -> None:
    """A later plain engine would fail on the grid, and an earlier one would average over a stage's replicas alone."""
    patches.wrap(DeepSpeedEngine, "__init__", _without_earlier_grid)
    patches.wrap(DeepSpeedEngine, "buffered_allreduce_fallback", _with_own_grid)


def _without_earlier_grid(stock: Callable[..., None], /, *args: Any, **kwargs: Any) -> None:
    if isinstance(groups.mpu, PipelineParallelGrid):
        groups.mpu = None
    stock(*args, **kwargs)


def _with_own_grid(stock: Callable[..., Any], engine: DeepSpeedEngine, /, *args: Any, **kwargs: Any) -> Any:
    has_grid = any(isinstance(mpu, PipelineParallelGrid) for mpu in (groups.mpu, engine.mpu))
    with overridden(groups, mpu=engine.mpu if has_grid else groups.mpu):
        return stock(engine, *args, **kwargs)
