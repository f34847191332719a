"""Sums a step's losses where they arise, and gives every rank the same result."""

import json
import math
import struct
from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch.utils import _pytree as pytree

from zero_ext.comm import Channel, wait_for_transfer
from zero_ext.errors import ZeroExtError
from zero_ext.pipe.runtime import boundary, wire

# One fp32 scalar is what nearly every step gives, and is the layout that ranks assume unless told otherwise.
_USUAL_LAYOUT = wire.encode([["tuple", ["tensor", 0], None], [["float32", []]]])
_NO_BITS = -1


class Tally:
    """What the loss stage keeps of a step: a running mean or each micro-batch's value, and logits if asked."""

    def __init__(self, count: int, average: bool = True, keep_logits: bool | str = False) -> None:
        self._count, self._average, self._keep_logits = count, average, keep_logits
        self._values: list[Any] = []
        self._additional: dict[str, torch.Tensor] = {}
        self._logits: list[Any] = []
        self.value: Any = None
        self.additional: dict[str, torch.Tensor] | None = None
        self.logits: Any = None

    def add_logits(self, logits: Any) -> None:
        if self._keep_logits:
            self._logits.append(logits)

    def add(self, value: Any, additional: Mapping[str, Any] | None = None) -> None:
        value = list(value) if type(value) is tuple else value
        if not self._average:
            self._values.append(value)
        elif self._values:
            _map(_add_into, self._values[0], value)
        else:
            self._values.append(_map(_widened, value))
        for name, loss in (additional or {}).items():
            self._additional[name] = _widened(loss) + self._additional.get(name, 0)

    def close(self) -> None:
        self.value = _map(self._mean, self._values[0]) if self._average else list(self._values)
        self.additional = _map(self._mean, self._additional) or None
        if self._keep_logits:
            self.logits = list(self._logits) if self._keep_logits == "list" else _concatenated(self._logits)
        self.discard()

    def discard(self) -> None:
        self._values, self._additional, self._logits = [], {}, []

    def _mean(self, total: Any) -> Any:
        return total if total is None else total.div_(self._count)


def _map(function: Any, value: Any, *others: Any) -> Any:
    return function(value, *others) if isinstance(value, torch.Tensor) else pytree.tree_map(function, value, *others)


def _widened(value: Any) -> Any:
    """A copy to sum into. Half precision would round a long sum away."""
    if value is None:
        return None
    tensor = torch.as_tensor(value).detach()
    return tensor.to(torch.promote_types(tensor.dtype, torch.float32), copy=True)


def _add_into(total: Any, value: Any) -> None:
    if total is None:
        return
    value = torch.as_tensor(value).detach()
    if value.shape != total.shape:
        raise ZeroExtError(
            f"Results of shapes {tuple(total.shape)} and {tuple(value.shape)} cannot be averaged over micro-batches. "
            "Pass reduce_output=None to eval_batch to get each micro-batch's result."
        )
    total.add_(value)


def _concatenated(outputs: list[Any]) -> Any:
    """The outputs joined along dimension 0, or the list itself where their shapes forbid that."""
    leaves, specs = zip(*map(pytree.tree_flatten, outputs), strict=True)
    if any(spec != specs[0] for spec in specs):
        return list(outputs)
    columns = list(zip(*leaves, strict=True))
    for column in columns:
        tensors = all(isinstance(leaf, torch.Tensor) and leaf.dim() > 0 for leaf in column)
        if not (all(leaf is None for leaf in column) or (tensors and len({leaf.shape[1:] for leaf in column}) == 1)):
            return list(outputs)
    return pytree.tree_unflatten([None if column[0] is None else torch.cat(column) for column in columns], specs[0])


def mean_over(group: Any, value: Any, device: torch.device) -> Any:
    """The mean of ``value`` over data-parallel replicas."""
    tensors = [leaf for leaf in pytree.tree_leaves(value) if isinstance(leaf, torch.Tensor)]
    if group.size() == 1 or not tensors:
        return value
    flat = torch.cat([tensor.flatten().to(device) for tensor in tensors])
    dist.all_reduce(flat, group=group)
    parts = iter(flat.div_(group.size()).split([tensor.numel() for tensor in tensors]))
    return pytree.tree_map_only(
        torch.Tensor, lambda tensor: next(parts).view(tensor.shape).to(tensor, copy=True), value
    )


class Notice(NamedTuple):
    """What the vote at the end of a step settles about its result."""

    layout: bytes | None  # known to the loss stage alone
    room: int
    bits: int


class Announcement:
    """Carries a step's loss and additional losses from the loss stage to the rest of its pipeline."""

    def __init__(self, source: int, ranks: list[int], group: Any, side: Channel, device: torch.device) -> None:
        self._source, self._ranks, self._group, self._side, self._device = source, ranks, group, side, device

    @staticmethod
    def layout_of(result: tuple[Any, Any]) -> bytes:
        description, tensors = boundary.take_apart(result, "The loss stage", "the loss")
        return wire.encode([description, [[wire.name_of(tensor.dtype), list(tensor.shape)] for tensor in tensors]])

    def votes_for(self, layout: bytes | None, value: Any) -> tuple[int, int]:
        """The room for an unusual layout, and the bits of a loss that can ride on the vote and save a message."""
        if layout != _USUAL_LAYOUT:
            return len(layout or b""), _NO_BITS
        rides = value.is_cpu and self._device.type == "cpu" and len(self._ranks) == dist.get_world_size()
        return 0, int.from_bytes(struct.pack("<f", value.item()), "little") if rides else _NO_BITS

    def share(self, results: list[tuple[Any, Any]], copies: int, notice: Notice) -> list[Any]:
        """On the loss stage, ``results`` holds ``copies`` results of the same layout. Every rank gets them."""
        layout, room, bits = notice
        if len(self._ranks) == 1:
            return results
        if bits != _NO_BITS:
            (loss,) = struct.unpack("<f", bits.to_bytes(4, "little"))
            return [(torch.tensor(loss, dtype=torch.float32, device=self._device), None) for _ in range(copies)]
        description, leaves = json.loads(self._agreed(layout, room) if room else _USUAL_LAYOUT)
        dtypes = [wire.dtype_named(name) for name, _ in leaves] * copies
        shapes = [shape for _, shape in leaves] * copies
        sizes = [math.prod(shape) for shape in shapes]
        carrier = torch.float32 if all(dtype is torch.float32 for dtype in dtypes) else torch.float64
        if dist.get_rank() == self._source:
            tensors = [tensor for result in results for tensor in boundary.take_apart(result, "The loss stage")[1]]
            flat = torch.cat([t.flatten().to(self._device, carrier) for t in tensors] or [torch.empty(0)])
        else:
            flat = torch.empty(sum(sizes), dtype=carrier, device=self._device)
        if flat.numel():
            dist.broadcast(flat, self._source, self._group)
        parts = zip(flat.split(sizes) if sizes else (), shapes, dtypes, strict=True)
        tensors = [part.view(shape).to(dtype, copy=True) for part, shape, dtype in parts]
        return [boundary.put_together(description, tensors[copy * len(leaves) :]) for copy in range(copies)]

    def _agreed(self, layout: bytes | None, room: int) -> bytes:
        room = max(room, len(_USUAL_LAYOUT))
        carrier = torch.frombuffer(bytearray((layout or b"").ljust(room)), dtype=torch.uint8).to(self._side.device)
        if dist.get_rank() != self._source:
            wait_for_transfer(dist.irecv(carrier, self._source, self._side.group), carrier.is_cpu)
        else:
            for peer in set(self._ranks) - {self._source}:
                wait_for_transfer(dist.isend(carrier, peer, self._side.group), carrier.is_cpu)
        return bytes(carrier.tolist())
