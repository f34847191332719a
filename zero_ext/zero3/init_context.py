"""What activation needs to know of a ``zero.Init`` context."""

import inspect
from collections.abc import Callable
from typing import Any

import torch.distributed as dist
from deepspeed.runtime.zero import partition_parameters
from deepspeed.runtime.zero.parameter_offload import DeepSpeedZeRoOffload

from zero_ext import comm
from zero_ext.patching import Patches


def sharding_ranks(context: Any) -> list[int]:
    return dist.get_process_group_ranks(context.ds_process_group or dist.group.WORLD)


def number_parameters_alike() -> None:
    """Collective. A pipeline's stages use up different numbers of ids, and ranks know a later model's by theirs."""
    init = partition_parameters.Init
    modules = inspect.signature(DeepSpeedZeRoOffload._register_deepspeed_module).parameters["count"].default
    modules[0], init.param_id = comm.world("initialize").max(modules[0], init.param_id)


def after_first_sharding(context: Any, action: Callable[[], None]) -> None:
    """Run ``action`` once the context has sharded a parameter, for which all of its ranks must have met."""
    if context.module is not None:
        action()
        return

    patches = Patches()

    def shard_and_act(stock: Callable[[Any], None], parameter: Any) -> None:
        patches.undo()
        stock(parameter)
        action()

    if hasattr(partition_parameters.Init, "_zero_init_param"):
        patches.wrap(context, "_zero_init_param", shard_and_act)
