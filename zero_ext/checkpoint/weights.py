"""Matches this rank's weights, buffers and master weights with the saved ones, and then loads them."""

import math
from collections import OrderedDict
from collections.abc import Iterator, Sequence
from typing import Any

import deepspeed
import torch

from zero_ext import quantized
from zero_ext.checkpoint.masters import LiveOptimizer, Slot, shard_range
from zero_ext.checkpoint.saved.checkpoint import SavedModel
from zero_ext.checkpoint.saved.optimizer import Storage
from zero_ext.checkpoint.saved.tensors import SavedTensor
from zero_ext.checkpoint.view import ModelView, names_by_tensor
from zero_ext.errors import CheckpointError, warn
from zero_ext.wording import listed
from zero_ext.zero3.params import is_sharded
from zero_ext.zero3.storage import plain_shard

_NOT_STRICT = "Pass load_module_strict=False to load the rest."


class WeightsLoad:
    """The constructor checks everything and changes nothing.

    Without ``reads_masters``, weights that are saved only as master weights are left for DeepSpeed to restore.
    """

    def __init__(self, view: ModelView, saved: SavedModel, strict: bool, reads_masters: bool) -> None:
        self._view, self._saved, self._strict, self._reads_masters = view, saved, strict, reads_masters
        self.own = view.state()
        self._sources: dict[str, Any] = {}
        # A submodule with loading code of its own may rename or resize, so it has the last word on its entries.
        self._self_loading = tuple(_self_loading_prefixes(view.module))
        self.missing: list[str] = []

        def is_scale(key: str) -> bool:
            """Which ones there are depends on how the saved weight was quantized."""
            return (name := quantized.weight_name(key)) != key and quantized.is_packed(self.own.get(name))

        # A state-dict hook can give a parameter another name than the one by which the optimizer knows it.
        known = {name for parameter in view.module.parameters() for name in view.names_of(parameter)}
        for names in filter(lambda names: not is_scale(names[0]), names_by_tensor(self.own)):
            value = self.own[names[0]]
            as_parameter = view.names_of(value) if torch.is_tensor(value) else []
            known.update(saved_names := list(dict.fromkeys([*view.saved_names(names), *as_parameter])))
            self._match(names, saved_names)
        unknown = [name for name in saved.names() if name not in known and not view.belongs_elsewhere(name)]
        self._passed_on = [name for name in unknown if name.startswith(self._self_loading) and name in saved.values]
        self._passed_on += filter(is_scale, saved.values)
        self._load_scales = view.prepare_scales(saved)
        if strict:
            self._refuse(self.missing, [name for name in unknown if not name.startswith(self._self_loading)])

    def _match(self, names: Sequence[str], saved_names: Sequence[str]) -> None:
        name, saved = names[0], self._saved
        target = self.own[name]
        loads_itself = name.startswith(self._self_loading) and not quantized.is_packed(target)
        stored = self._view.stored_part(target)
        loads_itself = loads_itself and stored is None
        values = [saved.values[each] for each in saved_names if each in saved.values]
        if not (torch.is_tensor(target) and all(map(torch.is_tensor, values))):
            source = values[0] if values else None
        else:
            self._require_one_value(names, values)
            source = self._best_source(target, values[0] if values else saved.frozen(saved_names), saved_names)
        if source is None:
            left_to_deepspeed = not self._reads_masters and saved.home.is_zero3 and saved.trained(saved_names)
            if not (values or left_to_deepspeed or (loads_itself and not is_sharded(target))):
                self._note_missing(name)
            return
        if quantized.is_packed(target) and quantized.packs_on_loading(target, source):
            if stored is None:  # or the view does it, with the scales
                self._sources[name] = source
            return
        if torch.is_tensor(target) and (is_sharded(target) or not loads_itself):
            shape = tuple(getattr(target, "ds_shape", target.shape))
            if tuple(source.shape) != shape:
                raise CheckpointError(f"{name} has the shape {tuple(source.shape)} there and {shape} in this model.")
        if quantized.is_packed(target) and torch.is_tensor(source) and source.dtype != target.dtype:
            raise CheckpointError(f"{name} is stored as {source.dtype} there, and quantized as {target.dtype} here.")
        if (
            isinstance(source, SavedTensor) and stored is not None
        ):  # opens the files, so that a damaged one is found now
            source.pieces(stored[0], len(stored[1]))
        elif isinstance(source, SavedTensor):
            source.pieces(*(shard_range(target) if _has_plain_shard(target) else (0, math.prod(source.shape))))
        self._sources.update(dict.fromkeys(names[:1] if self._is_written_directly(name) else names, source))

    def _best_source(self, target: torch.Tensor, weights: Any, saved_names: Sequence[str]) -> Any:
        """The master weights stand in where the weights are absent, or were rounded to another type."""
        rounded = torch.is_tensor(weights) and weights.dtype != target.dtype
        if self._reads_masters and (weights is None or rounded):
            return self._saved.master(saved_names) or weights
        return weights

    def _require_one_value(self, names: Sequence[str], values: list[torch.Tensor]) -> None:
        if self._view.must_have_one_value(names) and not all(torch.equal(values[0], other) for other in values[1:]):
            problem = (
                f"{listed(names)} were saved as different tensors, but are one on this rank, as a tied layer's "
                "parameters are even if they are not in its tied_weight_attr."
            )
            if self._strict:
                raise CheckpointError(f"{problem} Pass load_module_strict=False to keep the first.")
            warn(f"{problem} The first is loaded.")

    def _note_missing(self, name: str) -> None:
        if not self._view.may_be_unsaved(name, self._saved):
            self.missing.append(name)
        elif isinstance(self.own[name], torch.nn.Parameter):
            warn(f"the code that wrote {self._saved.files.folder} did not save {name}, which keeps its present value.")

    def _refuse(self, missing: Sequence[str], unexpected: Sequence[str]) -> None:
        if missing:
            raise CheckpointError(f"{self._saved.files.folder} lacks {listed(missing)}. {_NOT_STRICT}")
        if unexpected:
            raise CheckpointError(f"this model lacks the saved {listed(unexpected)}. {_NOT_STRICT}")

    @torch.no_grad()
    def apply(self) -> None:
        files = self._saved.files
        state: Any = OrderedDict((name, self._saved.values[name]) for name in self._passed_on)
        state._metadata = getattr(self.own, "_metadata", None)
        for name, source in self._sources.items():
            target = self.own[name]
            if self._is_written_directly(name):
                self._write(target, source if isinstance(source, SavedTensor) else SavedTensor.of(source))
            else:
                state[name] = source.read(files, target.dtype) if isinstance(source, SavedTensor) else source
        outcome = self._view.module.load_state_dict(state, strict=False)
        self._load_scales()
        for value in state.values():
            files.release(value)
        if self._strict and outcome is not None:
            late = (name for name in outcome.missing_keys if name in self.own and name.startswith(self._self_loading))
            missing = [name for name in late if not is_sharded(self.own[name]) and not self._is_stored(name)]
            self._refuse(missing, outcome.unexpected_keys)

    def _is_stored(self, name: str) -> bool:
        return self._view.stored_part(self.own.get(quantized.weight_name(name), self.own[name])) is not None

    def _is_written_directly(self, name: str) -> bool:
        """In pieces, and so with no whole copy in memory. Everything else goes through ``load_state_dict``."""
        target = self.own[name]
        is_ordinary = type(target) is torch.nn.Parameter and target.layout == torch.strided and target.is_contiguous()
        return is_sharded(target) or self._is_stored(name) or (is_ordinary and not name.startswith(self._self_loading))

    def _write(self, parameter: Any, source: SavedTensor) -> None:
        if (stored := self._view.stored_part(parameter)) is not None:
            self._saved.files.copy(source.pieces(stored[0], len(stored[1])), stored[1])
            return
        if _has_plain_shard(parameter):
            self._saved.files.copy(source.pieces(*shard_range(parameter)), parameter.ds_tensor.data)
            return
        with deepspeed.zero.GatheredParameters([parameter], modifier_rank=0, enabled=is_sharded(parameter)):
            self._saved.files.copy(source.all_pieces(), parameter.data.view(-1))


class MasterWeightsLoad:
    """A master that is not loaded is made from the weights, or the next step would bring the old ones back."""

    def __init__(self, view: ModelView, saved: SavedModel, live: LiveOptimizer, reads_masters: bool) -> None:
        self._view = view
        self._files = saved.files
        self._slots: list[tuple[torch.Tensor, Slot, list[torch.Tensor] | None]] = []
        for master in live.masters if live.storage is not Storage.PLAIN else ():
            for slot in (slot for slot in master.slots if slot.size):
                source = saved.master(view.names_of(slot.parameter)) if reads_masters else None
                self._slots.append((master.tensor, slot, source and source.pieces(slot.start, slot.size)))

    @torch.no_grad()
    def apply(self) -> None:
        for master, (parameter, start, size, offset), pieces in self._slots:
            own = self._own_part(parameter, start, size)
            if master.is_contiguous():
                self._files.copy(pieces or [own], master.view(-1)[offset : offset + size])
            else:
                master.copy_(torch.cat(pieces or [own]).view(master.shape))

    def _own_part(self, parameter: Any, start: int, size: int) -> torch.Tensor:
        if is_sharded(parameter):
            return parameter.ds_tensor[:size]
        first, stored = self._view.stored_part(parameter) or (0, parameter.reshape(-1))
        return stored[start - first : start - first + size]


def _has_plain_shard(tensor: Any) -> bool:
    return is_sharded(tensor) and plain_shard(tensor) is not None


def _self_loading_prefixes(root: torch.nn.Module) -> Iterator[str]:
    def is_custom(method: Any) -> bool:
        return not (getattr(method, "__module__", None) or "").startswith("torch.nn.modules")

    if is_custom(root.load_state_dict):
        yield ""
    for name, module in root.named_modules(remove_duplicate=False):
        if module._load_state_dict_pre_hooks or is_custom(module._load_from_state_dict):
            yield f"{name}." if name else ""
