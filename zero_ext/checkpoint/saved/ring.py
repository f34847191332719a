"""Reads a ring's checkpoint. It has ZeRO-2's files, with a group for each weight and partitions of unequal sizes."""

import functools
from collections.abc import Container, Iterable, Iterator
from typing import Any

import torch

from zero_ext.checkpoint.saved import records
from zero_ext.checkpoint.saved.files import Files, optimizer_suffix
from zero_ext.checkpoint.saved.optimizer import Fragment, Location, SavedMaster, SavedOptimizer, Storage
from zero_ext.checkpoint.saved.stage import SavedStage
from zero_ext.checkpoint.saved.tensors import SavedTensor

PARTITIONS = Storage.PARTITIONED.value
INNER = "optimizer_state_dict"
VALUES = "values"  # a rank's buffers, and the quantized weights that it saves


class SavedRing(SavedStage):
    def __init__(self, files: Files, label: int, replica: int) -> None:
        super().__init__(files, label, replica)
        self.ring_index = records.checked(self.header[records.RING_INDEX], records.RING_INDEX)
        self.ranks: int = self.header["dp_world_size"]
        self._positions = {name: position for position, name in enumerate(self.shapes)}

    @functools.cached_property
    def optimizer(self) -> SavedOptimizer | None:
        return _RingOptimizer(self, self._replica % self.ranks) if self.ring_index["pieces"] else None

    def part(self, rank: int) -> dict[str, Any]:
        name = f"zero_pp_rank_{rank}_{optimizer_suffix(0)}"
        return self.files.open(self.files.newest(name, f"bf16_{name}"))[INNER]

    def parts_of(self, name: str, start: int, size: int) -> Iterator[tuple[int, torch.Tensor, int, int]]:
        """For each rank that has some of these elements: its tensor, and their offset in it and their count."""
        for rank, first, stop in self.ring_index["parts"][name]:
            begin = max(start, first)
            end = min(start + size, stop)
            if begin < end:
                yield rank, self.part(rank)[PARTITIONS][self._positions[name]], begin - first, end - begin

    def sharded_names(self) -> Iterable[str]:
        return self.shapes

    def whole_values(self, experts: Container[int] | None) -> Iterator[tuple[str, Any]]:
        """Buffers may differ between the ranks, and each gets its own back."""
        own = self.part(self._replica)[VALUES] if self._replica < self.ranks else {}
        yield from ((name, own.get(name, value)) for name, value in self.module_state().items())
        yield from ((name, self.part(rank)[VALUES][name]) for name, rank in self.ring_index[VALUES].items())

    def frozen_shards(self) -> Iterator[tuple[str, SavedTensor]]:
        for name, shape in self.shapes.items():
            if name not in self.ring_index["pieces"]:
                yield name, SavedTensor(tuple(shape), functools.partial(self._frozen_pieces, name))

    def aliases(self) -> Iterator[tuple[str, str]]:
        return iter(self.header["shared_params"].items())

    def _frozen_pieces(self, name: str, start: int, size: int) -> list[torch.Tensor]:
        return [tensor[offset : offset + count] for _, tensor, offset, count in self.parts_of(name, start, size)]


class _RingOptimizer(SavedOptimizer):
    """Every rank's optimizer has a piece of every weight, under the same number. Most of them are empty."""

    def __init__(self, stage: SavedRing, sample: int) -> None:
        self._stage = stage
        self._pieces: dict[str, list[int]] = stage.ring_index["pieces"]
        self._masters = {}
        self.sample = stage.part(sample)
        self.storage = Storage.PER_PARAMETER
        self.replicas = stage.ranks
        self.paddings = []
        self.groups = [[] for _ in self.param_groups]
        for name, (group, _) in self._pieces.items():
            self.groups[group].append((name, stage.shapes[name].numel()))

    @functools.cached_property
    def locations(self) -> dict[str, Location]:
        shapes = self._stage.shapes
        return {name: Location(number, shapes[name].numel(), 0, 0, 0, ()) for name, (_, number) in self._pieces.items()}

    def group_of(self, name: str) -> int:
        return self._pieces[name][0]

    def fragments(self, name: str, start: int, size: int) -> list[Fragment]:
        number, fragments = self._pieces[name][1], []
        for rank, weights, offset, count in self._stage.parts_of(name, start, size):
            if (rank, number) not in self._masters:
                state = self._stage.part(rank)[INNER]["state"].get(number, {})
                self._masters[rank, number] = SavedMaster(weights, state, (weights.numel(),))
            fragments.append(Fragment(self._masters[rank, number], offset, count))
        return fragments
