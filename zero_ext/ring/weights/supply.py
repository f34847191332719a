"""Brings a layer's weights to the device one layer ahead: from the host, from replicas' shards, or from the owner.

``hold`` is for the owner, and collective over its replicas. ``lend`` is collective over the job. All who take part
make the same calls in the same order, and so agree on what is there already.
"""

from collections import Counter
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager

import torch
import torch.distributed as dist

from zero_ext.ring.weights.flat import Flat, Unit
from zero_ext.ring.weights.lanes import Lane, Transfer, on_lane
from zero_ext.ring.weights.store import Store


class Supply:
    def __init__(self, store: Store, layers: int) -> None:
        self._grid = store.grid
        self._layers = store.units[:layers]
        self._flats = [flat for unit in self._layers for flat in unit.flats]
        self._unit_of = {flat: unit for unit in store.units for flat in unit.flats}
        self._held: dict[Unit, Transfer] = {}
        self._lent: dict[Unit, Transfer] = {}
        self._users = Counter[Unit]()
        # These stay once they have come. The others make way for the next two.
        self._stay_held: Collection[Unit] = ()
        self._stay_lent: Collection[Unit] = ()
        self.most_bytes = 0  # that it has had on the device, since someone last set this to 0
        store.on_write = self._forget_flat

    @property
    def is_sharded(self) -> bool:
        return any(flat.is_sharded for flat in self._flats)

    @property
    def moves_own_layers(self) -> bool:
        """Whether an owner has to bring its layers to its device."""
        return bool([flat for flat in self._flats if flat.is_held and flat.stored is not flat.whole])

    def tensors(self) -> list[torch.Tensor]:
        return [flat.whole for unit in {*self._held, *self._lent} for flat in unit.flats if not flat.is_resident]

    def keep_own(self, room: float) -> float:
        """Let as many of this rank's layers stay as fit into ``room`` bytes, and return what they take."""
        own = [unit for unit in self._layers if self._own_bytes(unit)]
        before = self._stay_held
        self._stay_held = _spread(own, [self._own_bytes(unit) for unit in own], room)
        self._release(self._held, [unit for unit in self._held if unit in self._stay_held or unit not in before])
        return sum(map(self._own_bytes, self._stay_held))

    def keep_lent(self, room: float) -> None:
        """The same for the layers that ``lend`` brings. All ranks must give the same ``room``."""
        self._stay_lent = _spread(self._layers, [unit.nbytes for unit in self._layers], room)

    def hold(self, units: Sequence[Unit]) -> None:
        """Start to bring these layers of this rank's own, and release the others."""
        self._release(self._held, [*units, *self._stay_held])
        for unit in units:
            if unit not in self._held and self._own_bytes(unit):
                self._held[unit] = self._lent.get(unit) or self._bring(unit, over_ring=False)

    def lend(self, units: Sequence[Unit]) -> None:
        """Start to bring these layers to every rank, and release the others."""
        self._release(self._lent, [*units, *self._stay_lent])
        self._release(self._held, [*units, *self._stay_held])
        for unit in units:
            if unit not in self._lent:
                self._lent[unit] = self._bring(unit, over_ring=self._grid.stages > 1)
                if self._own_bytes(unit):
                    self._held[unit] = self._lent[unit]

    def enter(self, unit: Unit) -> None:
        """The model's tensors have the layer's values from here on, which must be on their way."""
        if (transfer := self._held.get(unit) or self._lent.get(unit)) is not None:
            transfer.wait()
        self._users[unit] += 1
        for flat in unit.flats if self._users[unit] == 1 else ():
            if not flat.is_resident:
                flat.bind()

    def leave(self, unit: Unit) -> None:
        self._users[unit] -= 1
        for flat in () if self._users[unit] else unit.flats:
            if not flat.is_resident:
                flat.unbind()
        self._free_unless_needed(unit)

    @contextmanager
    def using(self, unit: Unit) -> Iterator[None]:
        self.enter(unit)
        try:
            yield
        finally:
            self.leave(unit)

    def is_in_use(self, unit: Unit) -> bool:
        return self._users[unit] > 0

    def release_lent(self) -> None:
        """Copies of others' layers last until the backward pass at most, since a script may change the weights."""
        self._release(self._lent, ())

    def release_gathered(self) -> None:
        """After an evaluation. Layers from the host stay, since the next pass begins with the last two."""
        self._release(self._lent, ())
        if self.is_sharded:
            self._release(self._held, ())

    def before_update(self) -> None:
        """Only frozen weights from the host stay valid."""
        self._release(self._lent, ())
        lasting = [unit for unit in self._held if not any(map(_goes_stale, unit.flats))]
        self._release(self._held, lasting)

    def release_own(self) -> None:
        self._release(self._held, ())

    def release_all(self) -> None:
        self._release(self._lent, ())
        self._release(self._held, ())

    def _forget_flat(self, flat: Flat) -> None:
        """Before a write to the copy in host memory."""
        unit = self._unit_of[flat]
        if not flat.is_resident and not flat.is_sharded and unit in self._held:
            self._held[unit].synchronize()
            self._release(self._held, [other for other in self._held if other is not unit])

    def _own_bytes(self, unit: Unit) -> int:
        return sum(flat.nbytes for flat in unit.flats if flat.is_held and not flat.is_resident)

    def _release(self, present: dict[Unit, Transfer], keep: Collection[Unit]) -> None:
        for unit in [unit for unit in present if unit not in keep]:
            present.pop(unit).wait()
            self._free_unless_needed(unit)

    def _free_unless_needed(self, unit: Unit) -> None:
        if not (self._users[unit] or unit in self._held or unit in self._lent):
            for flat in unit.flats:
                if not flat.is_resident:
                    flat.free()

    def _bring(self, unit: Unit, over_ring: bool) -> Transfer:
        """A shard crosses the ring before it is gathered, so that each node takes in the layer once."""
        grid = self._grid
        is_missing = unit not in self._held
        if not is_missing:
            self._held[unit].wait()
        for flat in unit.flats:
            flat.reserve()
        present = {unit, *self._held, *self._lent}
        self.most_bytes = max(self.most_bytes, sum(map(_brought_bytes, present)))
        with on_lane(Lane.WEIGHTS, grid.device) as transfer:
            for flat in unit.flats:
                part = flat.whole[flat.stored_range]
                if is_missing and flat.stored is not None and not flat.is_resident:
                    part.copy_(flat.stored, non_blocking=True)
                if over_ring and len(part):
                    assert unit.owner is not None
                    owner = grid.ring.ranks[unit.owner]
                    transfer.works.append(dist.broadcast(part.view(torch.uint8), owner, grid.ring.group, async_op=True))
                    grid.count(part.nbytes, grid.ring)
            for flat in unit.flats:
                if flat.is_sharded and is_missing:
                    transfer.order()
                    flat.all_gather(flat.whole, transfer)
                    grid.count(flat.nbytes, flat.team)
        return transfer


def _brought_bytes(unit: Unit) -> int:
    return sum(flat.nbytes for flat in unit.flats if not flat.is_resident)


def _goes_stale(flat: Flat) -> bool:
    return flat.is_sharded or (flat.is_trained and not flat.is_resident)


def _spread(units: Sequence[Unit], sizes: Sequence[int], room: float) -> frozenset[Unit]:
    """As many as fit, at even distances, so that those between them have time to arrive."""
    smallest = max(min(sizes, default=1), 1)
    most = min(max(room, 0) / smallest, len(units))  # the room may be infinite, either way
    for count in range(int(most), 0, -1):
        chosen = [(2 * index + 1) * len(units) // (2 * count) for index in range(count)]
        if sum(sizes[index] for index in chosen) <= room:
            return frozenset(units[index] for index in chosen)
    return frozenset()
