"""DeepSpeed's MoE layers in a pipeline, where only some stages may have them."""

from typing import Any

import torch
import torch.distributed as dist
from deepspeed.moe.layer import MoE
from deepspeed.utils import groups

from zero_ext.comm import accelerator_device


def survey_experts(module: Any) -> tuple[list[int], bool]:
    """The expert-parallel sizes in the whole model, and whether some stage lacks one of them."""
    present = torch.zeros(dist.get_world_size() + 1, dtype=torch.int64)
    present[[min(layer.ep_size, len(present) - 1) for layer in module.modules() if isinstance(layer, MoE)]] = 1
    present, group = present.to(accelerator_device()), module.mpu().get_model_parallel_group()
    dist.all_reduce(present, group=group)
    holders = {size: count for size, count in enumerate(present.tolist()) if count}
    return list(holders), any(count < group.size() for count in holders.values())


def create_expert_groups(module: Any, sizes: list[int], config: Any) -> None:
    """All ranks must take part in making a group, but in stock only those that hold an expert do."""
    groups.mpu = module.mpu()
    for size in sizes:
        groups._create_expert_and_data_parallel(
            size, use_data_before_expert_parallel_=config.use_data_before_expert_parallel_
        )
