"""All of a model's flats, and the reading and writing of single weights between calls."""

import itertools
import operator
from collections.abc import Callable, Iterator
from typing import Any

import torch
import torch.distributed as dist

from zero_ext.errors import ZeroExtError
from zero_ext.ring.grid import Grid
from zero_ext.ring.weights import remote
from zero_ext.ring.weights.flat import Flat, Slot, Unit
from zero_ext.ring.weights.reads import Shelf

_GATHER = "Use deepspeed.zero.GatheredParameters on all ranks"


class Store:
    """A layer's unit has the layer's number. The outer ones follow."""

    def __init__(self, grid: Grid, is_zero3: bool) -> None:
        self.grid = grid
        self.units: list[Unit] = []
        self.flats: list[Flat] = []
        self.shelf = Shelf(grid, outlives_model=not is_zero3)
        self.on_write: Callable[[Flat], None] = lambda flat: None  # copies of it are out of date
        self._slots: dict[int, Slot] = {}
        self._skipped: set[Slot] = set()
        self._resident: list[Slot] = []
        self._addresses: list[int] = []

    def add(self, unit: Unit, flat: Flat) -> None:
        flat.number = len(self.flats)
        self.flats.append(flat)
        unit.flats.append(flat)
        for slot in flat.slots:
            slot.source = _Source(self, slot)
            self._slots[id(slot.tensor)] = slot

    def slot_of(self, tensor: Any) -> Slot | None:
        return self._slots.get(id(tensor))

    def slots(self) -> Iterator[Slot]:
        return iter(self._slots.values())

    def move(self, flat: Flat, on_host: bool) -> None:
        """Store this rank's part in host memory, or on the device."""
        if flat.is_held and flat.is_on_host != (on_host and self.grid.device.type != "cpu"):
            self.adopt()
            flat.allocate(on_host)
            flat.show()
            self.note_placement()

    def note_placement(self) -> None:
        self.shelf.flats[:] = [flat.stored for flat in self.flats]
        self._resident = [slot for flat in self.flats if flat.is_resident for slot in flat.slots]
        self._addresses = [slot.view.data_ptr() for slot in self._resident]

    def after_roll_call(self) -> None:
        """From here on, every holder has made the writes that this rank has skipped."""
        self._skipped.clear()
        self.shelf.advance()

    def adopt(self) -> None:
        """A script may have given a weight other memory, by assigning to its ``data`` or by moving the model."""
        tensors = map(operator.attrgetter("tensor"), self._resident)
        addresses = list(map(torch.Tensor.data_ptr, tensors))
        if addresses == self._addresses:
            return
        for slot in itertools.compress(self._resident, map(operator.ne, addresses, self._addresses)):
            if slot.is_gathered:
                continue
            if slot.tensor.dtype != slot.flat.dtype and slot.name.endswith(".bias") and not slot.flat.is_trained:
                slot.give(slot.view)  # bitsandbytes casts a bias to the dtype of each input
            if (slot.tensor.shape, slot.tensor.dtype) != (slot.shape, slot.flat.dtype):
                raise ZeroExtError(
                    f"{slot.name} has been cast or resized since initialize, from {slot.flat.dtype} {list(slot.shape)} "
                    f"to {slot.tensor.dtype} {list(slot.tensor.shape)}. Make that change before initialize."
                )
            slot.view.copy_(slot.tensor.data)
            slot.give(slot.view)

    def read(self, slot: Slot) -> torch.Tensor:
        """On this rank alone. The result may be the stored weight itself."""
        flat = slot.flat
        if slot in self._skipped:
            raise ZeroExtError(
                f"Rank {self.grid.rank} has written to {slot.name}, which another rank stores, and now reads it. It "
                f"cannot tell whether that rank has made the same write yet. {_GATHER} for both."
            )
        if flat.is_held and not flat.is_sharded:
            return flat.stored_part(slot)[1].view(slot.shape)
        if not flat.is_sharded:
            holder = flat.holders[self.grid.replica]
            return self.shelf.fetch_flat(holder, flat.number, slot.start, slot.size, flat.dtype).view(slot.shape)
        parts = []
        for holder, first, stop in flat.shares_of(slot):
            start = slot.start + first - flat.bounds[flat.holders.index(holder)]
            parts.append(self.shelf.fetch_flat(holder, flat.number, start, stop - first, flat.dtype))
        return torch.cat(parts).view(slot.shape)

    @torch.no_grad()
    def write(self, slot: Slot, change: Callable[[torch.Tensor], object]) -> None:
        flat = slot.flat
        if flat.is_sharded:
            raise ZeroExtError(f"{slot.name} is sharded, as under ZeRO-3. {_GATHER}, with modifier_rank, to change it.")
        if flat.is_held:
            self.on_write(flat)
            change(flat.stored_part(slot)[1].view(slot.shape))
        else:
            self._skipped.add(slot)

    def collect(self, slot: Slot, share: torch.Tensor | None, dtype: torch.dtype) -> torch.Tensor:
        """Collective over the job. Joins what the holders have for their shares of a weight, such as its gradient."""
        whole = torch.empty(slot.size, dtype=dtype, device=self.grid.device)
        for holder, first, stop in slot.flat.shares_of(slot):
            if holder == self.grid.rank:
                whole[first:stop] = 0 if share is None else share.reshape(-1)
            self._broadcast(whole[first:stop], holder)
        return whole.view(slot.shape)

    def collect_values(self, slot: Slot) -> torch.Tensor:
        """Collective over the job, unless all ranks store the weight. A copy of it, on the device."""
        flat = slot.flat
        part = flat.stored_part(slot)[1] if flat.is_held else None
        if flat.is_sharded:
            return self.collect(slot, part, flat.dtype)
        whole = torch.empty(slot.size, dtype=flat.dtype, device=self.grid.device)
        if part is not None:
            whole.copy_(part)
        if len(flat.holders) < self.grid.world.size:
            dist.broadcast(whole.view(torch.uint8), self.grid.ring.ranks[self._stage_of(flat)], self.grid.ring.group)
        return whole.view(slot.shape)

    @torch.no_grad()
    def put(self, slot: Slot, values: torch.Tensor) -> None:
        """Store this rank's part of these values."""
        if slot.flat.is_held:
            self.on_write(slot.flat)
            first, part = slot.flat.stored_part(slot)
            part.copy_(values.reshape(-1)[first : first + len(part)])

    def dissolve(self) -> None:
        """On this rank alone. From here on it writes to copies, which lie in host memory for other ranks' weights."""
        for slot in self.slots():
            if isinstance(slot.tensor, remote.Remote):
                remote.set_source(slot.tensor, _OwnCopy(slot.source))
            elif not slot.is_gathered:
                slot.give(slot.tensor.data.clone())
        self._resident.clear()
        self._addresses.clear()

    def forget(self, flat: Flat) -> None:
        """A newer engine has taken all of its weights."""
        flat.stored = self.shelf.flats[flat.number] = None
        flat.whole = torch.empty(0)
        for slot in flat.slots:
            slot.view = flat.whole
        self._resident.clear()
        self._addresses.clear()

    def _stage_of(self, flat: Flat) -> int:
        return flat.holders[0] // self.grid.replicas

    def _broadcast(self, part: torch.Tensor, source: int) -> None:
        if self.grid.world.size > 1:
            dist.broadcast(part.view(torch.uint8), source)


class _Source:
    def __init__(self, store: Store, slot: Slot) -> None:
        self.store = store
        self.slot = slot
        self.name = slot.name

    def read(self) -> torch.Tensor:
        return self.store.read(self.slot)

    def write(self, change: Callable[[torch.Tensor], object]) -> None:
        self.store.write(self.slot, change)


class _OwnCopy:
    """It is made at the first write."""

    def __init__(self, source: remote.Source) -> None:
        self.name = source.name
        self._source = source
        self._values: torch.Tensor | None = None

    def read(self) -> torch.Tensor:
        return self._source.read() if self._values is None else self._values

    @torch.no_grad()
    def write(self, change: Callable[[torch.Tensor], object]) -> None:
        if self._values is None:
            self._values = self._source.read().to("cpu", copy=True)
        change(self._values)
