"""A model that was built under ``zero.Init`` is sharded over all ranks. Each stage takes its weights back whole."""

from collections.abc import Container
from typing import Any

import torch
import torch.distributed as dist

from zero_ext.errors import ConfigError
from zero_ext.tensors import become
from zero_ext.zero3.storage import plain_shard


class SetAsideShards:
    """Within the block the sharded parameters are plain ones on the meta device. An error puts them back."""

    def __init__(self, model: torch.nn.Module) -> None:
        self._sharded: list[Any] = [weight for weight in model.parameters() if hasattr(weight, "ds_id")]
        self._states: dict[torch.Tensor, tuple[torch.Tensor, dict[str, Any]]] = {}
        if any(plain_shard(weight) is None or getattr(weight, "_z3_optimizer", None) for weight in self._sharded):
            raise ConfigError(
                "zero_ext.pipeline.stages cannot take weights that ZeRO-3 keeps on NVMe, quantized, or for another "
                "engine. Build the model with zero_ext.hf.from_pretrained."
            )

    def __enter__(self) -> "SetAsideShards":
        for weight in self._sharded:
            other = torch.empty(weight.ds_shape, dtype=weight.dtype, device="meta")
            become(weight, other := torch.nn.Parameter(other, weight.requires_grad))
            self._states[weight] = other, dict(vars(weight))
            vars(weight).clear()
        return self

    def __exit__(self, *_: Any) -> None:
        while self._states:
            weight, (original, attributes) = self._states.popitem()
            become(weight, original)
            vars(weight).update(attributes)

    def gather(self, wanted: Container[torch.Tensor], device: torch.device, home: torch.device) -> None:
        """Collective. One parameter at a time, so a rank holds its own, at ``home``, and one more."""
        for weight in self._sharded:
            attributes = self._states.pop(weight)[1]
            shard, group = attributes["ds_tensor"].detach().to(device), attributes["ds_process_group"]
            vars(weight).update({name: value for name, value in attributes.items() if not _is_from_zero(name, value)})
            attributes.clear()  # its functions refer to each other, and would keep the shard for the collector
            whole = shard.new_empty(shard.numel() * dist.get_world_size(group))
            dist.all_gather(list(whole.view(-1, shard.numel())), shard, group)
            if weight in wanted:
                value = whole[: weight.numel()].view(weight.shape).to(home)
                become(weight, torch.nn.Parameter(value, weight.requires_grad))


def _is_from_zero(name: str, value: object) -> bool:
    """Whether ``zero.Init`` gave a parameter this attribute."""
    return name.lstrip("_").startswith(("ds_", "z3_", "nvme_", "is_external_param")) or callable(value)
