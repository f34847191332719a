"""Two places where Accelerate and TRL go by the config's ZeRO stage, and must treat a ring's engine differently."""

import sys
from collections.abc import Callable
from typing import Any

from zero_ext.hf.ring.engine import RingEngine
from zero_ext.patching import Patches


def adapt(patches: Patches) -> None:
    if accelerate := sys.modules.get("accelerate"):
        patches.wrap(accelerate.Accelerator, "get_state_dict", _state_dict)
    if (trl := sys.modules.get("trl.models.utils")) and hasattr(trl, "_unwrap_model_for_generation"):
        patches.wrap(trl, "_unwrap_model_for_generation", _unwrapped)


def _state_dict(stock: Callable[..., Any], accelerator: Any, /, model: Any, *args: Any, **kwargs: Any) -> Any:
    """All the weights on rank 0, as under ZeRO-3."""
    if not isinstance(model, RingEngine):
        return stock(accelerator, model, *args, **kwargs)
    return model._zero3_consolidated_16bit_state_dict()


def _unwrapped(stock: Callable[..., Any], /, model: Any, *args: Any, **kwargs: Any) -> Any:
    """The ring generates where the layers lie, so nothing is gathered."""
    if isinstance(model, RingEngine):
        kwargs["gather_deepspeed3_params"] = False
    return stock(model, *args, **kwargs)
