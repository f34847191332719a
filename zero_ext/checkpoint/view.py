"""This rank's part of the model, under the names that it has in every layout."""

import functools
from collections import defaultdict
from collections.abc import Callable, Container, Mapping, Sequence
from typing import Any

import torch
from deepspeed.moe.layer import MoE
from deepspeed.utils import groups

from zero_ext import comm
from zero_ext.checkpoint.masters import LiveOptimizer
from zero_ext.checkpoint.saved.checkpoint import SavedCheckpoint, SavedModel
from zero_ext.checkpoint.saved.files import Files
from zero_ext.checkpoint.saved.names import EXPERT, with_global_expert
from zero_ext.engine_view import Engine
from zero_ext.zero3.params import is_sharded


class ModelView:
    """For an engine without a pipeline. Pipelines have subclasses, in ``zero_ext.pipe.checkpoint``."""

    is_pipeline = False
    has_stock_layout = True  # so that DeepSpeed's own loader can serve it

    def __init__(self, engine: Engine) -> None:
        self.engine = engine
        self.module: torch.nn.Module = engine.module  # what gives the names, and takes the loaded state
        self.label: int = 0 if engine.mp_world_size == 1 else engine.mpu.get_model_parallel_rank()
        self.tensor_rank, self.slices = self.label, engine.mp_world_size
        self.layers: Container[int] | None = None
        self.tied_layers: Mapping[str, Sequence[int]] = {}

    def state(self) -> dict[str, Any]:
        """The live tensors. An override of ``state_dict`` may ignore ``keep_vars``, and so hide ZeRO-3's shards."""
        state = self.module.state_dict(keep_vars=True)
        parameters = self.module.named_parameters(remove_duplicate=False)
        state.update((name, parameter) for name, parameter in parameters if name in state and is_sharded(parameter))
        return state

    def saved_names(self, names: Sequence[str]) -> list[str]:
        """Where to look in a checkpoint for the tensor that has these names in ``state``, the best first."""
        return [with_global_expert(name, self._first_experts) for name in names]

    def names_of(self, parameter: Any) -> list[str]:
        """``saved_names`` for a parameter. One that is no part of the model has none."""
        return self.saved_names(self._parameter_names.get(parameter, []))

    def live_optimizer(self) -> LiveOptimizer | None:
        return LiveOptimizer.of(self.engine)

    def stored_part(self, tensor: Any) -> tuple[int, torch.Tensor] | None:
        """For a weight that the engine stores in its own way: this rank's elements, and the first one's position."""
        return None

    def prepare_scales(self, saved: SavedModel) -> Callable[[], None]:
        """Check the scales of such weights, if they are quantized, and return what loads them."""
        return lambda: None

    def belongs_elsewhere(self, saved_name: str) -> bool:
        """Whether a saved name that this rank lacks is another rank's business."""
        return bool((expert := EXPERT.fullmatch(saved_name)) and expert["layer"] in self._moe_layers)

    def may_be_unsaved(self, name: str, saved: SavedModel) -> bool:
        """Whether even a strict load must do without ``name``, because the code that saved never stored it."""
        return False

    def must_have_one_value(self, names: Sequence[str]) -> bool:
        """Whether these names of one tensor may have been separate tensors in the saved layout."""
        return False

    def can_be_unnamed_source(self, checkpoint: SavedCheckpoint) -> bool:
        """Whether optimizer state that has no names can be that of this rank's parameters."""
        return checkpoint.stage_count == self.engine.mp_world_size and not checkpoint.layer_files

    def survey(self, group: comm.Group) -> None:
        """Collective, before a load. Learn what only the other ranks know."""

    def has_lookalike(self, checkpoint: SavedCheckpoint, by_sizes: bool) -> bool:
        """Whether stock could have saved as many parameters for each rank, ``by_sizes`` too, from other layers."""
        return False

    def custom_loader(self) -> str | None:
        """The name of a method by which the user's own code loads the weights."""
        return overriding_method(self.engine, "load_module_state_dict")

    def added_records(self, exclude_frozen: bool) -> dict[str, Any]:
        """For the header. Collective over the replicas."""
        return {}

    def added_files(self) -> dict[str, Any]:
        return {}

    def prepare_added_files(self, files: Files) -> Callable[[], None]:
        """Read this rank's ``added_files``, and return what puts them into effect."""
        return lambda: None

    @functools.cached_property
    def _parameter_names(self) -> dict[Any, list[str]]:
        names = defaultdict(list)
        for name, parameter in self.module.named_parameters(remove_duplicate=False):
            names[parameter].append(name)
        return names

    @functools.cached_property
    def _moe_layers(self) -> dict[str, Any]:
        """By the prefix of their experts' names."""
        layers = ((name, layer) for name, layer in self.module.named_modules() if isinstance(layer, MoE))
        return {f"{name}.deepspeed_moe.experts.deepspeed_experts.".removeprefix("."): layer for name, layer in layers}

    @functools.cached_property
    def _first_experts(self) -> dict[str, int]:
        return {
            prefix: groups._get_expert_parallel_rank(layer.expert_group_name) * layer.num_local_experts
            for prefix, layer in self._moe_layers.items()
        }

    def is_first_holder(self, experts_prefix: str) -> bool:
        return groups._get_expert_data_parallel_rank(self._moe_layers[experts_prefix].expert_group_name) == 0

    def saved_model(self, checkpoint: SavedCheckpoint) -> SavedModel:
        layers = self._moe_layers.items()
        experts = {self._first_experts[name] + n for name, layer in layers for n in range(layer.num_local_experts)}
        return SavedModel(checkpoint, self.tensor_rank, self.layers, experts, self.tied_layers)


def names_by_tensor(state: dict[str, Any]) -> list[list[str]]:
    names = defaultdict(list)
    for name, value in state.items():
        names[id(value) if torch.is_tensor(value) else name].append(name)
    return list(names.values())


def overriding_method(instance: Any, name: str) -> str | None:
    """The method's qualified name, if it is not torch's, DeepSpeed's or ours."""
    method = getattr(instance, name)
    package = (getattr(method, "__module__", None) or "").partition(".")[0]
    return None if package in ("torch", "deepspeed", "zero_ext") else getattr(method, "__qualname__", name)
