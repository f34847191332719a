"""Notices parameters that were frozen when ZeRO took over the optimizer, and have been unfrozen since.

ZeRO makes shards, master weights and gradient hooks only for what is trainable at ``initialize``. Any other parameter
would get a gradient that is never reduced, and no update.
"""

from collections.abc import Callable
from typing import Any

from deepspeed.runtime.base_optimizer import ZeROOptimizer

from zero_ext.engine_view import Engine
from zero_ext.errors import ZeroExtError
from zero_ext.patching import patches_of


class FrozenParameters:
    """Make it straight after the engine's optimizer. It finds nothing to watch without ZeRO."""

    def __init__(self, engine: Engine) -> None:
        named = engine.module.named_parameters() if isinstance(engine.optimizer, ZeROOptimizer) else ()
        self.frozen = [(name, parameter) for name, parameter in named if not parameter.requires_grad]

    def problem(self) -> str | None:
        """Why the engine must not train now, if there is a reason. It involves no other rank."""
        if not (names := [name for name, parameter in self.frozen if parameter.requires_grad]):
            return None
        which = f"{names[0]} and {len(names) - 1} more parameters were" if names[1:] else f"{names[0]} was"
        return (
            f"{which} frozen at initialize and unfrozen later, so ZeRO would never update them. No weight has changed. "
            "Freeze them again, or build a new engine. To start training some parameters late, leave them trainable "
            "at initialize, in a parameter group whose learning rate is 0 until then."
        )


def refuse_unfreezing(engine: Engine) -> None:
    """Make a backward pass or an optimizer step of ``engine`` raise while there is a problem."""
    watched = FrozenParameters(engine)

    def checked(stock: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        if problem := watched.problem():
            raise ZeroExtError(problem)
        return stock(*args, **kwargs)

    for name in ("backward", "step", "train_batch") if watched.frozen else ():
        if hasattr(type(engine), name):
            patches_of(engine).wrap(engine, name, checked)
