"""Calls a function on one tile of tokens after the other. The backward pass recomputes them one at a time."""

import functools
import math
from collections.abc import Callable
from contextlib import nullcontext
from typing import Any

import torch
import torch.nn.functional as F
from torch.overrides import TorchFunctionMode

from zero_ext.budget.randomness import RandomState
from zero_ext.budget.recompute import Segment
from zero_ext.errors import ZeroExtError


def in_tiles(call: Callable[..., Any], inputs: list[torch.Tensor], size: int) -> torch.Tensor:
    """The graph stays whole, so each weight gets one gradient, as ZeRO expects."""
    shape = inputs[0].shape[:-1]
    tokens, masks, random = shape.numel(), list[torch.Tensor](), RandomState()
    rows = (tensor.view(*[1] * (len(shape) - 1), tokens, -1) for tensor in inputs)
    tiles = list(zip(*(row.split(size, dim=-2) for row in rows), strict=True))
    may_drop = True  # until the first tile has shown that there is no dropout to watch for

    def on_tile(start: int, *tile: torch.Tensor) -> torch.Tensor:
        with _WholeMasks(masks, tokens, start, tile[0].shape[-2]) if may_drop else nullcontext():
            return call(*tile)

    # All inputs are saved before any tile runs, so that recomputing the layer around them can stop there.
    segments = [Segment(functools.partial(on_tile, n * size), tile, {}, random) for n, tile in enumerate(tiles)]
    outputs, after_masks = [], None
    for segment, tile in zip(segments, tiles, strict=True):
        outputs.append(segment.run(*tile))
        segment.forget_saved()
        after_masks, may_drop = after_masks or RandomState(), bool(masks)
    masks.clear()
    if RandomState() != after_masks:  # the backward pass would draw others
        raise ZeroExtError(
            "A part of a layer draws random numbers that it did not when zero_ext tried it in tiles. Have it draw "
            "them from the first step on, or raise zero_ext.pipeline.memory_budget until the layer runs whole."
        )
    return torch.cat(outputs, dim=-2).view(*shape, -1)


class _WholeMasks(TorchFunctionMode):
    """Gives a tile its share of the masks that dropout would have drawn for all tokens. The first tile draws them."""

    def __init__(self, masks: list[torch.Tensor], tokens: int, start: int, size: int) -> None:
        super().__init__()
        self._masks, self._tokens, self._start, self._size, self._used = masks, tokens, start, size, 0

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return (self._dropout if function is F.dropout else function)(*args, **(kwargs or {}))

    def _dropout(self, values: torch.Tensor, p: float, training: bool, inplace: bool) -> torch.Tensor:
        if not (training and 0 < p < 1 and math.prod(values.shape[:-1]) == self._size):
            return F.dropout(values, p, training, inplace)
        if self._used == len(self._masks):
            ones = values.new_ones(self._tokens, values.shape[-1])
            self._masks.append(F.dropout(ones, p, True, inplace).bool())
        mask = self._masks[self._used].narrow(0, self._start, self._size).view(values.shape)
        self._used += 1
        return (values.mul_(mask) if inplace else values * mask).mul_(1 / (1 - p))
