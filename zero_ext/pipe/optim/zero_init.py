"""Makes ``zero.Init`` shard a pipeline stage over its own replicas, and not over all ranks."""

import copy
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
import torch.distributed as dist
from deepspeed.runtime.pipe.module import PipelineModule
from deepspeed.runtime.zero import partition_parameters

from zero_ext.comm import accelerator_device
from zero_ext.patching import Patches
from zero_ext.pipe.stock import engine_dtype


def shard_stages_separately(patches: Patches) -> None:
    """Let a pipeline module be built under ``zero.Init``, whose group would span stages with different layers."""
    for wrapper in (_build, _count_layer_params, _synchronize_tied_weights):
        patches.wrap(PipelineModule, wrapper.__name__, wrapper)


@contextmanager
def _in_place_of_open_context(replacement: Any) -> Iterator[None]:
    partition_parameters.shutdown_init_context()
    if replacement:
        replacement.patch_init_and_builtins()
    try:
        yield
    finally:
        if replacement:
            replacement.unpatch_init_and_builtins()
        partition_parameters.restore_init_context()


def _build(stock: Callable[[Any], None], module: Any) -> None:
    if not partition_parameters.top_level_context:
        return stock(module)
    context, group = copy.copy(partition_parameters.top_level_context), module.mpu().get_data_parallel_group()
    vars(context).pop("_zero_init_param", None)  # activation's hook belongs to the original
    context.ds_process_group = group
    context.rank = context.rank_in_group = group.rank()
    context.dp_world_size = context.num_ranks_in_param_group = group.size()
    with _in_place_of_open_context(context):
        stock(module)


def _count_layer_params(stock: Callable[[Any], list[int]], module: Any) -> list[int]:
    """A sharded parameter has no elements, so layers are counted unsharded, one at a time."""
    with _in_place_of_open_context(None):
        return stock(module)


def _synchronize_tied_weights(stock: Callable[[Any], None], module: Any) -> None:
    pairs = module.get_tied_weights_and_groups()
    if not any(hasattr(weight, "ds_id") for weight, _ in pairs):
        return stock(module)
    for weight, group in pairs:
        weight.partition()
        shard = weight.ds_tensor.to(accelerator_device())
        dist.broadcast(shard, dist.get_global_rank(group, 0), group)
        weight.ds_tensor.copy_(shard)


def shard_from_host(module: Any, config: dict[str, Any], parsed: Any) -> None:
    """Collective over the stage's replicas. The engine would first move all the weights to the device."""
    device, grid = accelerator_device(), module.mpu()
    if parsed.zero_optimization_stage == 3 and any(weight.device.type != device.type for weight in module.parameters()):
        group, dtype = grid.get_data_parallel_group(), engine_dtype(parsed) or torch.float32
        partition_parameters.Init(module, group, config_dict_or_path=config, dtype=dtype, mpu=grid)


def sharded_beyond_stage(module: Any) -> bool:
    replicas = module.mpu().dp_group
    groups = {parameter.ds_process_group for parameter in module.parameters() if hasattr(parameter, "ds_id")}
    return any(dist.get_process_group_ranks(group or dist.group.WORLD) != replicas for group in groups)
