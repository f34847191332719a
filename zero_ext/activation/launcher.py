"""Makes the ``deepspeed`` launcher pass the ZERO_EXT variable to every node. ``accelerate launch`` goes through it."""

import os
from collections.abc import Callable
from typing import Any

from zero_ext.config.source import VARIABLE, shell_safe
from zero_ext.patching import Patches


def forward_variable(patches: Patches) -> None:
    from deepspeed.launcher.multinode_runner import MultiNodeRunner

    patches.wrap(MultiNodeRunner, "__init__", _start_with_variable)
    patches.wrap(MultiNodeRunner, "add_export", _export)


def _start_with_variable(stock: Callable[..., None], runner: Any, /, *args: Any, **kwargs: Any) -> None:
    stock(runner, *args, **kwargs)
    if value := os.getenv(VARIABLE):
        runner.add_export(VARIABLE, value)


def _export(stock: Callable[..., None], runner: Any, key: str, var: str) -> None:
    """Every runner garbles the quotes or commas of JSON.

    The environment wins over ``.deepspeed_env``, in which Accelerate leaves the values of earlier launches.
    """
    stock(runner, key, shell_safe(os.getenv(VARIABLE) or var) if key.strip() == VARIABLE else var)
