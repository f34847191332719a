"""``GatheredParameters`` under the ring. A block works on copies, which the holders lend to whoever lists them."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
import torch.distributed as dist
from deepspeed.runtime.zero.partition_parameters import ZeroParamStatus

from zero_ext import comm, quantized
from zero_ext.config.settings import GatherSettings
from zero_ext.gather import GatherError, arguments, commit, reports, spread, undeclared
from zero_ext.gather.rounding import Change
from zero_ext.gather.write_check import WriteCheck, largest_change
from zero_ext.ring.calls.messages import pack, unpack
from zero_ext.ring.calls.rounds import State
from zero_ext.ring.ring import Ring
from zero_ext.ring.update.masters import Masters
from zero_ext.ring.weights import remote
from zero_ext.ring.weights.flat import Slot

_CALL = "GatheredParameters under the ring"
_SCRATCH = 64 * 2**20


class _Watched:
    """A weight as ``WriteCheck`` sees it, even after its data has been replaced."""

    def __init__(self, weight: torch.Tensor) -> None:
        self._weight = weight

    @property
    def flat(self) -> torch.Tensor:
        return self._weight.data.contiguous().view(-1)


class Gathers:
    """Under a ZeRO-3 config a write needs a ``modifier_rank``, as it does there. Below that, it stays in any case."""

    def __init__(self, ring: Ring, is_zero3: bool) -> None:
        self.ring = ring
        self.masters: Masters | None = None
        self._store = ring.store
        self._is_zero3 = is_zero3
        self._world = comm.world(_CALL)
        self._numbers = {slot: number for number, slot in enumerate(ring.store.slots())}
        self._slots = list(self._numbers)
        self._open: list[bool] = []  # whether each block that has brought layers writes
        self._writing: set[Slot] = set()
        self._commits = 0
        spread.register((slot.tensor for slot in self._slots), self)

    def check_none_open(self, action: str, allows_reading: bool = False) -> None:
        """Its copies would miss an update, or overwrite it."""
        if any(self._open) or (self._open and not allows_reading):
            raise GatherError(f"a ring cannot {action} while its weights are gathered. Leave that block first.")

    def before_update(self) -> None:
        """What has been committed or updated within a reading block stands."""
        self._commits += 1
        for function in self.ring.before_write:
            function()

    @contextmanager
    def gathered(
        self, tensors: list[torch.Tensor], modifier_rank: int | None, settings: GatherSettings
    ) -> Iterator[None]:
        """Collective over the job, unless it reads only what is there, or lies within a call of the model."""
        slots = self._slots_of(tensors)
        if self.ring.is_dissolved or self._writing.issuperset(slots):
            yield
        elif self.ring.conductor.state is not State.IDLE:
            self._check_within_a_call(slots, modifier_rank)
            yield
        elif modifier_rank is None and all(slot.is_gathered or self._is_everywhere(slot) for slot in slots):
            with self._read(slots, settings):
                yield
        elif self._writing:
            raise GatherError("under the ring, a block within a writing one may list only that one's parameters.")
        else:
            with (
                self._lent(slots, modifier_rank),
                self._read(slots, settings) if modifier_rank is None else self._written(slots, modifier_rank),
            ):
                yield

    def _slots_of(self, tensors: Sequence[torch.Tensor]) -> list[Slot]:
        parts = (part for tensor in tensors for part in (tensor, *quantized.scales_of(tensor)))
        slots = {slot for slot in map(self._store.slot_of, parts) if slot is not None}
        return sorted(slots, key=self._numbers.__getitem__)

    def _is_everywhere(self, slot: Slot) -> bool:
        return slot.flat.is_resident and slot.flat.team is self._store.grid.world

    def _check_within_a_call(self, slots: Sequence[Slot], modifier_rank: int | None) -> None:
        """The ranks are at different points, so each fetches by itself what it reads and lacks."""
        absent = [slot for slot in slots if isinstance(slot.tensor, remote.Remote)]
        if absent and modifier_rank is not None:
            raise GatherError(f"{absent[0].name} cannot be written while a call of the model is under way.")

    @contextmanager
    def _lent(self, slots: Sequence[Slot], modifier_rank: int | None) -> Iterator[None]:
        wanted, is_whole = self._agree(slots, modifier_rank)
        listed, brought, was_whole = set(slots), [], self.ring.is_whole
        self._open.append(modifier_rank is not None)
        try:
            for slot in wanted:
                values = self._store.collect_values(slot)
                if slot in listed and not slot.is_gathered and not slot.flat.is_resident:
                    slot.give(values)
                    brought.append(slot)
            marked = [slot for slot in slots if not slot.is_gathered]
            self._mark(marked, is_gathered=True)
            self.ring.is_whole = was_whole or is_whole
            try:
                yield
            finally:
                self._mark(marked, is_gathered=False)
            for slot in brought if not self._is_zero3 and modifier_rank is None and not self.ring.is_dissolved else ():
                self._store.put(slot, slot.tensor.data)
        finally:
            self.ring.is_whole = was_whole
            self._open.pop()
            for slot in () if self.ring.is_dissolved else brought:
                slot.take_away()

    def _mark(self, slots: Sequence[Slot], is_gathered: bool) -> None:
        for slot in slots:
            slot.is_gathered = is_gathered
            if "ds_status" in vars(slot.tensor) and not self._is_everywhere(slot):
                vars(slot.tensor)["ds_status"] = (
                    ZeroParamStatus.AVAILABLE if is_gathered else ZeroParamStatus.NOT_AVAILABLE
                )

    def _agree(self, slots: Sequence[Slot], modifier_rank: Any) -> tuple[list[Slot], bool]:
        """Those that some rank lists and may lack, and whether every rank is going to have all weights."""
        comm.roll_call(_CALL, "No single rank holds all the layers.")
        self._store.after_roll_call()
        with comm.Failures(self._world, _CALL, GatherError).together():
            self._store.adopt()
        listed = [self._numbers[slot] for slot in slots]
        lacking = [self._numbers[slot] for slot in slots if not (slot.is_gathered or self._is_everywhere(slot))]
        others = set(self._slots).difference(slots)
        is_whole = all(slot.is_gathered or self._is_everywhere(slot) for slot in others)
        common = self.ring.name, repr(modifier_rank), [] if modifier_rank is None else listed
        notes = [unpack(text) for text in self._world.distinct(pack((common, lacking, is_whole)))]
        if any(note[0] != common for note in notes):
            raise GatherError("the ranks of a ring differ in the model, in modifier_rank, or in what they would write.")
        if modifier_rank is not None and arguments.rank_in(modifier_rank, dist.get_world_size()) is None:
            raise GatherError(f"modifier_rank is {modifier_rank!r}, and the job has {dist.get_world_size()} ranks.")
        wanted = sorted({number for note in notes for number in note[1]})
        return [self._slots[number] for number in wanted], all(note[2] for note in notes)

    @contextmanager
    def _read(self, slots: Sequence[Slot], settings: GatherSettings) -> Iterator[None]:
        """Takes back what the block writes, where ZeRO-3 would."""
        policy, site, commits = settings.undeclared_writes, reports.call_site(), self._commits
        discards = self._is_zero3 and (dist.get_world_size() > 1 or policy != "warn")
        plain = [slot for slot in slots if discards and type(slot.tensor) is torch.nn.Parameter]
        before = {slot: slot.tensor.data.clone() for slot in plain if slot.flat.is_resident}
        watched: list[Any] = [] if policy == "ignore" else [_Watched(slot.tensor) for slot in plain]
        check = WriteCheck(watched, settings.bucket_size)
        with comm.Failures(self._world if policy == "error" else None, _CALL, GatherError).together():
            try:
                yield
                comparisons = check.finish() if commits == self._commits else []
            finally:
                for slot, values in before.items() if commits == self._commits else ():
                    slot.give(values if self.ring.is_dissolved else slot.view.copy_(values))
            if policy == "error" and largest_change(comparisons) is Change.WRITE:
                raise GatherError(undeclared.discarded(dist.get_rank()))
        undeclared.warn_when_known(site, comparisons)

    @contextmanager
    def _written(self, slots: Sequence[Slot], modifier_rank: int) -> Iterator[None]:
        """The copies are stored only if the block ends without an error on any rank."""
        for function in self.ring.before_write:
            function()
        own = [slot for slot in slots if slot.flat.is_resident]
        self._writing = set(slots)
        try:
            with comm.Failures(self._world, _CALL, GatherError).together():
                for slot in own:
                    slot.give(slot.view.clone())
                yield
                if resized := [slot.name for slot in slots if slot.tensor.shape != slot.shape]:
                    raise GatherError(f"the block has changed the shape of {resized[0]}.")
            self.before_update()
            self.ring.supply.release_all()
            for slot in slots:
                values = slot.tensor.data.to(slot.flat.device, slot.flat.dtype).contiguous()
                dist.broadcast(values.view(-1).view(torch.uint8), modifier_rank)
                self._commit(slot, values)
                slot.give(values)
            self._store.shelf.advance()
        finally:
            self._writing = set()
            for slot in () if self.ring.is_dissolved else own:
                slot.give(slot.view)

    @torch.no_grad()
    def _commit(self, slot: Slot, values: torch.Tensor) -> None:
        """Master weights take only the elements that have changed."""
        piece = self.masters.pieces.get(slot) if self.masters else None
        if self.masters and piece and piece.start < piece.stop and not self.masters.is_own_master(slot.flat):
            old = piece.of_share(slot.flat.stored_share).view(-1).to(values.device)
            commit.copy_changes(piece.parameter.data.view(-1), piece.of_weight(values).view(-1), old, _SCRATCH)
        self._store.put(slot, values)
