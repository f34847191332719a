"""``deepspeed.zero`` with the plugin on. A name that is not defined here is DeepSpeed's."""

from typing import Any

import deepspeed

from zero_ext import activation
from zero_ext.gather import GatheredParameters, iter_gathered

__all__ = ["GatheredParameters", "Init", "iter_gathered"]


class Init(deepspeed.zero.Init):
    """``deepspeed.zero.Init``. A config that has no section gets the defaults."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        with activation.defaults_apply():
            super().__init__(*args, **kwargs)


def __getattr__(name: str) -> Any:
    if name.startswith("__"):
        raise AttributeError(name)
    return getattr(deepspeed.zero, name)
