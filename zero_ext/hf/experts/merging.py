"""The weights of packed experts as a saved model has them: dequantized, and with the active adapters added."""

from collections.abc import Iterator
from typing import Any

import torch

from zero_ext import quantized
from zero_ext.expert_stacks import Stack
from zero_ext.hf.experts.lora import factors_of


def adapter_weights(layer: Any, name: str) -> Iterator[torch.Tensor]:
    """``layer`` is the experts, or the outermost of PEFT's wrappers around them. ``name`` is one of their weights."""
    for wrapper, adapter in _unmerged(layer, name):
        yield wrapper.lora_A[adapter].weight
        yield wrapper.lora_B[adapter].weight


def merged(layer: Any, name: str, weight: torch.Tensor, dtype: torch.dtype) -> list[torch.Tensor]:
    """The sum is taken in fp32, a few experts at a time."""
    active = list(_unmerged(layer, name))
    if not quantized.is_packed(weight):
        deltas = (wrapper.get_delta_weight(adapter) for wrapper, adapter in active)
        return [sum(deltas, weight.detach().clone()).to(dtype)]
    experts = layer.get_base_layer() if hasattr(layer, "get_base_layer") else layer
    stack = Stack(experts, name)
    adapters = [factors_of(wrapper, adapter) for wrapper, adapter in active]
    result = torch.empty(stack.shape, dtype=dtype, device=weight.device)
    for start, stop, values in stack.unpacked(range(stack.shape[0]), torch.float32):
        matrices = values if experts.is_transposed else values.mT
        for first, second, scale in adapters:
            matrices.baddbmm_(first[start:stop].to(values), second[start:stop].to(values), alpha=scale)
        result[start:stop] = values
        del values, matrices
    return [result]


def _unmerged(layer: Any, name: str) -> Iterator[tuple[Any, str]]:
    while hasattr(layer, "base_layer"):
        if layer.parameter_name == name:
            active = (adapter for adapter in layer.active_adapters if adapter in layer.lora_A)
            yield from ((layer, adapter) for adapter in active if adapter not in layer.merged_adapters)
        layer = layer.base_layer
