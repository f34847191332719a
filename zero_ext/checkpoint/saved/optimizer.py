"""Finds each parameter's master weights and optimizer state, whichever of DeepSpeed's optimizers saved them."""

import enum
import functools
import itertools
import math
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch

from zero_ext.checkpoint.saved import records
from zero_ext.checkpoint.saved.files import Files, optimizer_suffix
from zero_ext.checkpoint.saved.names import EXPERT, LayerNames, whole_model_names, with_global_expert
from zero_ext.checkpoint.saved.tensors import cut
from zero_ext.errors import CheckpointError

_MOMENTS = ("exp_avg", "momentum_buffer", "square_avg", "sum")
Groups = list[list[tuple[Any, int]]]  # the name and size of each parameter, in the order in which they are stored


class Storage(enum.Enum):
    """How an optimizer lays out its masters. The value is the key under which it saves them."""

    PLAIN = ""  # the parameters themselves
    PER_PARAMETER = "fp32_groups"  # fp16 or bf16 without ZeRO
    FLAT = "fp32_groups_flat"  # the same with a fused optimizer: each group is one tensor
    PARTITIONED = "single_partition_of_fp32_groups"  # ZeRO-1, ZeRO-2, bf16: that tensor is cut between the replicas
    SHARDED = "fp32_flat_groups"  # ZeRO-3: each parameter is cut between the replicas

    @property
    def is_flat(self) -> bool:
        return self not in (Storage.PLAIN, Storage.PER_PARAMETER)


class SavedMaster(NamedTuple):
    """``sizes`` are those that a tensor of ``state`` has if it holds a value for each element, with padding or not."""

    weights: Any  # None where the parameter is its own master
    state: dict[str, Any]
    sizes: tuple[int, ...]


class Fragment(NamedTuple):
    """Consecutive elements of a parameter, and where they begin in a master."""

    master: SavedMaster
    offset: int
    size: int

    def part_of(self, tensor: torch.Tensor) -> torch.Tensor:
        return tensor.detach().reshape(-1)[self.offset : self.offset + self.size]


class Location(NamedTuple):
    """A parameter begins at ``start`` in a run of partitions of ``length``, which ``owners`` hold in this order.

    Each owner has its partition at ``base`` in its master number ``master``.
    """

    master: int
    size: int
    start: int
    length: int
    base: int
    owners: Sequence[int]


def offsets_in_group(sizes: Sequence[int], paddings: Sequence[int] = ()) -> list[int]:
    padded = (size + padding for size, padding in itertools.zip_longest(sizes, paddings, fillvalue=0))
    return list(itertools.accumulate(padded, initial=0))[:-1]


class SavedOptimizer:
    """``parts`` names the file of each replica, or of each expert-parallel rank, and the key in it."""

    def __init__(
        self, files: Files, header: dict[str, Any], parts: list[tuple[str, str]], sample: int, layer_names: LayerNames
    ) -> None:
        self._files, self._header, self._parts, self._layer_names = files, header, parts, layer_names
        self.sample: dict[str, Any] = self._part(sample)
        self.storage = next((storage for storage in Storage if storage.value in self.sample), Storage.PLAIN)
        self.replicas = len(parts)
        self.paddings: list[list[int]] = self.sample.get("param_alignment_paddings", [])
        self.groups = self._named_groups()
        self._masters: dict[tuple[int, int], SavedMaster] = {}

    @classmethod
    def find(
        cls, files: Files, header: dict[str, Any], label: int, replica: int, layer_names: LayerNames
    ) -> "SavedOptimizer | None":
        """None if the stage was saved without an optimizer, or its optimizer's files have been removed."""
        suffix, own = optimizer_suffix(label), header.get("optimizer")
        shards = (f"zero_pp_rank_{number}_{suffix}" for number in range(header.get("dp_world_size", 1)))
        parts = [(files.newest(name, f"bf16_{name}"), "optimizer_state_dict") for name in shards]
        present = [number for number, (name, _) in enumerate(parts) if name in files]
        experts = [f"expp_rank_{n}_{suffix}" for n in range(len(files.matching(rf"expp_rank_\d+_{suffix}")))]
        if experts and not header.get("param_shapes"):
            # DeepSpeed 0.18 lists no shapes for an MoE model, and under ZeRO leaves these files without state.
            own = files.open(experts[0])["optimizer"] or {Storage.PARTITIONED.value: None}
        if header.get("param_shapes") or Storage.PARTITIONED.value in (own or ()):
            sample = replica if replica in present else min(present, default=None)
            return None if sample is None else cls(files, header, parts, sample, layer_names)
        if experts:
            return cls(files, header, [(name, "optimizer") for name in experts], 0, layer_names)
        return cls(files, header, [("", "optimizer")], 0, layer_names) if own else None

    def _part(self, number: int) -> dict[str, Any]:
        name, key = self._parts[number]
        return (self._files.open(name) if name else self._header)[key]

    def open_part(self, replica: int) -> None:
        """Raises if the file with this replica's state is absent or damaged."""
        self._part(replica % self.replicas)

    @property
    def is_elastic(self) -> bool:
        return isinstance(self.sample.get("base_optimizer_state"), list)

    def _inner(self, part: dict[str, Any]) -> dict[str, Any]:
        """The state of the optimizer that DeepSpeed wrapped, in torch's form."""
        inner = part.get("base_optimizer_state") or part.get("optimizer_state_dict") or part
        if not self.is_elastic:
            return inner
        step = {"step": part["base_optimizer_state_step"]} if "base_optimizer_state_step" in part else {}
        return {"state": dict(enumerate(inner)), "param_groups": [{"params": [n], **step} for n in range(len(inner))]}

    @property
    def param_groups(self) -> list[dict[str, Any]]:
        return self._inner(self.sample).get("param_groups", [])

    def _named_groups(self) -> Groups | None:
        if shapes := self._header.get("param_shapes"):
            return [[(name, math.prod(shape)) for name, shape in group.items()] for group in shapes]
        if index := records.checked(self._header.get(records.PARAMETER_INDEX), records.PARAMETER_INDEX):
            return [[(name, size) for name, size in group] for group in index["groups"]]
        config = self._header.get("ds_config")
        shuffled = isinstance(config, dict) and config.get("zero_optimization", {}).get("round_robin_gradients")
        if self.storage is not Storage.PARTITIONED or (shuffled and "zero_stage" in self.sample):
            return None
        # The names are then only in each replica's list of what it holds, as for stock's bf16 optimizer without ZeRO.
        sizes: list[Counter[str]] = [Counter() for _ in self.param_groups]
        for part in map(self._part, range(self.replicas)):
            for group, mapping in zip(sizes, part["param_slice_mappings"], strict=True):
                group.update({name: address.numel for name, address in mapping.items()})
        copies = [self.replicas // self._partitions(number) for number in range(len(sizes))]  # several for experts
        return [[(name, size // n) for name, size in group.items()] for group, n in zip(sizes, copies, strict=True)]

    def fits(self, groups: Groups, compare_sizes: bool) -> bool:
        """Whether unnamed parameters can be those of ``groups``, in order, going by their number and sizes."""
        sizes = [[size for _, size in group] for group in groups]
        if self.storage is Storage.FLAT:
            return list(map(sum, sizes)) == [master.numel() for master in self.sample[self.storage.value]]
        if list(map(len, sizes)) != [len(group["params"]) for group in self.param_groups]:
            return False
        pairs = zip(self._shown_sizes(), itertools.chain(*sizes), strict=True)
        return not compare_sizes or all(shown in (None, size) for shown, size in pairs)

    def name_groups(self, groups: Groups | None) -> None:
        self.groups = groups
        self._masters.clear()
        vars(self).pop("locations", None)

    @property
    def is_blank(self) -> bool:
        """Whether it holds nothing that could be one parameter's and not another's, as with plain SGD."""
        has_state = any(self._inner(self.sample)["state"].values())
        return self.storage is Storage.PLAIN and len(self.param_groups) == 1 and not has_state

    @property
    def shows_sizes(self) -> bool:
        return not self.storage.is_flat and any(self._shown_sizes())

    def _shown_sizes(self) -> list[int | None]:
        """Of the unnamed parameters, where their masters or the usual optimizers' state show them."""
        if self.storage is Storage.PER_PARAMETER:
            return [master.numel() for master in itertools.chain(*self.sample[self.storage.value])]
        state = self._inner(self.sample)["state"] if self.param_groups else {}
        states = (state.get(number, {}) for group in self.param_groups for number in group["params"])
        return [next((own[key].numel() for key in _MOMENTS if torch.is_tensor(own.get(key))), None) for own in states]

    @functools.cached_property
    def locations(self) -> dict[str, Location]:
        """By the name that each parameter has in the whole model."""
        names = (name or "" for group in self.groups or () for name, _ in group)
        experts = {(match["layer"], match["number"]) for name in names if (match := EXPERT.fullmatch(name))}
        experts_per_rank = Counter(layer for layer, _ in experts)
        locations = {}
        for name, location in self._own_locations():
            # Replicas take turns as expert-parallel ranks, and each expert is cut between those that hold it.
            holders = self._partitions(location.master) if name and EXPERT.fullmatch(name) else self.replicas
            for rank in range(turns := self.replicas // holders):
                first_experts = {layer: rank * count for layer, count in experts_per_rank.items()}
                own = name and with_global_expert(name, first_experts)
                for whole_name in whole_model_names(own, self._layer_names):
                    locations[whole_name] = location._replace(owners=range(rank, self.replicas, turns))
        return locations

    def _partitions(self, master: int) -> int:
        count = self.sample.get("partition_count", 1)
        return count[master] if isinstance(count, list) else count

    def _own_locations(self) -> Iterator[tuple[str | None, Location]]:
        number = itertools.count()
        for index, group in enumerate(self.groups or ()):
            lengths = [-(-size // self._partitions(index)) for _, size in group]
            starts = offsets_in_group([size for _, size in group], self.paddings[index] if self.paddings else ())
            for (name, size), length, start, base in zip(
                group, lengths, starts, offsets_in_group(lengths), strict=True
            ):
                if self.storage is Storage.PARTITIONED:
                    yield name, Location(index, size, start, self._flat_sizes(self.sample, index)[-1], 0, ())
                elif self.storage.is_flat:
                    yield name, Location(index, size, 0, length, base, ())
                else:
                    yield name, Location(next(number), size, 0, size, 0, ())

    def _flat_sizes(self, part: dict[str, Any], master: int) -> tuple[int, int]:
        """ZeRO-1 and ZeRO-2 strip the padding from their master weights, but not from their state."""
        size = part[self.storage.value][master].numel()
        return size, size + (part["group_paddings"][master] if {"zero_stage", "group_paddings"} <= set(part) else 0)

    def group_of(self, name: str) -> int:
        return self._group_numbers[self.locations[name].master]

    @functools.cached_property
    def _group_numbers(self) -> dict[int, int]:
        return {master: number for number, group in enumerate(self.param_groups) for master in group["params"]}

    def fragments(self, name: str, start: int, size: int) -> list[Fragment]:
        """Where these elements of the flattened parameter are. It opens no other replica's file."""
        location, fragments = self.locations[name], []
        for number, offset, count in cut(location.start + start, size, location.length):
            owner = location.owners[number]
            master = self._master(owner, location.master, location.size)
            if master.weights is not None and master.weights.numel() < location.base + offset + count:
                path = self._files.path(self._parts[owner][0])
                raise CheckpointError(f"{path} lacks the master weights of {name}, as after a save with NVMe offload.")
            fragments.append(Fragment(master, location.base + offset, count))
        return fragments

    def _master(self, owner: int, number: int, parameter_size: int) -> SavedMaster:
        if (owner, number) not in self._masters:
            part = self._part(owner)
            weights = part.get(self.storage.value)
            if self.storage is Storage.PER_PARAMETER:
                weights = list(itertools.chain(*part[self.storage.value]))
            sizes = self._flat_sizes(part, number) if self.storage.is_flat else (parameter_size,)
            state = self._inner(part)["state"].get(number, {})
            self._masters[owner, number] = SavedMaster(weights[number] if weights else None, state, sizes)
        return self._masters[owner, number]
