"""The linear layers of bitsandbytes, in 4 or 8 bits, and stacks of experts in 4 bits.

The weight of either is *packed*, and has *scales* beside it.
A pipeline keeps these weights from DeepSpeed, which would cast or shard the packed bytes and leave the scales behind.
"""

import functools
import re
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from types import SimpleNamespace
from typing import Any

import torch
from torch import nn

from zero_ext.errors import warn
from zero_ext.expert_stacks import PackedExperts, Stack

ROUNDS_EXPERTS = (
    "the checkpoint's experts are not quantized, so they are rounded to this model's four bits. To go on "
    'exactly, load the model with llm_int8_skip_modules=["experts", "lm_head"].'
)
_KEYS_OF_8_BITS = ("SCB", "weight_format")
_KEY_OF_4_BITS = re.compile(r"\.((nested_)?(absmax|quant_map)|quant_state\.bitsandbytes__\w+)$")


def is_packed(weight: Any) -> bool:
    """Also for one that another rank holds."""
    return isinstance(weight, nn.Parameter) and ("quant_state" in vars(weight) or "SCB" in vars(weight))


def is_layer(module: nn.Module) -> bool:
    return isinstance(module, nn.Linear) and is_packed(module._parameters.get("weight"))


def is_supported(module: nn.Module) -> bool:
    """Whether the module's own packed weights, if it has any, are frozen and of a kind that this file knows."""
    packed = list(filter(is_packed, module.parameters(recurse=False)))
    is_known = is_layer(module) or isinstance(module, PackedExperts)
    return not packed or (is_known and not any(weight.requires_grad for weight in packed))


@functools.cache
def class_with(base: Any, kind: Any) -> type:
    """A subclass of ``base`` that PEFT and Transformers take for a weight of this ``kind``, by its name or its type."""
    original = original_class(kind)
    return type(original.__name__, (base, original), {})


def original_class(kind: type) -> type:
    return next(each for each in kind.__mro__ if each.__module__.startswith("bitsandbytes"))


def layers_of(model: nn.Module) -> dict[str, Any]:
    """Each has one packed ``weight``. A linear layer stands under its own name, and a ``Stack`` under its weight's."""
    layers: dict[str, Any] = {}
    for path, module in model.named_modules() if "bitsandbytes" in sys.modules else ():
        if is_layer(module):
            layers[path] = module
        elif isinstance(module, PackedExperts):
            layers.update({f"{path}.{stack.name}".lstrip("."): stack for stack in module.stacks()})
    return layers


def shape_of(layer: Any) -> torch.Size:
    """Of the weight before it was packed."""
    return layer.shape if isinstance(layer, Stack) else torch.Size((layer.out_features, layer.in_features))


def has_4_bits(layer: Any) -> bool:
    return "quant_state" in vars(layer.weight)


def mixes_tokens(module: Any) -> bool:
    """LLM.int8 takes a feature out of 8 bits for all tokens if one token has an outlier there."""
    return is_layer(module) and not has_4_bits(module) and module.state.threshold > 0


def scales_of(weight: Any) -> list[torch.Tensor]:
    """With the tables that go with them. A weight that is not packed has none."""
    found = [vars(weight).get("SCB")]
    if (state := vars(weight).get("quant_state")) is not None:
        found = [state.absmax, state.code]
        found += [state.offset, state.state2.absmax, state.state2.code] if state.nested else []
    return [tensor for tensor in found if tensor is not None]


def scales_in(saved: dict[str, Any], weight: Any) -> list[torch.Tensor] | None:
    """``scales_of`` for the scales' entries in a ``state_dict``. None if they are of another type than the weight's."""
    if (own := vars(weight).get("quant_state")) is None:
        return [value for key, value in saved.items() if key.endswith(".SCB")]
    state = type(own).from_dict(dict(saved), torch.device("cpu"))
    is_alike = (state.quant_type, state.blocksize) == (own.quant_type, own.blocksize)
    return scales_of(SimpleNamespace(quant_state=state)) if is_alike else None


def tensors_of(model: nn.Module) -> list[torch.Tensor]:
    """The packed weights and scales that this rank holds."""
    weights = (layer.weight for layer in layers_of(model).values() if not layer.weight.is_meta)
    return [tensor for weight in weights for tensor in (weight, *scales_of(weight))]


def place(layer: Any, device: torch.device) -> None:
    weight = layer.weight
    if isinstance(layer, Stack):
        weight.data = weight.to(device).data
        return
    layer.state_dict()  # which undoes the repacking for CPU inference
    weight.data = weight.to(device).data
    if has_4_bits(layer):
        # An evaluation would repack the weight for a kernel that has no gradient.
        layer.support_avx512bf16_for_cpu = False
        return
    weight.SCB = layer.state.SCB = _row_scales(layer).to(device)
    weight.CB, layer.state.CB = None, weight.data
    let_go_of_inputs(layer)


def let_go_of_inputs(layer: Any) -> None:
    """For an 8-bit layer."""
    if _let_go_of_input not in layer._forward_hooks.values():
        layer.register_forward_hook(_let_go_of_input)


def _row_scales(layer: Any) -> torch.Tensor:
    """An 8-bit layer takes them from its weight in its first call."""
    return layer.state.SCB if layer.weight.SCB is None else layer.weight.SCB


def _let_go_of_input(layer: Any, inputs: Any, output: torch.Tensor) -> None:
    """The backward pass of a frozen layer never reads it, and no recomputation could free it from where it is kept."""
    kept = getattr(output.grad_fn, "__dict__", {})
    kept.update({name: empty for name, empty in (("A", None), ("tensors", (None,) * 3)) if name in kept})


def set_quant_state(layer: Any, state: Any) -> None:
    """A linear layer refers to its weight's scales too."""
    layer.weight.quant_state = state
    if not isinstance(layer, Stack):
        layer.quant_state = state


def drop_scales(layer: Any) -> None:
    """For a layer whose weight another rank holds."""
    if has_4_bits(layer):
        set_quant_state(layer, None)
    else:
        layer.weight.CB = layer.weight.SCB = layer.state.CB = layer.state.SCB = None


def dequantized(layer: Any) -> torch.Tensor:
    from bitsandbytes import functional

    if has_4_bits(layer):
        layer.state_dict()
        return functional.dequantize_4bit(layer.weight.data, layer.weight.quant_state)
    return functional.int8_vectorwise_dequant(layer.weight.data, _row_scales(layer))


def state_of(model: nn.Module) -> dict[str, Any]:
    """The entries of a ``state_dict`` for the packed weights that this rank holds, and for their scales."""
    state: dict[str, Any] = {}
    for name, layer in layers_of(model).items():
        if layer.weight.is_meta:
            continue
        if isinstance(layer, Stack):
            state.update({name: layer.weight, **layer.scale_entries(name)})
        else:
            state.update(layer.state_dict(prefix=f"{name}.", keep_vars=True))
            state.pop(f"{name}.bias", None)
    return state


def weight_name(key: str) -> str:
    """For a scale's key in a ``state_dict``, that of its weight. Any other key stays as it is."""
    if ".weight." in key:
        return f"{key.rpartition('.weight.')[0]}.weight"
    layer, _, last = key.rpartition(".")
    return f"{layer}.weight" if last in _KEYS_OF_8_BITS else _KEY_OF_4_BITS.sub("", key)


def packs_on_loading(weight: Any, saved: Any) -> bool:
    """Whether ``saved`` is a stack of experts in 16 or 32 bits, which a checkpoint may hold for a packed one."""
    state = vars(weight).get("quant_state")
    return state is not None and len(state.shape) == 3 and torch.is_tensor(saved) and saved.shape == state.shape


def without(state: dict[str, Any], names: set[str]) -> dict[str, Any]:
    """Takes these entries out of a ``state_dict``, and the scales of those that are packed."""
    packed = {name for name in names if is_packed(state[name])}
    for key in [key for key in state if key in names or weight_name(key) in packed]:
        del state[key]
    return state


@contextmanager
def loading_scales(model: nn.Module) -> Iterator[None]:
    """Within the block, ``load_state_dict`` takes a weight's scales with it. A 4-bit layer would refuse its own."""
    with ExitStack() as hooks:
        for layer in layers_of(model).values():
            module = layer.module if isinstance(layer, Stack) else layer
            hooks.enter_context(module.register_load_state_dict_pre_hook(functools.partial(_load_scales, layer)))
        yield


def _load_scales(layer: Any, module: nn.Module, state: dict[str, Any], prefix: str, *_: Any) -> None:
    weight = layer.weight
    name = prefix + (layer.name if isinstance(layer, Stack) else "weight")
    saved = {key: state.pop(key) for key in list(state) if key != name == weight_name(key)}
    if packs_on_loading(weight, state.get(name)):
        warn(ROUNDS_EXPERTS)
        layer.assign(state[name])
        state[name] = weight.data
        return
    if not saved or name not in state or weight.is_meta:  # scales would not suit any other weight than their own
        return
    if has_4_bits(layer):
        module.state_dict()
        copies = {key: value.clone() for key, value in saved.items()}  # or they would keep their file mapped
        set_quant_state(layer, type(weight.quant_state).from_dict(copies, weight.device))
    else:
        _row_scales(layer).copy_(saved[f"{prefix}SCB"])
