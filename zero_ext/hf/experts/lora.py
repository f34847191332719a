"""PEFT's ``target_parameters`` by low-rank products. PEFT itself adds ``BA`` to a copy of the whole stack in each pass.

PEFT puts one ``ParamWrapper`` around the experts for each adapted weight. Here each wrapper hands its factors inwards
as an argument, so no module changes during a pass, and a recomputation finds all that it needs.
"""

import functools
import importlib.util
import sys
from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from zero_ext import quantized
from zero_ext.expert_stacks import PackedExperts, Stack
from zero_ext.hf.experts.forward import experts_forward, follows_interface, stack_names
from zero_ext.hf.experts.products import LowRank
from zero_ext.patching import Patches

# Any other implementation is a kernel that the script chose, or one that computes something else.
_REPLACEABLE = None, "eager", "grouped_mm", "batched_mm", "auto"
_DTYPES = torch.bfloat16, torch.float16, torch.float32, torch.float64


def adapt(model: nn.Module, patches: Patches) -> None:
    """Switch the low-rank products on for the experts that have adapters now. Packed experts always use them."""
    wrapper_class = getattr(sys.modules.get("peft.tuners.lora.layer"), "ParamWrapper", None)
    wrappers_of: dict[nn.Module, list[nn.Module]] = {}
    for module in model.modules() if wrapper_class else ():
        if type(module) is wrapper_class:
            wrappers_of.setdefault(_experts_in(module), []).append(module)
    for experts, wrappers in wrappers_of.items():
        if follows_interface(experts) and "forward" not in vars(experts):
            patches.wrap(experts, "forward", _experts_with_adapters)
            for wrapper in (wrapper for wrapper in wrappers if "forward" not in vars(wrapper)):
                patches.wrap(wrapper, "forward", _wrapper_of_plain_experts)


@functools.cache
def teach_peft_packed_stacks() -> None:
    """For good, since a script adds adapters long before there is an engine. Other weights are not affected."""
    if importlib.util.find_spec("peft") is None:
        return
    from peft.tuners.lora.layer import ParamWrapper

    patches = Patches()
    patches.wrap(ParamWrapper, "get_param", _with_unpacked_shape)
    patches.wrap(ParamWrapper, "forward", _wrapper_of_packed_experts)
    patches.wrap(ParamWrapper, "merge", _on_unpacked_stack)
    patches.wrap(ParamWrapper, "unmerge", _on_unpacked_stack)


def factors_of(wrapper: Any, adapter: str) -> LowRank:
    """Views of the adapter's two weights."""
    experts = wrapper.num_experts
    a = wrapper.lora_A[adapter].weight.unflatten(0, (experts, -1))
    b = wrapper.lora_B[adapter].weight.unflatten(1, (-1, experts)).permute(2, 0, 1)
    scale = wrapper.scaling[adapter]
    # Older releases of PEFT take every stack for a transposed one, so that it is B which meets the inputs.
    if getattr(wrapper, "_did_swap_in_out_features", False) == _experts_in(wrapper).is_transposed:
        return LowRank(b, a, scale)
    return LowRank(a.mT, b.mT, scale)


def _experts_in(wrapper: Any) -> Any:
    return wrapper.get_base_layer()


def _experts_with_adapters(stock: Any, /, *args: Any, **kwargs: Any) -> torch.Tensor:
    if not kwargs.get("adapters"):
        kwargs.pop("adapters", None)
        return stock(*args, **kwargs)
    return experts_forward(stock.__self__, *args, **kwargs)


def _wrapper_of_plain_experts(stock: Any, /, *args: Any, **kwargs: Any) -> torch.Tensor:
    wrapper = stock.__self__
    experts = _experts_in(wrapper)
    if experts.config._experts_implementation in _REPLACEABLE and wrapper.get_param().dtype in _DTYPES:
        return _hand_factors_in(stock, wrapper, *args, **kwargs)
    return stock(*args, **kwargs)


def _wrapper_of_packed_experts(stock: Callable[..., Any], wrapper: Any, /, *args: Any, **kwargs: Any) -> torch.Tensor:
    if isinstance(_experts_in(wrapper), PackedExperts):
        return _hand_factors_in(functools.partial(stock, wrapper), wrapper, *args, **kwargs)
    return stock(wrapper, *args, **kwargs)


def _hand_factors_in(stock: Callable[..., Any], wrapper: Any, /, *args: Any, **kwargs: Any) -> torch.Tensor:
    name = wrapper.parameter_name
    is_stack = name in stack_names(_experts_in(wrapper)) and wrapper.num_experts > 1
    if not is_stack or wrapper.disable_adapters or wrapper.merged or kwargs.get("adapter_names") is not None:
        return stock(*args, **kwargs)
    kwargs.pop("adapter_names", None)
    adapters = dict(kwargs.pop("adapters", {}))
    own = [factors_of(wrapper, adapter) for adapter in wrapper.active_adapters if adapter in wrapper.lora_A]
    if own:
        adapters[name] = [*adapters.get(name, ()), *own]
    return wrapper.base_layer(*args, adapters=adapters, **kwargs)


def _packed_stack(wrapper: Any) -> Stack | None:
    experts = _experts_in(wrapper)
    if isinstance(experts, PackedExperts) and quantized.is_packed(experts._parameters.get(wrapper.parameter_name)):
        return Stack(experts, wrapper.parameter_name)
    return None


def _with_unpacked_shape(stock: Callable[..., Any], wrapper: Any) -> torch.Tensor:
    """PEFT asks this tensor only for its shape, dtype and device."""
    stack = _packed_stack(wrapper)
    if stack is None:
        return stock(wrapper)
    return torch.empty((), dtype=stack.dtype, device=stack.weight.device).expand(stack.shape)


def _on_unpacked_stack(stock: Callable[..., Any], wrapper: Any, /, *args: Any, **kwargs: Any) -> None:
    """The sum is quantized again, as PEFT does it for a linear layer."""
    stack = _packed_stack(wrapper)
    if stack is None:
        return stock(wrapper, *args, **kwargs)
    packed = stack.weight
    merged_before = list(wrapper.merged_adapters)
    stack.weight = whole = nn.Parameter(stack.dequantized(stack.dtype), requires_grad=False)
    try:
        stock(wrapper, *args, **kwargs)
    finally:
        stack.weight = packed
        if wrapper.merged_adapters != merged_before:
            stack.assign(whole.data)
