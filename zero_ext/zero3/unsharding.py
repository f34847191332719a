"""A model that was built under ``zero.Init`` is sharded over all ranks. This makes its parameters plain ones again."""

from typing import Any

import torch
import torch.distributed as dist

from zero_ext.errors import ConfigError
from zero_ext.zero3.params import is_sharded
from zero_ext.zero3.storage import plain_shard


def check(weight: Any) -> None:
    if is_sharded(weight) and (plain_shard(weight) is None or getattr(weight, "_z3_optimizer", None)):
        raise ConfigError(
            "zero_ext.pipeline.stages cannot take weights that ZeRO-3 keeps on NVMe, quantized, or for another "
            "engine. Build the model with zero_ext.hf.from_pretrained."
        )


def take_whole(weight: Any, device: torch.device) -> torch.Tensor:
    """Collective. Returns the values, and leaves ``weight`` with no shard and none of ZeRO-3's attributes."""
    attributes = dict(vars(weight))
    vars(weight).clear()
    return whole_from(weight, attributes, device)


def whole_from(weight: Any, attributes: dict[str, Any], device: torch.device) -> torch.Tensor:
    """The same for attributes that have been taken off ``weight``. It gets back those that are the user's own."""
    shard = attributes["ds_tensor"].detach().to(device)
    group = attributes["ds_process_group"]
    shape = torch.Size(attributes["ds_shape"])
    vars(weight).update({name: value for name, value in attributes.items() if not _is_from_zero(name, value)})
    attributes.clear()  # its functions refer to each other, and would keep the shard for the collector
    whole = shard.new_empty(shard.numel() * dist.get_world_size(group))
    dist.all_gather(list(whole.view(-1, shard.numel())), shard, group)
    return whole[: shape.numel()].view(shape)


def _is_from_zero(name: str, value: object) -> bool:
    return name.lstrip("_").startswith(("ds_", "z3_", "nvme_", "is_external_param")) or callable(value)
