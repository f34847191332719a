"""A *stack* is one weight of three dimensions that holds a matrix for each of a layer's experts. Here it has 4 bits.

Blocks run along the stack's memory and never span two experts. So any range of experts is packed or unpacked alone,
to the values that bitsandbytes gives for the whole stack.
"""

import copy
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

import torch
from torch import nn

# The most weights that are unpacked at once, unless one expert has more. In bf16 they take 64 MiB.
PIECE_ELEMENTS = 2**25


class Form(NamedTuple):
    """Of a stack before it was packed."""

    shape: torch.Size
    dtype: torch.dtype


class PackedExperts(nn.Module):
    """The base of a module of experts whose stacks named in ``forms`` are bitsandbytes' ``Params4bit``."""

    forms: dict[str, Form]
    compute_dtype: torch.dtype

    def stacks(self) -> list["Stack"]:
        """A copy of the module may have ordinary weights in their place."""
        return [Stack(self, name) for name in self.forms if "quant_state" in vars(self._parameters[name])]

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        super()._save_to_state_dict(destination, prefix, keep_vars)
        for stack in self.stacks():
            destination.update(stack.scale_entries(prefix + stack.name))


class Stack:
    """Names a packed stack. It holds no tensor, since an engine may move the weight and its scales between uses."""

    def __init__(self, module: PackedExperts, name: str) -> None:
        self.module = module
        self.name = name
        self.shape, self.dtype = module.forms[name]

    @property
    def weight(self) -> Any:
        return self.module._parameters[self.name]

    @weight.setter
    def weight(self, weight: nn.Parameter) -> None:
        self.module._parameters[self.name] = weight

    def scale_entries(self, key: str) -> dict[str, torch.Tensor]:
        """For a ``state_dict`` that has the weight under ``key``. A rank that does not hold it has none."""
        state = self.weight.quant_state
        if state is None or state.absmax.is_meta:
            return {}
        return {f"{key}.{name}": tensor for name, tensor in state.as_dict(packed=True).items()}

    def unpacked(self, experts: Iterable[int], dtype: torch.dtype) -> Iterator[tuple[int, int, torch.Tensor]]:
        """The start, stop and values of each piece. Let go of one before you ask for the next."""
        from bitsandbytes import functional

        state = self.weight.quant_state
        scales = state.absmax
        if state.nested:
            scales = functional.dequantize_blockwise(scales, state.state2) + state.offset
        scales = scales.view(self.shape[0], -1)
        packed = self.weight.data.view(torch.uint8).view(self.shape[0], -1)
        for start, stop in pieces(experts, self.shape):
            own = scales[start:stop].view(-1)
            blocks = torch.Size((len(own), state.blocksize))
            piece = functional.QuantState(own, blocks, state.code, state.blocksize, state.quant_type, dtype)
            codes = packed[start:stop].view(-1, 1)
            yield start, stop, functional.dequantize_4bit(codes, piece).view(-1, *self.shape[1:])

    def dequantized(self, dtype: torch.dtype) -> torch.Tensor:
        whole = torch.empty(self.shape, dtype=dtype, device=self.weight.device)
        for start, stop, values in self.unpacked(range(self.shape[0]), dtype):
            whole[start:stop] = values
        return whole

    def assign(self, values: torch.Tensor) -> None:
        """Quantize ``values`` into the memory that the weight and its scales have now."""
        weight = self.weight
        new = pack(lambda start, stop: values[start:stop], self.shape, weight, weight.device)
        weight.data.copy_(new.data)
        weight.quant_state.absmax.copy_(new.quant_state.absmax)
        if weight.quant_state.nested:
            weight.quant_state.offset.copy_(new.quant_state.offset)
            weight.quant_state.state2.absmax.copy_(new.quant_state.state2.absmax)


def pieces(experts: Iterable[int], shape: torch.Size) -> Iterator[tuple[int, int]]:
    """Ranges of neighbours among ``experts``, which are in ascending order."""
    most = max(PIECE_ELEMENTS // shape[1:].numel(), 1)
    start = stop = 0
    for expert in experts:
        if expert != stop or stop - start == most:
            if stop > start:
                yield start, stop
            start = expert
        stop = expert + 1
    if stop > start:
        yield start, stop


def pack(read: Callable[[int, int], torch.Tensor], shape: torch.Size, like: Any, device: torch.device) -> Any:
    """A stack that is quantized as the weight ``like`` is. ``read`` gives a range of its experts."""
    from bitsandbytes import functional
    from bitsandbytes.nn import Params4bit

    state = copy.copy(like.quant_state)
    per_expert = shape[1:].numel()
    packed = torch.empty(shape[0], per_expert // 2, dtype=torch.uint8, device=device)
    scales = torch.empty(shape[0], per_expert // state.blocksize, dtype=torch.float32, device=device)
    for start, stop in pieces(range(shape[0]), shape):
        values = read(start, stop).to(state.dtype).contiguous().to(device)
        codes, piece = functional.quantize_4bit(values, blocksize=state.blocksize, quant_type=state.quant_type)
        packed[start:stop] = codes.view(stop - start, -1)
        scales[start:stop] = piece.absmax.view(stop - start, -1)
        del values, codes
    state.shape = shape
    state.code = state.code.to(device)
    state.absmax = scales.view(-1)
    if state.nested:
        state.offset = state.absmax.mean()
        centred = state.absmax - state.offset
        state.absmax, state.state2 = functional.quantize_blockwise(centred, blocksize=state.state2.blocksize)
    return Params4bit(packed.view(-1).view(like.dtype).view(-1, 1), quant_state=state, bnb_quantized=True)
