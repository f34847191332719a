"""A copy of a model that runs real kernels in almost no memory, since all its matrices lie in one buffer."""

import copy
import functools
import inspect
import types
from typing import Any

import numpy
import torch
from torch import nn

from zero_ext import quantized
from zero_ext.hf.deferred import Deferred

_RANDOM_ELEMENTS = 2**20
_STEP, _OFFSETS = 64, 61  # elements between the starts of two matrices, which keeps them aligned and different


class _Unquantized(nn.Linear):
    """Takes the place of a quantized layer, and like that takes inputs of any dtype."""

    def forward(self, inputs: torch.Tensor) -> torch.Tensor:
        product = nn.functional.linear(inputs.to(self.weight.dtype), self.weight)
        return (product if self.bias is None else product + self.bias).to(inputs.dtype)


def scratch_copy(model: nn.Module, device: torch.device, dtype: torch.dtype | None) -> Any:
    """The model's own weights may be on the meta device. Its state is left alone, whatever the copy does."""
    generator = torch.Generator().manual_seed(0)
    noise = 0.03 * torch.randn(_RANDOM_ELEMENTS, generator=generator, device="cpu")
    forms = {
        weight: (weight.shape, dtype or weight.dtype)
        for weight in model.parameters()
        if type(weight) in (nn.Parameter, Deferred) and weight.is_floating_point()
    }
    packed, usual = quantized.layers_of(model).values(), next((kind for _, kind in forms.values()), torch.float32)
    forms |= {layer.weight: (quantized.shape_of(layer), usual) for layer in packed}
    largest = max((shape.numel() for shape, _ in forms.values()), default=0) + _STEP * _OFFSETS
    buffers = {kind: _filled(largest, kind, device, noise) for kind in {kind for _, kind in forms.values()}}
    shared: dict[int, Any] = {id(weight): weight for weight in model.parameters()}
    for number, (weight, (shape, kind)) in enumerate(forms.items()):
        data = buffers[kind][number % _OFFSETS * _STEP :][: shape.numel()].view(shape)
        # Vectors are mostly the scales of norms. Small ones would hide what the layers add.
        shared[id(weight)] = twin = nn.Parameter(data + 1 if len(shape) < 2 else data.data, weight.requires_grad)
        vars(twin).update({} if quantized.is_packed(weight) else vars(weight))
    scales = (vars(layer).get(name) for layer in packed for name in ("quant_state", "state"))
    shared |= {id(state): None for state in scales if state is not None}
    for module in model.modules():
        for buffer in module.buffers(recurse=False):
            data = torch.zeros_like(buffer, device=device) if buffer.is_meta else buffer.detach()
            shared[id(buffer)] = data.to(device, dtype if buffer.is_floating_point() else None, copy=True)
        for value in vars(module).values():
            if isinstance(value, torch.Tensor) and not value.is_leaf:
                shared[id(value)] = value.detach().clone()
        for hook in (*module._forward_pre_hooks.values(), *module._forward_hooks.values()):
            if inspect.ismethod(hook) and not isinstance(hook.__self__, nn.Module):
                shared[id(hook)] = hook
    twin_model = copy.deepcopy(model, shared)
    for layer in filter(quantized.is_layer, packed):  # experts go by whether their weights are packed
        shared[id(layer)].__class__ = _Unquantized
    for module in twin_model.modules():
        if vars(module).get("gradient_checkpointing"):
            module.gradient_checkpointing = False  # type: ignore[assignment]
        if "forward" in vars(module):
            module.forward = _pointed_at_copies(module.forward, shared)
    return twin_model


def _pointed_at_copies(value: Any, copies: dict[int, Any]) -> Any:
    """``deepcopy`` shares functions, so a library's wrapper around ``forward`` would still call the real model."""
    if id(value) in copies and not isinstance(value, (types.MethodType, functools.partial)):
        return copies[id(value)]
    again = functools.partial(_pointed_at_copies, copies=copies)
    if isinstance(value, types.MethodType):
        return types.MethodType(again(value.__func__), again(value.__self__))
    if isinstance(value, functools.partial):
        return type(value)(again(value.func), *map(again, value.args), **value.keywords)
    if not isinstance(value, types.FunctionType) or not value.__closure__:
        return value
    cells = tuple(types.CellType() for _ in value.__closure__)
    function = copies[id(value)] = types.FunctionType(
        value.__code__, value.__globals__, None, value.__defaults__, cells
    )
    function.__kwdefaults__ = value.__kwdefaults__
    vars(function).update(vars(value))
    for cell, original in zip(cells, value.__closure__, strict=True):
        if original != types.CellType():  # a cell is empty until its variable is assigned
            cell.cell_contents = again(original.cell_contents)
    return function


def _filled(size: int, dtype: torch.dtype, device: torch.device, noise: torch.Tensor) -> torch.Tensor:
    if device.type == "cpu":  # NumPy's zeros take no memory until they are written to
        buffer = torch.from_numpy(numpy.zeros(size * dtype.itemsize, numpy.uint8)).view(dtype)
    else:
        buffer = torch.zeros(size, dtype=dtype, device=device)
    buffer[: len(noise)] = noise[:size]
    return buffer


def text_batch(base: Any, length: int, device: torch.device, token_types: bool) -> dict[str, torch.Tensor]:
    """Two rows of plain tokens, one of them padded."""
    vocabulary = getattr(base.config.get_text_config(), "vocab_size", None) or 64
    ids = (torch.arange(2 * length, device=device).view(2, length) * 7 + length) % max(min(vocabulary, 64) - 3, 1) + 3
    mask = torch.ones_like(ids)
    mask[1, -2:] = 0
    batch = {"input_ids": ids, "attention_mask": mask, "labels": ids.clone()}
    return {**batch, "token_type_ids": torch.zeros_like(ids)} if token_types else batch
