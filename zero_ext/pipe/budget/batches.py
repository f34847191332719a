"""The sizes of a step's micro-batches, which all ranks agree on before it starts."""

import itertools
import zlib
from collections.abc import Mapping
from typing import Any

import torch

from zero_ext import comm
from zero_ext.budget.planner.sizes import Size
from zero_ext.pipe.data import Feed
from zero_ext.tensors import size_of, tensors_in

# Of one micro-batch: for each kind that a replica has, the largest figures. Empty if it was not fetched ahead.
Sizes = tuple[Size, ...]


class Lookahead:
    def __init__(self, world: comm.Group, has_inputs: bool) -> None:
        self._world, self._has_inputs = world, has_inputs
        self._kinds: list[int] = []

    def sizes(self, feed: Feed, count: int, room: float) -> list[Sizes] | None:
        """Collective. It fetches micro-batches until they fill ``room`` bytes. None if a fetch has failed."""
        mine: list[Size] = []
        failed = False
        while self._has_inputs and len(mine) < count and room > 0 and not failed:
            if not (failed := (batch := feed.peek(len(mine))) is None):
                mine.append(size_of_inputs(batch[0]))
                room -= size_of(batch)
        unseen = count - len(mine) if self._has_inputs else 0
        mine += [Size()] * (count - len(mine))
        while True:
            new = max({size.kind for size in mine}.difference(self._kinds), default=0)
            table = (size if size.kind == kind else Size() for size in mine for kind in self._kinds)
            new, any_failed, unseen, *figures = self._world.max(new, failed, unseen, *itertools.chain(*table))
            if not new:
                break
            self._kinds.append(new)
        entries = map(Size, *[iter(figures)] * len(Size()))
        rows = [[*itertools.islice(entries, len(self._kinds))] for _ in range(count - unseen)]
        return None if any_failed else [tuple(size for size in row if size.kind) for row in rows] + [()] * unseen


def size_of_inputs(inputs: Any) -> Size:
    named = inputs.items() if isinstance(inputs, Mapping) else [("", inputs)]
    found = [(str(name), tensor) for name, value in named for tensor in tensors_in(value)]
    tensors = [tensor for _, tensor in found]
    floats = sum(tensor.numel() for tensor in tensors if tensor.is_floating_point())
    length = max((size for tensor in tensors for size in tensor.shape[1:]), default=1)
    masks = {tensor: int((tensor == 1).sum()) for tensor in tensors if _is_mask(tensor)}
    traits = {(name, t.dim(), str(t.dtype), masks.get(t) == t.numel(), _counts_up(t)) for name, t in found}
    kind = 1 + zlib.crc32(repr(sorted(traits)).encode())
    return Size(sum(tensor.numel() for tensor in tensors) - floats, floats, length, sum(masks.values()), kind)


def _is_mask(tensor: torch.Tensor) -> bool:
    return tensor.dim() == 2 and bool(((tensor == 0) | (tensor == 1)).all())


def _counts_up(tensor: torch.Tensor) -> bool:
    """As positions do, unless a row is packed from several sequences."""
    return tensor.dim() in (2, 3) and tensor.dtype in (torch.int32, torch.int64) and bool((tensor.diff() == 1).all())
