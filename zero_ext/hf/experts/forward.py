"""The forward pass of a layer's experts, for stacks that are packed or have adapters."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import nn

from zero_ext import quantized
from zero_ext.expert_stacks import Stack
from zero_ext.hf.experts.products import Groups, LowRank, grouped, low_rank_product, packed_product

Adapters = Mapping[str, Sequence[LowRank]]  # by the name of the stack
_DECORATOR = "transformers.integrations.moe"


def follows_interface(module: nn.Module) -> bool:
    """Whether Transformers may run the module by any of its implementations for experts, and so by this one too."""
    namespace = getattr(type(module).forward, "__globals__", {})
    return namespace.get("__name__") == _DECORATOR and not vars(module).get("_is_expert_parallel")


def stack_names(module: Any) -> tuple[str, str]:
    return "gate_up_proj" if module.has_gate else "up_proj", "down_proj"


def experts_forward(
    module: Any,
    hidden_states: torch.Tensor,
    top_k_index: torch.Tensor,
    top_k_weights: torch.Tensor,
    adapters: Adapters | None = None,
) -> torch.Tensor:
    """Each token gives one row to each of its experts."""
    tokens, top_k = top_k_index.shape
    expert_of_row, order = top_k_index.reshape(-1).sort(stable=True)
    numbers = torch.arange(module.num_experts, dtype=expert_of_row.dtype, device=order.device)
    groups = Groups(torch.searchsorted(expert_of_row, numbers, right=True, out_int32=True))

    def project(rows: torch.Tensor, name: str) -> torch.Tensor:
        weight = getattr(module, name)
        if quantized.is_packed(weight):
            rows = rows.to(_compute_dtype(module, rows.device))
            result = packed_product(rows, Stack(module, name), module.is_transposed, groups)
        else:
            rows = rows.to(weight.dtype)
            result = grouped(rows, weight if module.is_transposed else weight.mT, groups.ends)
        for adapter in (adapters or {}).get(name, ()):
            result = result + low_rank_product(rows, adapter, groups)
        if module.has_bias:
            result = result + getattr(module, f"{name}_bias")[expert_of_row].to(result.dtype)
        return result

    up, down = stack_names(module)
    rows = project(hidden_states[order // top_k], up)
    rows = module._apply_gate(rows) if module.has_gate else module.act_fn(rows)
    rows = project(rows, down)
    if hasattr(module, "_apply_post_expert_norm") and module.has_post_expert_norm:
        rows = module._apply_post_expert_norm(rows, expert_of_row)
    by_token = rows[order.argsort()].unflatten(0, (tokens, top_k))
    return (by_token * top_k_weights.unsqueeze(-1)).sum(1).to(hidden_states.dtype)


def _compute_dtype(module: Any, device: torch.device) -> torch.dtype:
    """As in a linear layer of bitsandbytes."""
    return torch.get_autocast_dtype(device.type) if torch.is_autocast_enabled(device.type) else module.compute_dtype
