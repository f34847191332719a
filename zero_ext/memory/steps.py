"""Tells an observer about one engine's optimizer steps, errors and end.

The methods are replaced on the instance, so the class and all other engines stay as they are.
"""

from collections.abc import Callable
from typing import Any, Protocol

from zero_ext.engine_view import Engine
from zero_ext.patching import patches_of

# The one method that every engine calls once per optimizer step, on overflow too.
# Plain engines call step() for each micro-batch, and pipelines never call it.
_OPTIMIZER_STEP = "_take_model_step"
_ENTRY_POINTS = ("forward", "backward", "step")
_PIPELINE_ENTRY_POINTS = ("train_batch", "eval_batch")
_OBSERVER = "_zero_ext_observer"


class Observer(Protocol):
    """It must not keep the engine that it is handed."""

    def used(self) -> None: ...

    def stepped(self, engine: Engine) -> None: ...

    def failed(self, engine: Engine, error: BaseException) -> None: ...

    def destroyed(self, engine: Engine) -> None: ...


def observe(engine: Engine, observer: Observer) -> None:
    patches = patches_of(engine)

    def optimizer_step(stock: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        result = stock(*args, **kwargs)
        observer.stepped(engine)
        return result

    def destroy(stock: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        patches.undo()  # each patch is a cycle through the engine, and a destroyed engine must need no collector
        observer.destroyed(engine)
        return stock(*args, **kwargs)

    patches.wrap(engine, _OPTIMIZER_STEP, optimizer_step)
    patches.wrap(engine, "destroy", destroy)
    _observe_calls(engine, observer)


def _observe_calls(engine: Engine, observer: Observer) -> None:
    def entry_point(stock: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        observer.used()
        try:
            return stock(*args, **kwargs)
        except BaseException as error:
            observer.failed(engine, error)
            raise

    # Our own pipeline engine reports its errors itself, and a wrapper would hold its data for the whole step.
    for name in (*_ENTRY_POINTS, *(name for name in _PIPELINE_ENTRY_POINTS if _is_stock(engine, name))):
        patches_of(engine).wrap(engine, name, entry_point)
    vars(engine)[_OBSERVER] = observer


def observer_of(engine: Engine) -> Any:
    return vars(engine).get(_OBSERVER)


def _is_stock(engine: Engine, name: str) -> bool:
    return getattr(getattr(type(engine), name, None), "__module__", "").startswith("deepspeed.")
