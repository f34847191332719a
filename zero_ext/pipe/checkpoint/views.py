"""A pipeline rank's part of the model, under the names that it has in every layout."""

import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import deepspeed
import torch
import torch.distributed as dist
from deepspeed.runtime.pipe.module import TiedLayerSpec

from zero_ext.checkpoint.saved import records
from zero_ext.checkpoint.saved.checkpoint import SavedCheckpoint, SavedModel
from zero_ext.checkpoint.saved.files import Files, random_state_name
from zero_ext.checkpoint.view import ModelView, overriding_method
from zero_ext.errors import warn
from zero_ext.pipe.checkpoint import random_state
from zero_ext.pipe.interleaving import is_v_shaped, show_stage, stages_per_rank
from zero_ext.pipe.optim.frozen import PLACEHOLDER
from zero_ext.zero3.params import is_sharded

_LOSS = "loss_fn"


def host_copy(value: Any) -> Any:
    """The whole of an entry of a module's state. For a ZeRO-3 parameter it is collective over the replicas."""
    if not torch.is_tensor(value):
        return value
    with deepspeed.zero.GatheredParameters([value], enabled=is_sharded(value)):
        return value.detach().to("cpu", copy=True)


def without_frozen(state: dict[str, Any], exclude: bool) -> dict[str, Any]:
    frozen = (
        name for name, value in state.items() if isinstance(value, torch.nn.Parameter) and not value.requires_grad
    )
    for name in list(frozen) if exclude else ():
        del state[name]
    return state


class PipelineView(ModelView):
    is_pipeline = True

    def __init__(self, engine: Any) -> None:
        super().__init__(engine)
        self.tensor_rank, self.slices = engine.grid.get_slice_parallel_rank(), engine.grid.slice_parallel_size
        self.layer_names: dict[str, list[str]] = {}

    def loose_weights(self, exclude_frozen: bool) -> dict[str, Any]:
        """Those that DeepSpeed's own files would not hold."""
        return {}

    def added_records(self, exclude_frozen: bool) -> dict[str, Any]:
        weights = {name: host_copy(value) for name, value in self.loose_weights(exclude_frozen).items()}
        index = records.versioned(
            tensor_parallel=[self.tensor_rank, self.slices],
            layer_names=self.layer_names,
            weights=weights if self.engine.grid.data_parallel_id == 0 else {},
        )
        return {records.STAGE_INDEX: index}

    def added_files(self) -> dict[str, Any]:
        return {random_state_name(dist.get_rank()): random_state.capture(self.engine.grid)}

    def prepare_added_files(self, files: Files) -> Callable[[], None]:
        name = random_state_name(dist.get_rank())
        saved = records.checked(files.open(name), name) if name in files else {}
        return functools.partial(random_state.restore, self.engine.grid, saved)


class SplitModelView(PipelineView):
    """A model that was cut into stages. Each stage is stored as a whole model is, under the user's own names."""

    def __init__(self, engine: Any) -> None:
        super().__init__(engine)
        self.module = engine.module.model

    def state(self) -> dict[str, Any]:
        state = self.engine.module.state_dict(keep_vars=True)
        for name in [name for name in state if name.startswith(PLACEHOLDER)]:
            del state[name]
        return state

    @functools.cached_property
    def _whole_model(self) -> set[str]:
        return set(self.module.state_dict(keep_vars=True))

    def belongs_elsewhere(self, saved_name: str) -> bool:
        return saved_name in self._whole_model

    def can_be_unnamed_source(self, checkpoint: SavedCheckpoint) -> bool:
        return self.engine.mp_world_size == 1 and super().can_be_unnamed_source(checkpoint)


class LayersView(PipelineView):
    """A list of layers. The names are those of an ``nn.Sequential`` of all of them, so a tied layer has several."""

    def __init__(self, engine: Any) -> None:
        super().__init__(engine)
        pipeline = self._pipeline = engine.module
        self.numbered_layers = dict(_own_layers(pipeline))
        self.tied_layers = _tied_uses(pipeline)
        self.module = torch.nn.Module()
        self.module._modules.update({str(number): layer for number, layer in self.numbered_layers.items()})
        self._tied_attributes = {
            str(number): (uses, tuple(pipeline.tied_weight_attrs[name.partition(".")[2]]))
            for name, uses in self.tied_layers.items()
            for number in set(uses) & set(self.numbered_layers)
        }
        self.layers = {*self.numbered_layers, *(use for uses, _ in self._tied_attributes.values() for use in uses)}
        self._name_layers()
        self._add_loose_parts()

    def _name_layers(self) -> None:
        numbers: dict[torch.nn.Module, list[str]] = {}
        for number, layer in self.module._modules.items():
            numbers.setdefault(layer, []).append(number)  # type: ignore[arg-type]
        for name, module in self._pipeline.named_modules():
            if numbers.get(module, [name]) != [name]:
                self.layer_names[name] = numbers[module]

    def _add_loose_parts(self) -> None:
        """What a subclass adds beside the layers, and a loss that is a module. Only the last stage uses the loss."""
        pipeline, within_layers = self._pipeline, set(self.module.modules())
        bounds = getattr(pipeline, "phase_bounds", [(pipeline._local_start, pipeline._local_stop)])
        has_loss = any(stop == len(pipeline._layer_specs) for _, stop in bounds)
        for name, child in pipeline.named_children():
            if name == _LOSS and not has_loss:
                self.layer_names[name] = []
            elif within_layers.isdisjoint(child.modules()):
                self.module._modules[name] = child
        parameters = pipeline.named_parameters(recurse=False)
        self.module._parameters.update((name, p) for name, p in parameters if not name.startswith(PLACEHOLDER))
        self.module._buffers.update(pipeline._buffers)
        self.module._non_persistent_buffers_set.update(pipeline._non_persistent_buffers_set)

    def loose_weights(self, exclude_frozen: bool) -> dict[str, Any]:
        state = without_frozen(self.state(), exclude_frozen)
        return {name: value for name, value in state.items() if not name.partition(".")[0].isdecimal()}

    def _tie_of(self, name: str) -> tuple[Sequence[int], str, bool]:
        """The uses of this tensor's layer if that is tied, its name in the layer, and whether the stages share it."""
        number, _, key = name.partition(".")
        uses, attributes = self._tied_attributes.get(number, ((), ()))
        return uses, key, key in attributes

    def saved_names(self, names: Sequence[str]) -> list[str]:
        uses, key, is_shared = self._tie_of(names[0]) if names else ((), "", False)
        return super().saved_names([*names, *(f"{use}.{key}" for use in uses if is_shared)])

    def belongs_elsewhere(self, saved_name: str) -> bool:
        return saved_name.partition(".")[0] not in self.module._modules or super().belongs_elsewhere(saved_name)

    def may_be_unsaved(self, name: str, saved: SavedModel) -> bool:
        """Stock and zero_ext 0.1 saved only layers, and a tied one only where it is used without a ``forward_fn``."""
        uses, _, is_shared = self._tie_of(name)
        return not saved.home.index and (not name.partition(".")[0].isdecimal() or bool(uses and not is_shared))

    def must_have_one_value(self, names: Sequence[str]) -> bool:
        uses, _, is_shared = self._tie_of(names[0])
        return bool(uses) and not is_shared

    def can_be_unnamed_source(self, checkpoint: SavedCheckpoint) -> bool:
        """Only stock leaves names out, and it has no interleaved placement. Its other two look alike."""
        engine, header, v_shaped = self.engine, checkpoint.home.header, is_v_shaped(self._pipeline)
        if checkpoint.stage_count != engine.mp_world_size or (stages_per_rank(self._pipeline) > 1 and not v_shaped):
            return False
        if (buffers := engine._get_buffer_names()) != header.get("buffer_names", buffers):
            return False
        if v_shaped and engine.num_stages > 1:
            warn(
                f"{checkpoint.files.folder} does not name its optimizer's parameters. Its optimizer state is right for "
                "this module only if a DualPipeVModule with the same partition saved it."
            )
        return True

    def custom_loader(self) -> str | None:
        of_layers = (overriding_method(layer, "load_state_dict") for layer in self.numbered_layers.values())
        of_module = overriding_method(self._pipeline, "load_state_dir")
        return super().custom_loader() or of_module or next(filter(None, of_layers), None)

    def layers_behind_functions(self) -> dict[int, torch.nn.Module]:
        """The tied layers that are used through a ``forward_fn``. DeepSpeed sees only the function."""
        specs, layers = self._pipeline._layer_specs, self.numbered_layers
        return {n: layer for n, layer in layers.items() if isinstance(specs[n], TiedLayerSpec) and specs[n].forward_fn}

    def layer_path(self, folder: str, number: int) -> str:
        return self._pipeline.ckpt_layer_path(folder, number - self._pipeline._local_start)


def _own_layers(pipeline: Any) -> Iterator[tuple[int, torch.nn.Module]]:
    for index in range(stages_per_rank(pipeline)):
        show_stage(pipeline, index)
        for number, layer in enumerate(pipeline.forward_funcs, pipeline._local_start):
            if isinstance(spec := pipeline._layer_specs[number], TiedLayerSpec):
                yield number, pipeline.tied_modules[spec.key]
            elif isinstance(layer, torch.nn.Module):
                yield number, layer


def _tied_uses(pipeline: Any) -> dict[str, list[int]]:
    uses: dict[str, list[int]] = {}
    for number, spec in enumerate(pipeline._layer_specs):
        if isinstance(spec, TiedLayerSpec):
            uses.setdefault(f"tied_modules.{spec.key}", []).append(number)
    return uses
