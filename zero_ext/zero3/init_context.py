"""What activation needs to know of a ``zero.Init`` context."""

from collections.abc import Callable
from typing import Any

import torch.distributed as dist
from deepspeed.runtime.zero import partition_parameters


def sharding_ranks(context: Any) -> list[int]:
    return dist.get_process_group_ranks(context.ds_process_group or dist.group.WORLD)


def after_first_sharding(context: Any, action: Callable[[], None]) -> None:
    """Run ``action`` once the context has sharded a parameter, for which all of its ranks must have met."""
    if context.module is not None:
        action()
        return

    def shard_and_act(parameter: Any) -> None:
        del context._zero_init_param
        context._zero_init_param(parameter)
        action()

    if hasattr(partition_parameters.Init, "_zero_init_param"):
        context._zero_init_param = shard_and_act
