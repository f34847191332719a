"""The outer weights: the embedding, the head, and all else that belongs to no single layer.

Every rank computes with all of them, and updates a *slice* of each. The optimizer gets the slices in their place.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import nn

from zero_ext import comm
from zero_ext.checkpoint.saved.names import slice_name

_SMALLEST_SLICE = 256  # elements. A smaller weight goes whole to one rank, which saves collectives.


class Slice(NamedTuple):
    """The elements from ``start`` to ``stop`` of the flattened ``weight``, which ``rank`` of the ring updates."""

    name: str
    weight: nn.Parameter
    start: int
    stop: int
    rank: int

    @property
    def own_name(self) -> str:
        return slice_name(self.name, self.start, self.stop)

    def of(self, whole: torch.Tensor) -> torch.Tensor:
        return whole if self.stop - self.start == whole.numel() else whole.view(-1)[self.start : self.stop]


def slices_of(weights: dict[str, nn.Parameter], ranks: int, may_cut: bool) -> list[Slice]:
    slices, loads = [], [0] * ranks
    for name, weight in weights.items():
        size = weight.numel()
        if may_cut and size >= _SMALLEST_SLICE * ranks:
            slices += [Slice(name, weight, size * r // ranks, size * (r + 1) // ranks, r) for r in range(ranks)]
        elif size:
            loads[rank := loads.index(min(loads))] += size
            slices.append(Slice(name, weight, 0, size, rank))
    return slices


class OuterWeights:
    def __init__(self, slices: list[Slice], rank: int, group: Any) -> None:
        self.slices, self._group = slices, group
        self.own = {
            part.weight: (part, nn.Parameter(part.of(part.weight.data))) for part in slices if part.rank == rank
        }

    def summed_gradients(self, take: Callable[[nn.Parameter], torch.Tensor]) -> dict[nn.Parameter, torch.Tensor]:
        """Collective over the ring. ``take`` gives away this rank's gradient of a whole weight."""
        found = {}
        for weight, parts in self._by_weight().items():
            gradient = take(weight)
            self._wait([dist.reduce(p.of(gradient), self._rank_of(p), group=self._group, async_op=True) for p in parts])
            if weight in self.own:
                part, parameter = self.own[weight]
                parameter.requires_grad_(weight.requires_grad)
                found[parameter] = part.of(gradient).clone() if len(parts) > 1 else gradient
        return found

    def publish(self) -> None:
        """Collective over the ring. After an update or a load, every rank's whole weights get each slice's values."""
        for part, parameter in self.own.values():
            if (target := part.of(part.weight.data)).data_ptr() != parameter.data_ptr():
                target.copy_(parameter.data)
        self._wait(
            [dist.broadcast(part.of(part.weight.data), self._rank_of(part), self._group, True) for part in self.slices]
        )

    def _by_weight(self) -> dict[nn.Parameter, list[Slice]]:
        parts: dict[nn.Parameter, list[Slice]] = {}
        for part in self.slices:
            parts.setdefault(part.weight, []).append(part)
        return parts

    def _rank_of(self, part: Slice) -> int:
        return dist.get_global_rank(self._group, part.rank)

    def _wait(self, works: list[Any]) -> None:
        with comm.slow_wait("the exchange of the ring's outer weights", dist.get_process_group_ranks(self._group)):
            for work in works:
                work.wait()
