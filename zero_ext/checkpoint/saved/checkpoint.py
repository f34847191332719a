"""A whole checkpoint, and the model in it by name."""

import functools
import math
from collections import defaultdict
from collections.abc import Callable, Container, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from zero_ext.checkpoint.saved import records
from zero_ext.checkpoint.saved.files import Files
from zero_ext.checkpoint.saved.names import SLICE
from zero_ext.checkpoint.saved.optimizer import Fragment, SavedOptimizer, Storage
from zero_ext.checkpoint.saved.ring import SavedRing
from zero_ext.checkpoint.saved.stage import SavedStage
from zero_ext.checkpoint.saved.tensors import SavedTensor


class SavedCheckpoint:
    """``label`` and ``replica`` say whose files to prefer: those that the loading rank would itself have written."""

    def __init__(self, files: Files, label: int = 0, replica: int = 0) -> None:
        self.files = files
        self.stage = functools.cache(lambda label: _stage(files, label, replica))
        has_own = files.matching(rf"(zero_pp_rank_\d+_)?mp_rank_{label:02d}_model_states\.pt")
        first: SavedStage = self.stage(label if has_own else 0)
        self.stage_count: int = first.header.get("mp_world_size", 1)
        self.home: SavedStage = first if first.label < self.stage_count else self.stage(0)
        self.layer_files: dict[int, list[str]] = defaultdict(list)  # one for each tensor-parallel slice
        for match in files.matching(r"layer_(\d+)-.*model_states\.pt"):
            self.layer_files[int(match[1])].append(match[0])

    @property
    def slices(self) -> int:
        """The tensor-parallel size. Files that are not known to be a pipeline's stages count as slices."""
        header = self.home.header
        if self.home.index:
            return self.home.index["tensor_parallel"][1]
        if self.layer_files:
            return max(map(len, self.layer_files.values()))
        if "num_experts" in header and (sizes := header.get("checkpoint_parallel_dimensions")):
            return sizes["tp_degree"]
        return self.stage_count

    def stages_of_slice(self, tensor_rank: int) -> list[SavedStage]:
        if not self.home.index:
            return list(map(self.stage, range(tensor_rank, self.stage_count, self.slices)))
        stages = map(self.stage, range(self.stage_count))
        return [stage for stage in stages if stage.index["tensor_parallel"][0] == tensor_rank]


def _stage(files: Files, label: int, replica: int) -> SavedStage:
    stage = SavedStage(files, label, replica)
    return SavedRing(files, label, replica) if records.RING_INDEX in stage.header else stage


class Trained(NamedTuple):
    """The stage and optimizer that had a parameter, and the name under which they did.

    If several had a slice each, they are those of the first. ``fragments(start, size)`` finds elements in all of them.
    """

    stage: SavedStage
    optimizer: SavedOptimizer
    name: str
    size: int
    fragments: Callable[[int, int], list[Fragment]]

    def cut(self, first: int, stop: int) -> "Trained":
        size = min(stop, self.size) - first
        return self._replace(size=size, fragments=lambda start, count: self.fragments(first + start, count))


def _joined(slices: list[tuple[int, Trained]]) -> Trained:
    """``slices`` has each one's start, in order."""

    def fragments(start: int, size: int) -> list[Fragment]:
        found = []
        for first, part in slices:
            if (begin := max(start, first)) < (end := min(start + size, first + part.size)):
                found += part.fragments(begin - first, end - begin)
        return found

    return slices[0][1]._replace(size=sum(part.size for _, part in slices), fragments=fragments)


class SavedModel:
    """One tensor-parallel slice of the model. ``layers`` and ``experts`` spare opening the files of all others.

    ``tied_layers`` lists the uses of each tied layer, for a checkpoint that does not record them.
    """

    def __init__(
        self,
        checkpoint: SavedCheckpoint,
        tensor_rank: int = 0,
        layers: Container[int] | None = None,
        experts: Container[int] | None = None,
        tied_layers: Mapping[str, Sequence[int]] | None = None,
    ) -> None:
        self.files, self.home = checkpoint.files, checkpoint.home
        self.stages = checkpoint.stages_of_slice(tensor_rank)
        if not self.home.index:
            _place_tied_layers(self.stages, tied_layers or {})
        self.stages.sort(key=lambda stage: stage is not self.home)  # it wins where several stages have one name
        self.values: dict[str, Any] = {}
        self._frozen: dict[str, SavedTensor] = {}
        self._first_names: dict[str, str] = {}
        for stage in reversed(self.stages):
            self.values.update(stage.whole_values(experts))
            self._frozen.update(stage.frozen_shards())
            self._first_names.update(stage.aliases())
        # Layer files are an earlier save's if every stage has its weights in its header.
        if not all(stage.module_state() for stage in self.stages):
            for number, names in sorted(checkpoint.layer_files.items()):
                if layers is None or number in layers:
                    state = self.files.open(names[min(tensor_rank, len(names) - 1)])
                    self.values.update({f"{number}.{key}": value for key, value in state.items()})

    def names(self) -> list[str]:
        """Of all weights and buffers, with the trained parameters that only ZeRO's shards hold."""
        groups = (group for stage in self.stages for group in stage.sharded_names())
        names = dict.fromkeys(name for name in (*self.values, *self._frozen, *groups) if not SLICE.fullmatch(name))
        return [*names, *(alias for alias, first in self._first_names.items() if first in names and alias not in names)]

    def _with_first_names(self, names: Iterable[str]) -> list[str]:
        return [each for name in names for each in (name, self._first_names.get(name)) if each]

    def frozen(self, names: Iterable[str]) -> SavedTensor | None:
        return next((self._frozen[name] for name in self._with_first_names(names) if name in self._frozen), None)

    def trained(self, names: Iterable[str]) -> Trained | None:
        """A name may be that of any slice, however the checkpoint has cut the weight."""
        for name in self._with_first_names(names):
            if match := SLICE.fullmatch(name):
                if whole := self.trained([match["whole"]]):
                    return whole.cut(int(match["start"]), int(match["stop"]))
            elif found := next(filter(None, (_trained_in(stage, name) for stage in self.stages)), None):
                return found
            elif slices := self._slices.get(name):
                held = [(start, part) for start, own, stage in slices if (part := _trained_in(stage, own))]
                return _joined(held) if len(held) == len(slices) else None
        return None

    @functools.cached_property
    def _slices(self) -> dict[str, list[tuple[int, str, SavedStage]]]:
        """For each weight that a ring has cut, the start, name and stage of each slice, in order."""
        slices = defaultdict(list)
        for stage in self.stages if self.home.index else ():
            for match in filter(None, map(SLICE.fullmatch, dict.fromkeys(stage.own_names()))):
                slices[match["whole"]].append((int(match["start"]), match[0], stage))
        return {name: sorted(parts, key=lambda part: part[0]) for name, parts in slices.items()}

    def master(self, names: Iterable[str]) -> SavedTensor | None:
        """The parameter's master weights, if the optimizer kept any apart from the parameter."""
        if (found := self.trained(names)) is None or found.optimizer.storage is Storage.PLAIN:
            return None

        def pieces(start: int, size: int) -> list[Any]:
            return [part.part_of(part.master.weights) for part in found.fragments(start, size)]

        name = match["whole"] if (match := SLICE.fullmatch(found.name)) else found.name
        shape = found.stage.shapes.get(name, getattr(self.values.get(name), "shape", ()))
        return SavedTensor(tuple(shape) if math.prod(shape) == found.size else (found.size,), pieces)


def _trained_in(stage: SavedStage, name: str) -> Trained | None:
    # The shapes spare opening a shard of every stage. Experts are listed under their numbers on one rank.
    may_hold = not stage.shapes or name in stage.shapes or "num_experts" in stage.header
    if not (may_hold and (optimizer := stage.optimizer) and name in optimizer.locations):
        return None
    return Trained(stage, optimizer, name, optimizer.locations[name].size, functools.partial(optimizer.fragments, name))


def _place_tied_layers(stages: list[SavedStage], tied_layers: Mapping[str, Sequence[int]]) -> None:
    """Deal a tied layer's uses, in order, to the stages that list one of its parameters."""
    for own_name, uses in tied_layers.items():
        holders = [stage for stage in stages if any(name.startswith(f"{own_name}.") for name in stage.own_names())]
        for position, use in enumerate(uses if holders else ()):
            stage = holders[position * (len(holders) - 1) // max(len(uses) - 1, 1)]
            stage.layer_names.setdefault(own_name, []).append(str(use))
