"""Runs the parts of a layer that treat each token by itself, such as the MLP and the norms, a few tokens at a time."""

import functools
import math
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from typing import Any

import torch
from torch import nn

from zero_ext import quantized
from zero_ext.budget.recompute import TensorTemplate
from zero_ext.budget.switches import as_switched_now
from zero_ext.budget.tiling.tiles import in_tiles
from zero_ext.budget.tiling.trial import try_tiles
from zero_ext.patching import overridden

# An untiled part holds what it has saved, and up to half as much again in gradients.
PEAK_OVER_SAVED = 1.5
_MOST_TILES = 16
_FEWEST_TOKENS = 128, 1024  # a tile has as many tokens as the layer is wide, within these bounds
_LOGIT_ROWS = 32, 1024  # the fewest and the most in a tile of the chunked loss
_HOOKS = ("_forward_pre_hooks", "_forward_hooks", "_backward_pre_hooks", "_backward_hooks")


def tokens_per_tile(tokens: int, width: int) -> int:
    """Each tile reads all the weights and adds to all their gradients, so small ones would be slow."""
    return math.ceil(tokens / min(max(tokens // _fewest_tokens(width), 1), _MOST_TILES))


def _fewest_tokens(width: int) -> int:
    return min(max(width, _FEWEST_TOKENS[0]), _FEWEST_TOKENS[1])


def logit_rows_per_tile(tokens: int, width: int) -> int:
    """A tile of logits is a quarter of the head's size. With fewer rows, the products would wait for memory."""
    return min(max(width // 4, _LOGIT_ROWS[0]), _LOGIT_ROWS[1], max(tokens, 1))


class Tiling:
    """``spared`` is the bytes that the last layer would have saved on top, had it run whole."""

    def __init__(self) -> None:
        self._verdicts: dict[Any, float | None] = {}
        self.spared = 0.0

    def around(self, layer: nn.Module, function: Callable[..., Any]) -> Callable[..., Any]:
        """``function`` calls ``layer``. If it is called again, to recompute the layer, it tiles the same parts."""
        is_watched = functools.cache(_is_watched)

        def with_tiles(*args: Any, **kwargs: Any) -> Any:
            self.spared = 0
            with ExitStack() as stack:
                for part in dict.fromkeys(_parts_of(layer)):
                    forward = functools.partial(self._call_part, part, part.forward, is_watched)
                    stack.enter_context(overridden(part, forward=forward))
                return function(*args, **kwargs)

        return with_tiles

    def _call_part(self, part: nn.Module, forward: Any, is_watched: Any, /, *args: Any, **kwargs: Any) -> Any:
        template, inputs = TensorTemplate.of((args, kwargs))
        if not (torch.is_grad_enabled() and _are_tokens(inputs) and template.is_plain):
            return forward(*args, **kwargs)
        tokens = inputs[0].shape[:-1].numel()
        if (size := tokens_per_tile(tokens, inputs[0].shape[-1])) == tokens or is_watched(part):
            return forward(*args, **kwargs)
        forms = tuple((tensor.dim(), tensor.shape[-1], tensor.dtype, tensor.requires_grad) for tensor in inputs)
        switches = *(each.training for each in part.modules()), *(each.requires_grad for each in part.parameters())
        if (key := (part, forms, switches, template.constants)) not in self._verdicts:
            call = functools.partial(_call_filled, forward, template)
            self._verdicts[key] = try_tiles(part, call, inputs, _fewest_tokens(inputs[0].shape[-1]))
        if (per_token := self._verdicts[key]) is None:
            return forward(*args, **kwargs)
        self.spared += per_token * tokens
        return in_tiles(functools.partial(_call_filled, as_switched_now(part, forward), template), inputs, size)


def _call_filled(forward: Callable[..., Any], template: TensorTemplate, *inputs: torch.Tensor) -> Any:
    args, kwargs = template.filled(inputs)
    return forward(*args, **kwargs)


def _parts_of(layer: nn.Module) -> Iterator[nn.Module]:
    for child in layer.children():
        if type(child).forward is nn.Module.forward:  # a container
            yield from _parts_of(child)
        elif not any(map(quantized.mixes_tokens, child.modules())):
            yield child


def _are_tokens(inputs: list[torch.Tensor]) -> bool:
    """Each has a vector for every token."""
    return bool(inputs) and all(
        type(tensor) is torch.Tensor
        and tensor.is_floating_point()
        and tensor.layout is torch.strided
        and tensor.is_contiguous()
        and tensor.dim() in (2, 3)
        and tensor.numel()
        and tensor.shape[:-1] == inputs[0].shape[:-1]
        for tensor in inputs
    )


def _is_watched(part: nn.Module) -> bool:
    """A hook on the part itself sees whole tensors. One inside it, as for router logits, would see tiles."""
    inner = (module for module in part.modules() if module is not part)
    hooks = (hook for module in inner for name in _HOOKS for hook in vars(module)[name].values())
    return not all((getattr(hook, "__module__", "") or "").startswith(("deepspeed.", "zero_ext.")) for hook in hooks)
