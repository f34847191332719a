"""Weights of one dtype, end to end in one tensor, so that one copy or collective moves them all."""

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

import torch
import torch.distributed as dist

from zero_ext.ring.grid import Team
from zero_ext.ring.weights import remote
from zero_ext.ring.weights.lanes import Transfer, host_tensor

_ALIGNMENT = 64  # bytes, which quick kernels want of a matrix

# Torch 2.13 has renamed both.
_all_gather = getattr(dist, "all_gather_single", dist.all_gather_into_tensor)
_reduce_scatter = getattr(dist, "reduce_scatter_single", dist.reduce_scatter_tensor)


@dataclass(eq=False)
class Slot:
    """One weight, or one tensor of a quantized weight's scales, from ``start`` in its flat."""

    tensor: torch.Tensor
    name: str
    shape: torch.Size
    start: int = 0
    is_gathered: bool = False  # a GatheredParameters block has given the tensor values of its own
    flat: "Flat" = field(init=False)
    source: remote.Source = field(init=False)
    view: torch.Tensor = field(init=False)  # of the flat's ``whole``

    def __post_init__(self) -> None:
        self.size = self.shape.numel()

    def within(self, start: int, stop: int) -> tuple[int, int]:
        """The elements of the weight that lie in this range of the flat."""
        first = min(max(start - self.start, 0), self.size)
        return first, max(min(stop - self.start, self.size), first)

    def give(self, values: torch.Tensor) -> None:
        self.tensor.__class__ = remote.local_class(self.tensor)
        self.tensor.data = values

    def take_away(self) -> None:
        self.give(remote.placeholder(tuple(self.shape), self.flat.dtype, self.flat.device))
        self.tensor.__class__ = remote.remote_class(type(self.tensor))
        remote.set_source(self.tensor, self.source)


class Flat:
    """``holders`` store it: each the whole, or with ``is_sharded`` its share. Each updates its share.

    ``team`` is the holders on a rank that is one of them. Elsewhere it is the ranks that have this rank's stage.
    With ``loads``, the elements that each holder has so far, no weight is cut between two shares.
    """

    def __init__(
        self,
        slots: Sequence[Slot],
        dtype: torch.dtype,
        device: torch.device,
        holders: tuple[int, ...],
        team: Team,
        loads: list[int] | None,
    ) -> None:
        self.dtype = dtype
        self.device = device
        self.holders = holders
        self.team = team
        self.is_held = team.ranks == holders
        self.slots = list(slots)
        self.bounds = self._cut_evenly() if loads is None else self._cut_between_weights(loads)
        self.size = self.bounds[-1]
        self.share = slice(*self.bounds[team.position : team.position + 2])
        self.is_trained = False
        self.is_sharded = False
        self.number = 0
        self.stored: torch.Tensor | None = None
        self.whole = torch.empty(0)  # on the device. Unless it is ``stored``, it has memory only while it is needed.
        for slot in self.slots:
            slot.flat = self

    @property
    def nbytes(self) -> int:
        return self.size * self.dtype.itemsize

    @property
    def is_resident(self) -> bool:
        return self.stored is self.whole

    @property
    def is_on_host(self) -> bool:
        return self.stored is not None and self.stored.device != self.whole.device

    @property
    def stored_range(self) -> slice:
        return self.share if self.is_sharded else slice(0, self.size)

    @property
    def stored_share(self) -> torch.Tensor:
        assert self.stored is not None
        return self.stored if self.is_sharded else self.stored[self.share]

    def stored_part(self, slot: Slot) -> tuple[int, torch.Tensor]:
        """What this rank stores of a weight, and the element at which that starts."""
        assert self.stored is not None
        span = self.stored_range
        first, stop = slot.within(span.start, span.stop)
        offset = max(slot.start + first - span.start, 0)
        return first, self.stored[offset : offset + stop - first]

    def shares_of(self, slot: Slot) -> Iterator[tuple[int, int, int]]:
        """Each holder that has elements of a weight in its share, with their range in the weight."""
        for holder, (start, stop) in zip(self.holders, itertools.pairwise(self.bounds), strict=True):
            first, end = slot.within(start, stop)
            if first < end:
                yield holder, first, end

    @torch.inference_mode(False)
    def allocate(self, on_host: bool) -> None:
        """Give this rank's part new memory, with its present values if it has any. ``show`` must follow."""
        before = self.stored
        self.whole = torch.empty(self.size, dtype=self.dtype, device=self.device)
        for slot in self.slots:
            slot.view = self.whole[slot.start : slot.start + slot.size].view(slot.shape).data
        if self.is_held and not (on_host or self.is_sharded):
            self.stored = self.whole
        else:
            self.free()
            self.stored = self._new_part(on_host) if self.is_held else None
        if self.stored is not None:
            self.stored.zero_() if before is None else self.stored.copy_(before)

    def show(self) -> None:
        """Let the model's tensors be what they are between calls."""
        for slot in self.slots:
            if self.is_resident:
                slot.give(slot.view)
                remote.set_source(slot.tensor, None)
            else:
                slot.take_away()

    def reserve(self) -> None:
        if self.whole.untyped_storage().nbytes() == 0:
            self.whole.untyped_storage().resize_(self.nbytes)

    def free(self) -> None:
        """What autograd has saved of the weights is a view of this memory, and so is freed too."""
        self.whole.untyped_storage().resize_(0)

    def bind(self) -> None:
        for slot in self.slots:
            if not slot.is_gathered:
                slot.give(slot.view)

    def unbind(self) -> None:
        for slot in self.slots:
            if not slot.is_gathered:
                slot.take_away()

    def all_gather(self, whole: torch.Tensor, transfer: Transfer) -> None:
        """Collective over the team. Each member has its own share of ``whole`` in place."""
        team = self.team
        if self._is_even:
            transfer.works.append(_all_gather(whole, whole[self.share], team.group, async_op=True))
            return
        for rank, (start, stop) in zip(team.ranks, itertools.pairwise(self.bounds), strict=True):
            if start < stop:
                transfer.works.append(dist.broadcast(whole[start:stop], rank, team.group, async_op=True))

    def reduce_scatter(self, whole: torch.Tensor, transfer: Transfer) -> None:
        """Collective over the team. Each member's own share of ``whole`` becomes the sum."""
        team = self.team
        if self._is_even:
            transfer.works.append(_reduce_scatter(whole[self.share], whole, group=team.group, async_op=True))
            return
        for rank, (start, stop) in zip(team.ranks, itertools.pairwise(self.bounds), strict=True):
            if start < stop:
                transfer.works.append(dist.reduce(whole[start:stop], rank, group=team.group, async_op=True))

    @property
    def _is_even(self) -> bool:
        return self.bounds[1] > 0 and self.bounds == list(range(0, self.size + 1, self.bounds[1]))

    def _new_part(self, on_host: bool) -> torch.Tensor:
        size = self.stored_range.stop - self.stored_range.start
        if on_host:
            return host_tensor(size, self.dtype, self.device)
        return torch.empty(size, dtype=self.dtype, device=self.device)

    def _aligned(self, size: int) -> int:
        step = _ALIGNMENT // self.dtype.itemsize
        return -(-size // step) * step

    def _lay_out(self, slots: Sequence[Slot], start: int) -> int:
        for slot in slots:
            slot.start = start
            start += self._aligned(slot.size)
        return start

    def _cut_evenly(self) -> list[int]:
        length = self._aligned(-(-self._lay_out(self.slots, 0) // self.team.size))
        return [length * position for position in range(self.team.size + 1)]

    def _cut_between_weights(self, loads: list[int]) -> list[int]:
        shares: list[list[Slot]] = [[] for _ in loads]
        for slot in sorted(self.slots, key=lambda slot: -slot.size):
            lightest = loads.index(min(loads))
            shares[lightest].append(slot)
            loads[lightest] += slot.size
        bounds = [0]
        for share in shares:
            bounds.append(self._lay_out(share, bounds[-1]))
        return bounds


@dataclass(eq=False)
class Unit:
    """The flats that are brought and released together: a layer's, or some of the outer ones."""

    number: int
    owner: int | None  # a stage. Outer weights have none.
    flats: list[Flat] = field(default_factory=list)

    @property
    def nbytes(self) -> int:
        return sum(flat.nbytes for flat in self.flats)
