"""Saves, loads and exports DeepSpeed's checkpoints by parameter name, for any engine.

``saved/`` reads a checkpoint, ``view`` and ``masters`` describe the engine, and ``load`` matches the two.
"""

import importlib
import importlib.util
from typing import Any


def __getattr__(name: str) -> Any:
    """After ``import zero_ext as deepspeed`` this package stands where ``deepspeed.checkpoint`` did."""
    if name.startswith("__") or importlib.util.find_spec(f"{__name__}.{name}"):
        raise AttributeError(name)
    return getattr(importlib.import_module("deepspeed.checkpoint"), name)
