"""Changes that a script makes to DeepSpeed's own pipeline engine. Each is honoured or named in a warning."""

import inspect
import os
from collections.abc import Callable, Iterator
from typing import Any

import deepspeed
from deepspeed.runtime import engine as base_engine
from deepspeed.runtime.pipe import schedule

from zero_ext.engine_view import OwnPipelineEngine
from zero_ext.errors import ConfigError, warn
from zero_ext.pipe import stock

_FOLDERS = tuple(os.path.dirname(path) + os.sep for path in (deepspeed.__file__, os.path.dirname(__file__)))
# Parts of stock's executor. Those that are missing here, such as _exec_reduce_grads, are still called.
_BYPASSED = (
    "_exec_schedule",
    "_exec_load_micro_batch",
    "_exec_forward_pass",
    "_exec_backward_pass",
    "_exec_send_activations",
    "_exec_recv_activations",
    "_exec_send_grads",
    "_exec_recv_grads",
    "_exec_reduce_tied_grads",
    "_train_schedule",
    "_inference_schedule",
    "_next_batch",
    "_aggregate_total_loss",
    "_reduce_outputs",
)
_SCHEDULES = [
    kind for kind in vars(schedule).values() if isinstance(kind, type) and issubclass(kind, schedule.PipeSchedule)
]
_REMEDY = 'Subclass zero_ext.PipelineEngine, or set "pipeline": {"enabled": false} to run on DeepSpeed\'s executor.'


class Watch:
    """Scripts patch both before and after ``initialize``, so it looks before every step."""

    def __init__(self) -> None:
        self._named: list[str] = []

    def check(self, engine: OwnPipelineEngine) -> None:
        names = [f"{owner}{name}" for owner, name, function in _bypassed(engine) if _is_foreign(function)]
        if names and names != self._named:
            warn(f"zero_ext's executor does not run what was put in place of {', '.join(names)}. {_REMEDY}")
        self._named = names


def _bypassed(engine: OwnPipelineEngine) -> Iterator[tuple[str, str, Any]]:
    own, kind = vars(engine), type(engine)
    for name in _BYPASSED if engine._sharded is None else (*_BYPASSED, "_exec_reduce_grads"):
        yield "PipelineEngine.", name, own.get(name) or getattr(kind, name, None)
    for name in ("train_batch", "eval_batch"):
        yield "DeepSpeed's PipelineEngine.", name, getattr(stock.PipelineEngine, name)
    for instruction, function in engine._INSTRUCTION_MAP.items():
        if instruction is not schedule.OptimizerStep:
            yield "_INSTRUCTION_MAP's ", instruction.__name__, function
    for steps in _SCHEDULES:
        yield f"{steps.__name__}.", "steps", getattr(schedule, steps.__name__).steps
    yield "deepspeed.runtime.engine.", "clip_grad_norm_", getattr(base_engine, "clip_grad_norm_", None)


def _is_foreign(function: Any) -> bool:
    """By the file of its code, since a wrapper copies the name and the module of what it wraps."""
    code = getattr(function, "__code__", None)
    return function is not None and not (code and code.co_filename.startswith(_FOLDERS))


def optimizer_step(engine: OwnPipelineEngine) -> None:
    instruction = engine._INSTRUCTION_MAP[schedule.OptimizerStep]
    if _is_foreign(instruction):
        instruction(engine)
    else:
        engine._exec_optimizer_step()


def clipping() -> Callable[[Any], Any] | None:
    """The script's replacement for DeepSpeed's ``clip_fp32_gradients``, if it has made one."""
    function = stock.PipelineEngine.clip_fp32_gradients
    return function if _is_foreign(function) else None


def engine_class(module: Any, ours: Any, v_shaped: Any, in_deepspeed: Any) -> type:
    """The class to build. ``in_deepspeed`` is the one that stock would build, which a script may have replaced.

    ``v_shaped`` is our subclass for a V-shaped placement, or None for any other.
    """
    chosen = getattr(module, "engine_class", None)
    if chosen is not None and not (inspect.isclass(chosen) and issubclass(chosen, ours)):
        raise ConfigError(f"The module's engine_class is {chosen!r}. It must be a subclass of zero_ext.PipelineEngine.")
    if chosen is None and in_deepspeed not in (stock.PipelineEngine, stock.DualPipeVEngine):
        if inspect.isclass(in_deepspeed) and issubclass(in_deepspeed, ours):
            chosen = in_deepspeed
        else:
            warn(f"zero_ext builds its own engine, and not {in_deepspeed!r}, which replaces DeepSpeed's. {_REMEDY}")
    if chosen in (None, ours):
        return v_shaped or ours
    return type(chosen.__name__, (chosen, v_shaped), {}) if v_shaped and not issubclass(chosen, v_shaped) else chosen
