"""A ring's checkpoints. Each rank saves what it updates or stores, in the files that ``zero_to_fp32`` reads."""

import functools
from collections import OrderedDict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
import torch.distributed as dist
from deepspeed.accelerator import get_accelerator

from zero_ext import comm, expert_stacks, quantized
from zero_ext.checkpoint import masters as live
from zero_ext.checkpoint.saved import records
from zero_ext.checkpoint.saved.checkpoint import SavedCheckpoint, SavedModel
from zero_ext.checkpoint.saved.files import Files, random_state_name
from zero_ext.checkpoint.saved.optimizer import Storage
from zero_ext.checkpoint.saved.ring import INNER, PARTITIONS, VALUES
from zero_ext.checkpoint.view import ModelView, names_by_tensor
from zero_ext.engine_view import Engine
from zero_ext.errors import CheckpointError, warn
from zero_ext.pipe.checkpoint import random_state
from zero_ext.ring.calls.messages import pack, unpack
from zero_ext.ring.ring import Ring
from zero_ext.ring.update.masters import Masters
from zero_ext.ring.update.optimizer import RingOptimizer
from zero_ext.ring.weights import remote
from zero_ext.ring.weights.flat import Flat, Slot

_PURPOSE = "a ring's checkpoint"


class RingView(ModelView):
    is_pipeline = True  # no rank can save or load alone
    has_stock_layout = False

    def __init__(self, engine: Engine, ring: Ring) -> None:
        super().__init__(engine)
        self._ring = ring
        self._store = ring.store
        self._optimizer = engine.optimizer if isinstance(engine.optimizer, RingOptimizer) else None

    def state(self) -> dict[str, Any]:
        """Without the scales of quantized weights. A wrapper's own ``state_dict`` may rename or leave out."""
        with self._scales_at_hand():
            state = torch.nn.Module.state_dict(self.module, keep_vars=True)
        packed = {name for name, value in state.items() if quantized.is_packed(value)}
        return {key: value for key, value in state.items() if key in packed or quantized.weight_name(key) not in packed}

    def live_optimizer(self) -> live.LiveOptimizer | None:
        return None if self._optimizer is None else _LivePieces(self.engine, self._optimizer.masters)

    def can_be_unnamed_source(self, checkpoint: SavedCheckpoint) -> bool:
        return False

    def belongs_elsewhere(self, saved_name: str) -> bool:
        name = quantized.weight_name(saved_name)
        return name != saved_name and name in self._packed

    def stored_part(self, tensor: Any) -> tuple[int, torch.Tensor] | None:
        if (slot := self._store.slot_of(tensor)) is None:
            return None
        return slot.flat.stored_part(slot) if slot.flat.is_held else (0, torch.empty(0, dtype=slot.flat.dtype))

    def prepare_scales(self, saved: SavedModel) -> Callable[[], None]:
        """They lie in the flats, so the saved ones must be of the same kinds."""
        loads: list[tuple[Slot, torch.Tensor]] = []
        unpacked: list[tuple[torch.Tensor, torch.Tensor]] = []
        for name, weight in self._packed.items():
            if quantized.packs_on_loading(weight, saved.values.get(name)) and self._slot(weight).flat.is_held:
                unpacked.append((weight, saved.values[name]))
            found = {key: value for key, value in saved.values.items() if key != name == quantized.weight_name(key)}
            if found and name in saved.values and self._slot(weight).flat.is_held:
                scales = quantized.scales_in(found, weight)
                own = list(map(self._slot, quantized.scales_of(weight)))
                if scales is None or [tensor.shape for tensor in scales] != [slot.shape for slot in own]:
                    raise CheckpointError(
                        f"{name} was quantized with other settings there, such as another type or without double "
                        "quantization. Load the model with the quantization_config that it had."
                    )
                loads += zip(own, scales, strict=True)

        def load() -> None:
            for slot, values in loads:
                self._store.put(slot, values)
            for weight, values in unpacked:
                self._put_quantized(weight, values)

        return load

    def added_files(self) -> dict[str, object]:
        return {random_state_name(dist.get_rank()): random_state.capture(self._layout(self._ring.grid.stages))}

    def prepare_added_files(self, files: Files) -> Callable[[], None]:
        """Every rank draws for its own batch, whatever the number of stages."""
        name = random_state_name(dist.get_rank())
        saved = records.checked(files.open(name), name) if name in files else {}
        stages = saved["layout"][1][1] if saved else 1
        return functools.partial(random_state.restore, self._layout(stages), saved)

    def contents(self, exclude_frozen: bool) -> tuple[dict[str, object], dict[str, object]]:
        """Collective. The model's entries for the header, and this rank's own file."""
        state, rank = self.state(), self._ring.grid.rank
        masters = self._optimizer.masters if self._optimizer else None
        numbers = {slot: number for number, slot in enumerate(masters.pieces if masters else ())}
        shapes, partitions, shared, others = [], [], {}, OrderedDict[str, Any]()
        index: dict[str, dict[str, object]] = {"parts": {}, "pieces": {}}
        for first, *further in names_by_tensor(state):
            value = state[first]
            slot = self._store.slot_of(value)
            if slot is None:
                others.update(dict.fromkeys([first, *further], value.detach() if torch.is_tensor(value) else value))
            elif not quantized.is_packed(value) and (slot in numbers or value.requires_grad or not exclude_frozen):
                shapes.append({first: slot.shape})
                shared.update(dict.fromkeys(further, first))
                index["parts"][first] = [list(part) for part in _savers(slot)]
                partitions.append(self._partition(slot, masters))
                if masters and slot in numbers:
                    index["pieces"][first] = [masters.pieces[slot].group, numbers[slot]]
        packed = {} if exclude_frozen else self._own_packed()
        heard = comm.world(_PURPOSE).distinct(pack(list(packed)))
        index[VALUES] = {name: givers[0] for text, givers in heard.items() for name in unpack(text)}
        header: dict[str, object] = {
            "module": others,
            "buffer_names": [name for name, value in others.items() if torch.is_tensor(value)],
            "param_shapes": shapes,
            "shared_params": shared,
            records.RING_INDEX: records.versioned(**index),
        }
        own = {"zero_stage": 2, "partition_count": dist.get_world_size(), PARTITIONS: partitions}
        own[VALUES] = {**(others if rank else {}), **packed}
        if self._optimizer is not None:
            own.update({INNER: self._optimizer.optimizer.state_dict(), **self._optimizer.scale_state()})
        return header, own

    def on_rank_0(self, wanted: Callable[[str, torch.Tensor], bool]) -> dict[str, object] | None:
        """Collective. The model's state in host memory, with the ``wanted`` weights. The other ranks get None."""
        state, is_first = self.state(), self._ring.grid.rank == 0
        whole: dict[str, object] = OrderedDict()
        for names in names_by_tensor(state):
            value = state[names[0]]
            if isinstance(value, torch.nn.Parameter) and not wanted(names[0], value):
                continue
            if quantized.is_packed(value):
                whole.update(self._collected_packed(names[0], value, is_first))
                continue
            if (slot := self._store.slot_of(value)) is not None:
                value = value.detach() if slot.is_gathered else self._store.collect_values(slot)
            if is_first:
                whole.update(dict.fromkeys(names, _on_host(value)))
        return whole if is_first else None

    def unfetched_on_host(self) -> dict[str, object]:
        """On this rank alone. Each weight is fetched when it is read, which must be before the next step."""
        state = self.module.state_dict(keep_vars=True)
        for names in names_by_tensor(state):
            value = state[names[0]]
            if (slot := self._store.slot_of(value)) is not None:
                value = remote.alias(slot.source, slot.shape, torch.empty(0, dtype=value.dtype, device="cpu"))
            state.update(dict.fromkeys(names, value if slot else _on_host(value)))
        return state

    @functools.cached_property
    def _packed(self) -> dict[str, torch.Tensor]:
        return {name: weight for name, weight in self.module.named_parameters() if quantized.is_packed(weight)}

    def _slot(self, tensor: torch.Tensor) -> Slot:
        slot = self._store.slot_of(tensor)
        assert slot is not None
        return slot

    def _put_quantized(self, weight: torch.Tensor, experts: torch.Tensor) -> None:
        warn(quantized.ROUNDS_EXPERTS)
        new = expert_stacks.pack(lambda start, stop: experts[start:stop], experts.shape, weight, self._ring.grid.device)
        for own, values in zip((weight, *quantized.scales_of(weight)), (new, *quantized.scales_of(new)), strict=True):
            self._store.put(self._slot(own), values.data)

    def _layout(self, stages: int) -> list[object]:
        return [get_accelerator().device_name(), ["pipe", stages], ["data", dist.get_world_size() / stages]]

    def _partition(self, slot: Slot, masters: Masters | None) -> torch.Tensor:
        """Torch saves all of the memory that a tensor is a view of, so one of a whole flat is copied."""
        flat, rank = slot.flat, self._ring.grid.rank
        if masters and slot in masters.pieces:
            part = masters.pieces[slot].parameter.detach().view(-1)
            is_shared = flat.is_held and masters.is_own_master(flat) and flat.team.size > 1 and not flat.is_sharded
            return part.to("cpu", copy=True) if is_shared or not len(part) else part
        saves = any(saver == rank for saver, _, _ in _savers(slot))
        return flat.stored_part(slot)[1] if saves else torch.empty(0, dtype=flat.dtype, device="cpu")

    def _own_packed(self) -> dict[str, object]:
        rank = self._ring.grid.rank
        names = [name for name, weight in self._packed.items() if self._slot(weight).flat.holders[0] == rank]
        with self._scales_at_hand():
            return {key: value for name in names for key, value in self._entries_of(name).items()}

    def _entries_of(self, name: str) -> dict[str, object]:
        prefix = name.rpartition(".")[0]
        state = self.module.get_submodule(prefix).state_dict(prefix=f"{prefix}.")
        return {key: value for key, value in state.items() if quantized.weight_name(key) == name}

    def _collected_packed(self, name: str, weight: torch.Tensor, is_wanted: bool) -> dict[str, object]:
        slots = [slot for slot in map(self._slot, (weight, *quantized.scales_of(weight))) if not slot.is_gathered]
        values = {slot: self._store.collect_values(slot) for slot in slots}
        with self._scales_at_hand(values):
            return {key: _on_host(value) for key, value in self._entries_of(name).items() if is_wanted}

    @contextmanager
    def _scales_at_hand(self, values: dict[Slot, torch.Tensor] | None = None) -> Iterator[None]:
        """bitsandbytes reads a scale for its ``state_dict``. Another rank's is then blank, and is not fetched."""
        if values is None:
            tensors = (part for weight in self._packed.values() for part in (weight, *quantized.scales_of(weight)))
            values = {slot: _own_or_blank(slot) for slot in map(self._slot, tensors) if not slot.is_gathered}
        for slot, tensor in values.items():
            slot.give(tensor)
        try:
            yield
        finally:
            for slot in values:
                slot.give(slot.view) if slot.flat.is_resident else slot.take_away()


class _LivePieces(live.LiveOptimizer):
    def __init__(self, engine: Engine, masters: Masters) -> None:
        self._pieces = list(masters.pieces.values())
        self._masters = masters
        super().__init__(engine)

    def _layout(self) -> tuple[Storage, list[list[object]]]:
        numbers = range(len(self.inner.param_groups))
        return Storage.PER_PARAMETER, [[p.slot.tensor for p in self._pieces if p.group == number] for number in numbers]

    @functools.cached_property
    def masters(self) -> list[live.Master]:
        slots = [live.Slot(piece.slot.tensor, piece.start, piece.stop - piece.start, 0) for piece in self._pieces]
        return [live.Master(p.parameter, p.group, [slot]) for p, slot in zip(self._pieces, slots, strict=True)]


def _savers(slot: Slot) -> Iterator[tuple[int, int, int]]:
    flat: Flat = slot.flat
    return flat.shares_of(slot) if flat.is_trained or flat.is_sharded else iter([(flat.holders[0], 0, slot.size)])


def _own_or_blank(slot: Slot) -> torch.Tensor:
    if slot.flat.is_held:
        return slot.flat.stored_part(slot)[1].view(slot.shape)
    return torch.zeros((), dtype=slot.flat.dtype, device="cpu").expand(slot.shape)


def _on_host(value: object) -> Any:
    return value.detach().to("cpu", copy=True) if torch.is_tensor(value) else value
