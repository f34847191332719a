"""A pipeline rank's part of the model, under the names that it has in every layout."""

import functools
import json
import math
import os
import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager
from typing import Any

import deepspeed
import torch
import torch.distributed as dist
from deepspeed.runtime.engine import DeepSpeedEngine
from deepspeed.runtime.pipe.engine import PipelineEngine
from deepspeed.runtime.pipe.module import TiedLayerSpec

from zero_ext import comm, quantized
from zero_ext.checkpoint.masters import size_of
from zero_ext.checkpoint.saved import records
from zero_ext.checkpoint.saved.checkpoint import SavedCheckpoint, SavedModel
from zero_ext.checkpoint.saved.files import Files, random_state_name
from zero_ext.checkpoint.saved.names import PLACEHOLDER
from zero_ext.checkpoint.view import ModelView, overriding_method
from zero_ext.engine_view import StockPipelineEngine
from zero_ext.patching import overridden
from zero_ext.pipe.checkpoint import random_state
from zero_ext.pipe.module import is_v_shaped, show_stage, stages_per_rank
from zero_ext.zero3.params import is_sharded

_LOSS = "loss_fn"


def host_copy(value: Any) -> Any:
    """The whole of an entry of a module's state. For a ZeRO-3 parameter it is collective over the replicas."""
    if not torch.is_tensor(value):
        return value
    with deepspeed.zero.GatheredParameters([value], enabled=is_sharded(value)):
        return value.detach().to("cpu", copy=True)


def frozen_names(state: dict[str, Any]) -> set[str]:
    return {name for name, value in state.items() if isinstance(value, torch.nn.Parameter) and not value.requires_grad}


def without_frozen(state: dict[str, Any], exclude: bool) -> dict[str, Any]:
    return quantized.without(state, frozen_names(state) if exclude else set())


class PipelineView(ModelView):
    engine: StockPipelineEngine
    is_pipeline = True
    copies_header = False

    def __init__(self, engine: StockPipelineEngine) -> None:
        super().__init__(engine)
        self.tensor_rank, self.slices = engine.grid.get_slice_parallel_rank(), engine.grid.slice_parallel_size
        self.layer_names: dict[str, list[str]] = {}

    def stored_state(self) -> dict[str, Any]:
        """The entries of ``state`` that this rank contributes to a save."""
        return self.state()

    def store(self, folder: str, exclude_frozen: bool) -> dict[str, Any] | None:
        """Returns the weights that go into the header, and writes any others to ``folder``."""
        state = without_frozen(self._header_state(), exclude_frozen)
        state.update({name: value.detach() for name, value in state.items() if torch.is_tensor(value)})
        return state

    def _header_state(self) -> dict[str, Any]:
        return self.engine.module.state_dict(keep_vars=True)

    def load_as_stock(self, header: dict[str, Any], strict: bool, *args: Any, **kwargs: Any) -> None:
        """Load what ``store`` gave through DeepSpeed's code, which calls the user's own."""
        DeepSpeedEngine.load_module_state_dict(self.engine, header, strict, *args, **kwargs)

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
        return {random_state_name(dist.get_rank()): random_state.capture(random_state.layout_of(self.engine.grid))}

    def prepare_added_files(self, files: Files) -> Callable[[], None]:
        name = random_state_name(dist.get_rank())
        saved = records.checked(files.open(name), name) if name in files else {}
        return functools.partial(random_state.restore, random_state.layout_of(self.engine.grid), saved)


class LayersView(PipelineView):
    """A list of layers. The names are those of an ``nn.Sequential`` of all of them, so a tied layer has several."""

    def __init__(self, engine: StockPipelineEngine) -> None:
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
        self._is_sharded, self._writes = engine.zero_optimization_partition_weights(), engine.grid.data_parallel_id == 0
        # Stock runs a pipeline only without ZeRO-3, and then looks for a header that names no replica.
        self.copies_header = self._is_sharded and self._writes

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
        """Only stock leaves names out, and it has no interleaved placement."""
        engine, header, v_shaped = self.engine, checkpoint.home.header, is_v_shaped(self._pipeline)
        if checkpoint.stage_count != engine.mp_world_size or (stages_per_rank(self._pipeline) > 1 and not v_shaped):
            return False
        if v_shaped and engine.num_stages > 1 and not self._may_be_v_shaped(header):
            return False
        return (buffers := engine._get_buffer_names()) == header.get("buffer_names", buffers)

    def _may_be_v_shaped(self, header: dict[str, Any]) -> bool:
        """DualPipeV came with DeepSpeed 0.19, and needs two layers and two micro-batches for each rank."""
        micro_batches = (header.get("ds_config") or {}).get("gradient_accumulation_steps", math.inf)
        is_older = re.match(r"0\.(\d|1[0-8])\.", str(header.get("ds_version")))
        return not is_older and min(micro_batches, len(self._pipeline._layer_specs)) >= 2 * self.engine.num_stages

    def survey(self, group: comm.Group) -> None:
        layers = self.numbered_layers.items()
        own = [(number, [size_of(p) for p in layer.parameters() if p.requires_grad]) for number, layer in layers]
        pairs = sorted(pair for text in group.distinct(json.dumps(own).encode()) for pair in json.loads(text))
        self._trained_sizes = [set(sizes) for _, sizes in pairs if sizes]

    def has_lookalike(self, checkpoint: SavedCheckpoint, by_sizes: bool) -> bool:
        """A V has its last layer on the first rank. So a size that no inner layer has shows which placement saved."""
        sizes = self._trained_sizes
        if self.engine.num_stages == 1 or len(sizes) < 2 or not self._may_be_v_shaped(checkpoint.home.header):
            return False
        return not (by_sizes and sizes[-1].difference(*sizes[1:-1] or sizes[:1]))

    def custom_loader(self) -> str | None:
        of_layers = (overriding_method(layer, "load_state_dict") for layer in self.numbered_layers.values())
        of_module = overriding_method(self._pipeline, "load_state_dir")
        return super().custom_loader() or of_module or next(filter(None, of_layers), None)

    def store(self, folder: str, exclude_frozen: bool) -> None:
        pipeline, writer, layers = self._pipeline, self.engine.checkpoint_engine, self.numbered_layers
        if not self._is_sharded or overriding_method(pipeline, "save_state_dict"):
            layers = self._layers_behind_functions()
            # The other writers may exist on the first replica alone.
            parallel = pipeline.checkpoint_parallel_write_pipeline and type(writer).__name__ == "TorchCheckpointEngine"
            with self._whole_stage(None), overridden(pipeline, checkpoint_parallel_write_pipeline=parallel):
                PipelineEngine.module_state_dict(self.engine, exclude_frozen)
        for number, layer in layers.items() if self._writes or self._is_sharded else ():
            state = without_frozen(layer.state_dict(keep_vars=True), exclude_frozen)
            state.update({name: host_copy(value) for name, value in state.items()})
            if self._writes:
                writer.save(state, self._layer_path(folder, number))

    def load_as_stock(self, header: dict[str, Any], strict: bool, *args: Any, **kwargs: Any) -> None:
        with self._whole_stage(0):
            PipelineEngine.load_module_state_dict(self.engine, header, strict, *args, **kwargs)
            for number, layer in self._layers_behind_functions().items():
                if os.path.exists(path := self._layer_path(self.engine._curr_ckpt_path, number)):
                    layer.load_state_dict(torch.load(path, "cpu", weights_only=False), strict=strict)
            if weights := header.get(records.STAGE_INDEX, {}).get("weights"):
                self.module.load_state_dict(weights, strict=False)

    def _whole_stage(self, modifier_rank: int | None) -> AbstractContextManager[Any]:
        parameters = list(self._pipeline.parameters())
        return deepspeed.zero.GatheredParameters(parameters, modifier_rank, enabled=self._is_sharded)

    def _layers_behind_functions(self) -> dict[int, torch.nn.Module]:
        """The tied layers that are used through a ``forward_fn``. DeepSpeed sees only the function."""
        specs, layers = self._pipeline._layer_specs, self.numbered_layers
        return {n: layer for n, layer in layers.items() if isinstance(specs[n], TiedLayerSpec) and specs[n].forward_fn}

    def _layer_path(self, folder: str, number: int) -> str:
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
