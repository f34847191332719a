"""One model-parallel rank's header, and the weights that go with it."""

import functools
from collections.abc import Container, Iterable, Iterator
from typing import Any

import torch

from zero_ext.checkpoint.saved import records
from zero_ext.checkpoint.saved.files import Files, header_name, optimizer_suffix
from zero_ext.checkpoint.saved.names import whole_model_names
from zero_ext.checkpoint.saved.optimizer import SavedOptimizer, Storage
from zero_ext.checkpoint.saved.tensors import SavedTensor, cut
from zero_ext.errors import CheckpointError


class SavedStage:
    """Where any replica's file would do, that of ``replica`` is read, which may be the only one on this node."""

    def __init__(self, files: Files, label: int, replica: int) -> None:
        self.files, self.label = files, label
        whole, sharded = header_name(label), header_name(label, 0 if header_name(label, 0) in files else replica)
        self.name = files.newest(whole, sharded)
        # A ZeRO-3 pipeline has both: the first is a copy, for stock.
        if sharded in files and files.open(sharded).get("global_steps") == files.open(self.name).get("global_steps"):
            self.name = sharded
        self.is_zero3 = self.name == sharded
        self.header: dict[str, Any] = files.open(self.name)
        self.index = records.checked(self.header.get(records.STAGE_INDEX), records.STAGE_INDEX)
        self.layer_names: dict[str, list[str]] = self.index.get("layer_names", {})
        self._replica = replica

    @functools.cached_property
    def optimizer(self) -> SavedOptimizer | None:
        found = SavedOptimizer.find(self.files, self.header, self.label, self._replica, self.layer_names)
        if found and self.is_zero3 != (found.storage is Storage.SHARDED):
            raise CheckpointError(f"{self.files.folder} mixes the files of saves with different ZeRO stages.")
        if not found and self.is_zero3:  # they hold the weights too
            self.require_shards()
        return found

    def require_shards(self) -> None:
        pattern = rf"\w*zero_pp_rank_\d+_{optimizer_suffix(self.label)}"
        if self.shapes and not self.files.matching(pattern):
            raise CheckpointError(f"{self.files.path(f'zero_pp_rank_0_{optimizer_suffix(self.label)}')} is missing.")

    def names_of(self, name: str) -> list[str]:
        return whole_model_names(name, self.layer_names)

    @functools.cached_property
    def shapes(self) -> dict[str, Any]:
        """Those of the trained parameters. Only ZeRO records them."""
        groups = self.header.get("param_shapes") or ()
        return {name: shape for group in groups for own, shape in group.items() for name in self.names_of(own)}

    def sharded_names(self) -> Iterable[str]:
        """Of the trained parameters that only ZeRO's shards hold."""
        return () if self.module_state() and not self.is_zero3 else self.shapes

    def own_names(self) -> list[str]:
        """Of all parameters that the stage lists, as it named them itself."""
        names = [*self.module_state(), *(self.header.get("frozen_param_shapes") or ())]
        if groups := self.header.get("param_shapes"):
            return [*names, *(name for group in groups for name in group)]
        groups = self.optimizer.groups if self.optimizer else None
        return [*names, *(name for group in groups or () for name, _ in group if name)]

    def module_state(self) -> dict[str, Any]:
        """A pipeline's header has none, since its weights are in layer files."""
        state = self.header.get("module")
        return state if isinstance(state, dict) else {}

    def whole_values(self, experts: Container[int] | None) -> Iterator[tuple[str, Any]]:
        """The entries of the module's state that are stored in one piece. ``experts`` spares opening the others."""
        states, buffers = [self.module_state()], set(self.header.get("buffer_names") or ())
        for match in self.files.matching(rf"(?:layer_\d+_)?expert_(\d+)_{header_name(self.label)}"):
            if experts is None or int(match[1]) in experts:
                states.append(self.files.open(match[0]))
        for state in states:
            for name, value in state.items():
                if not (self.is_zero3 and torch.is_tensor(value) and not value.numel() and name not in buffers):
                    yield from ((whole_name, value) for whole_name in self.names_of(name))
        yield from self.index.get("weights", {}).items()

    def frozen_shards(self) -> Iterator[tuple[str, SavedTensor]]:
        """ZeRO-3 keeps each replica's shard of a frozen parameter in that replica's header."""
        for name, shape in ((self.is_zero3 and self.header.get("frozen_param_shapes")) or {}).items():
            tensor = SavedTensor(tuple(shape), functools.partial(self._frozen_pieces, name))
            yield from ((whole_name, tensor) for whole_name in self.names_of(name))

    def _frozen_pieces(self, name: str, start: int, size: int) -> list[torch.Tensor]:
        def shard(replica: int) -> torch.Tensor:
            return self.files.open(header_name(self.label, replica))["frozen_param_fragments"][name].reshape(-1)

        length = self.header["frozen_param_fragments"][name].numel()
        return [shard(replica)[offset : offset + count] for replica, offset, count in cut(start, size, length)]

    def aliases(self) -> Iterator[tuple[str, str]]:
        """Pairs of a further name of a shared parameter and its first name."""
        first_names: dict[Any, str] = {}
        for name, value in self.module_state().items():
            dense = torch.is_tensor(value) and value.layout == torch.strided and value.numel()
            if dense and (first := first_names.setdefault((value.data_ptr(), value.shape), name)) != name:
                yield name, first
        if self.is_zero3:
            yield from (self.header.get("shared_params") or {}).items()
