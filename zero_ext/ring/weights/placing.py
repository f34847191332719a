"""At ``initialize``: sorts a model's weights into flats, and gives each holder its part, a weight at a time."""

import copy
import pickle
from collections import defaultdict
from collections.abc import Callable, Container, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import nn

from zero_ext import comm, quantized
from zero_ext.errors import ConfigError
from zero_ext.ring.library import Library
from zero_ext.ring.weights import remote
from zero_ext.ring.weights.flat import Flat, Slot, Unit
from zero_ext.ring.weights.store import Store
from zero_ext.tensors import become
from zero_ext.zero3 import unsharding
from zero_ext.zero3.params import is_sharded

_PURPOSE = "placing the ring's weights"
_BROADCAST_BYTES = 2**24
_LARGE_OUTER_SHARE = 8  # a matrix with an eighth of the outer weights is a unit, which can leave the device by itself


class Weight(NamedTuple):
    tensor: nn.Parameter
    name: str
    shape: torch.Size
    dtype: torch.dtype  # that it has under the engine
    is_trained: bool

    @property
    def nbytes(self) -> int:
        return self.shape.numel() * self.dtype.itemsize


def weights_by_unit(
    model: nn.Module,
    layers: Sequence[nn.Module],
    trained: Container[torch.Tensor],
    dtype_of: Callable[[str, torch.Tensor], torch.dtype],
) -> list[list[Weight]]:
    """Each layer's own, and then the outer ones. A weight that has a place outside one layer is outer."""
    numbers = {layer: number for number, layer in enumerate(layers)}
    users: dict[torch.Tensor, set[int | None]] = defaultdict(set)
    for tensor, number in _users(model, numbers, None):
        users[tensor].add(number)
    units: list[list[Weight]] = [[] for _ in layers]
    outer: list[Weight] = []
    for name, tensor in model.named_parameters():
        shape = torch.Size(getattr(tensor, "ds_shape", tensor.shape))
        weight = Weight(tensor, name, shape, dtype_of(name, tensor), tensor in trained and tensor.requires_grad)
        number = users[tensor].pop() if len(users[tensor]) == 1 else None
        if shape.numel():
            (outer if number is None else units[number]).append(weight)
    large = sum(weight.nbytes for weight in outer) / _LARGE_OUTER_SHARE
    alone = {weight.name for weight in outer if len(weight.shape) == 2 and weight.nbytes >= large}
    units += [[weight] for weight in outer if weight.name in alone]
    return [*units, [weight for weight in outer if weight.name not in alone]]


def _users(
    module: nn.Module, numbers: Mapping[nn.Module, int], number: int | None
) -> Iterator[tuple[nn.Parameter, int | None]]:
    number = numbers.get(module, number)
    yield from ((weight, number) for weight in module.parameters(recurse=False))
    for child in module.children():
        yield from _users(child, numbers, number)


def check_weights(model: nn.Module, library: Library) -> None:
    for name, weight in model.named_parameters():
        if isinstance(weight, remote.Remote) or library.is_unread(weight):
            continue
        if weight.is_meta:
            raise ConfigError(
                f"{name} is on the meta device, and no file holds it. Create it on the CPU. For a model that one rank "
                "cannot hold, use deepspeed.zero.Init or zero_ext.hf.from_pretrained."
            )
        is_wrapper = type(weight).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__
        if is_wrapper or weight.layout is not torch.strided:
            raise ConfigError(f"{name} is a {type(weight).__name__} with no plain memory, which the ring cannot store.")
        unsharding.check(weight)


class Placer:
    """``may_cut`` says whether the optimizer can update part of a weight. ``earlier`` is an earlier engine's store."""

    def __init__(self, model: nn.Module, library: Library, store: Store, may_cut: bool, earlier: Store | None) -> None:
        self._model = model
        self._library = library
        self._store = store
        self._grid = store.grid
        self._may_cut = may_cut
        self._earlier = earlier
        self._loads: dict[tuple[int, ...], list[int]] = {}
        self._world = comm.world(_PURPOSE)

    def place(
        self, weights: Sequence[Weight], owner: int | None, shards: bool, on_host: Callable[[Flat], bool]
    ) -> None:
        """Collective. Adds the next unit."""
        grid = self._grid
        unit = Unit(len(self._store.units), owner)
        self._store.units.append(unit)
        holders = grid.world.ranks if owner is None else grid.holders_of(owner)
        groups: dict[tuple[bool, bool, torch.dtype], list[Slot]] = defaultdict(list)
        for weight in weights:
            if quantized.is_packed(weight.tensor):
                self._prepare_packed(weight, owner)
                for index, tensor in enumerate([weight.tensor, *quantized.scales_of(weight.tensor)]):
                    name = f"{weight.name} (scales {index})" if index else weight.name
                    groups[False, True, tensor.dtype].append(Slot(tensor, name, tensor.shape))
            else:
                groups[weight.is_trained, False, weight.dtype].append(Slot(weight.tensor, weight.name, weight.shape))
        for (is_trained, is_packed, dtype), slots in groups.items():
            loads = self._loads.setdefault(holders, [0] * len(holders)) if is_trained and not self._may_cut else None
            flat = Flat(slots, dtype, grid.device, holders, grid.world if owner is None else grid.peers, loads)
            flat.is_trained = is_trained
            flat.is_sharded = shards and len(holders) > 1 and not is_packed  # scales would not follow their shards
            self._store.add(unit, flat)
        for flat in unit.flats:
            flat.allocate(on_host(flat))
            self._fill(flat, is_packed=any(quantized.is_packed(slot.tensor) for slot in flat.slots))
        self._release_earlier()

    def _fill(self, flat: Flat, is_packed: bool) -> None:
        """The values are those of rank 0, as under DeepSpeed, for ranks that were seeded differently."""
        is_own = [self._is_own_copy(slot) and not is_packed for slot in flat.slots]
        from_files = self._world.max(*(not own for own in is_own))
        failures = comm.Failures(self._world, "Placing the model's weights", ConfigError)
        for slot, is_common in zip(flat.slots, from_files, strict=True):
            if is_sharded(slot.tensor):
                self._store.put(slot, unsharding.take_whole(slot.tensor, flat.device))
            elif not is_common:
                self._copy_from_first_rank(slot)
            elif flat.is_held:
                failures.holding(self._read)(slot)
            _make_plain(slot)
        flat.show()
        failures.raise_together()

    def _is_own_copy(self, slot: Slot) -> bool:
        tensor = slot.tensor
        is_scale = not isinstance(tensor, nn.Parameter)
        return not (is_scale or isinstance(tensor, remote.Remote) or self._library.is_unread(tensor))

    def _read(self, slot: Slot) -> None:
        if isinstance(slot.tensor, remote.Remote):
            self._store.put(slot, remote.source_of(slot.tensor).read())
            return
        if self._library.is_unread(slot.tensor):
            self._library.load(self._model, [slot.name], torch.device("cpu"), slot.flat.dtype)
        self._store.put(slot, slot.tensor.data)

    def _copy_from_first_rank(self, slot: Slot) -> None:
        flat, own = slot.flat, slot.tensor.data.reshape(-1)
        if self._grid.world.size == 1:
            return self._store.put(slot, own)
        first, target = flat.stored_part(slot) if flat.is_held else (0, own[:0])
        step = _BROADCAST_BYTES // flat.dtype.itemsize
        for start in range(0, slot.size, step):
            part = own[start : start + step].to(flat.device, flat.dtype, copy=True)
            dist.broadcast(part.view(torch.uint8), 0)
            begin = max(start, first)
            end = min(start + len(part), first + len(target))
            if begin < end:
                target[begin - first : end - first] = part[begin - start : end - start]

    def _prepare_packed(self, weight: Weight, owner: int | None) -> None:
        """Only its holders quantize a weight. The other ranks learn from them which scales it has."""
        grid, tensor = self._grid, weight.tensor
        module = self._model.get_submodule(weight.name.rpartition(".")[0])
        is_holder = owner in (None, grid.stage)
        with comm.Failures(self._world, "Quantizing the model", ConfigError).together():
            if is_holder:
                for part in (tensor, *quantized.scales_of(tensor)):
                    if isinstance(part, remote.Remote):
                        remote.make_local(part)
                self._library.load(self._model, [weight.name], grid.device, None)
                _set_scales(module, tensor, _scales_with(tensor, torch.Tensor.clone))  # some tables are shared
        if owner is None or grid.stages == 1:
            return
        outline = b""
        if is_holder:
            scales = _scales_with(tensor, lambda part: part.to("meta"))
            outline = pickle.dumps((tensor.shape, tensor.dtype, scales))
        outline = comm.group(grid.ring.ranks, _PURPOSE).broadcast(outline, grid.ring.ranks[owner])
        if not is_holder:
            shape, dtype, scales = pickle.loads(outline)
            kind = quantized.original_class(type(tensor))
            become(tensor, torch.Tensor._make_subclass(kind, remote.placeholder(shape, dtype, grid.device), False))
            vars(tensor).pop("_is_param", None)
            vars(tensor).update(scales)
            on_device = _scales_with(tensor, lambda part: remote.placeholder(part.shape, part.dtype, grid.device))
            _set_scales(module, tensor, on_device)

    def _release_earlier(self) -> None:
        """Each unit ends with a vote, so no rank reads these any more."""
        for flat in self._earlier.flats if self._earlier else ():
            weights = [slot.tensor for slot in flat.slots if isinstance(slot.tensor, nn.Parameter)]
            if flat.stored is not None and weights and all(map(self._store.slot_of, weights)):
                self._earlier.forget(flat)  # type: ignore[union-attr]


def _make_plain(slot: Slot) -> None:
    """An ordinary tensor on the device, which has let go of the memory or the file that it came from."""
    tensor = slot.tensor
    empty = remote.placeholder(tuple(slot.shape), slot.flat.dtype, slot.flat.device)
    if vars(tensor).pop("_is_param", False):
        become(tensor, nn.Parameter(empty, tensor.requires_grad))
    if tensor.is_leaf:
        tensor.grad = None
    slot.give(empty)


def _scales_with(weight: torch.Tensor, change: Callable[[torch.Tensor], torch.Tensor]) -> dict[str, object]:
    """A copy of what bitsandbytes has put on a packed weight, with each tensor changed."""
    changed = {id(part): change(part) for part in quantized.scales_of(weight)}
    plain = (bool, int, str, torch.dtype)
    own = {key: value for key, value in vars(weight).items() if key in ("quant_state", "SCB") or type(value) in plain}
    return copy.deepcopy(own, changed)


def _set_scales(module: Any, weight: torch.Tensor, scales: dict[str, object]) -> None:
    vars(weight).update(scales)
    if "SCB" in scales:
        vars(weight)["CB"] = None
        vars(module.state).update(CB=None, SCB=scales["SCB"])
        if _point_at_weight not in module._forward_pre_hooks.values():
            module.register_forward_pre_hook(_point_at_weight)
        quantized.let_go_of_inputs(module)
    elif hasattr(module, "quant_state"):
        module.quant_state = scales["quant_state"]
        module.support_avx512bf16_for_cpu = False


def _point_at_weight(layer: Any, _: object) -> None:
    """An 8-bit layer computes with its state's reference to the weight's memory, which changes as the weight moves."""
    layer.state.CB = layer.weight.data
