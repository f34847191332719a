"""A pipeline module's stages: which ones a rank holds, and showing one of them at a time."""

import bisect
from collections.abc import Iterator
from contextlib import contextmanager
from types import SimpleNamespace
from typing import Any

import deepspeed.pipe
import torch
from deepspeed.accelerator import get_accelerator
from deepspeed.runtime.activation_checkpointing import checkpointing
from deepspeed.runtime.pipe.module import PipelineModule

from zero_ext.patching import overridden


def is_v_shaped(module: Any) -> bool:
    return isinstance(module, getattr(deepspeed.pipe, "DualPipeVModule", ()))


def stages_per_rank(module: Any) -> int:
    return len(getattr(module, "phase_bounds", [None]))


def show_stage(module: Any, index: int) -> None:
    """Make the rank's ``index``-th stage the module's forward pass. Recomputation reads that late."""
    if getattr(module, "active_phase", index) != index:
        module.activate_phase(index)


class InterleavedModule(PipelineModule):
    """Deals the stages out round the ranks. It shows one at a time, under the names that DualPipeVModule uses."""

    num_stages: int
    stages_per_rank = 1

    def _partition_layers(self, method: str = "uniform") -> None:
        ranks = self.num_stages
        self.num_stages = ranks * self.stages_per_rank
        # Older releases ask the topology for the number of stages.
        widened = SimpleNamespace(get_dim=lambda _: self.num_stages, get_coord=self._topo.get_coord)
        with overridden(self, _topo=widened):
            super()._partition_layers(method)
        if self.stages_per_rank > 1:
            self.phase_bounds = [tuple(self.parts[s : s + 2]) for s in range(self.stage_id, self.num_stages, ranks)]

    def stage_owner(self, layer_idx: int) -> int:
        return (bisect.bisect_right(self.parts, layer_idx) - 1) % self.num_pipeline_stages()

    def _build(self) -> None:
        if self.stages_per_rank == 1:
            return super()._build()
        self._stage_layers: list[list[Any]] = []
        self._stage_checkpointing: list[tuple[list[bool], int | None]] = [([], None) for _ in self.phase_bounds]
        for self._local_start, self._local_stop in self.phase_bounds:  # noqa: B020
            self.forward_funcs: list[Any] = []
            super()._build()
            self._stage_layers.append(self.forward_funcs)
        self.activate_phase(0)

    def activate_phase(self, phase: int) -> None:
        self.active_phase = phase
        self.forward_funcs = self._stage_layers[phase]
        self._local_start, self._local_stop = self.phase_bounds[phase]
        self.is_checkpointable_results, self.is_checkpointable_results_interval = self._stage_checkpointing[phase]

    def _each_stage(self) -> Iterator[int]:
        for index in range(self.stages_per_rank):
            show_stage(self, index)
            yield index

    def _precompute_checkpointable_values(self) -> None:
        for index in self._each_stage():
            super()._precompute_checkpointable_values()
            if self.stages_per_rank > 1:
                found = self.is_checkpointable_results, self.is_checkpointable_results_interval
                self._stage_checkpointing[index] = found

    def save_state_dict(self, *args: Any, **kwargs: Any) -> None:
        for _ in self._each_stage():
            super().save_state_dict(*args, **kwargs)

    def load_state_dir(self, *args: Any, **kwargs: Any) -> None:
        for _ in self._each_stage():
            super().load_state_dir(*args, **kwargs)

    def compile(self, *args: Any, **kwargs: Any) -> None:
        for _ in self._each_stage():
            super().compile(*args, **kwargs)


def is_reentrant(checkpoint: Any) -> bool:
    return checkpoint is not checkpointing.non_reentrant_checkpoint


def reentrant_twin(checkpoint: Any) -> Any:
    """DeepSpeed's non-reentrant function recomputes in the middle of a layer's backward pass, after which
    ZeRO-3 releases the weights that the layer is about to use."""
    return checkpoint if is_reentrant(checkpoint) else checkpointing.checkpoint


def only_recomputes(checkpoint: Any) -> bool:
    """Whether this is one of DeepSpeed's two checkpoint functions, with none of the options that move activations."""
    stock = checkpoint in (checkpointing.checkpoint, checkpointing.non_reentrant_checkpoint)
    return stock and not (checkpointing.PARTITION_ACTIVATIONS or checkpointing.CPU_CHECKPOINT)


class RandomState:
    """The generators' states at this moment, those of tensor-parallel dropout included."""

    def __init__(self) -> None:
        self.device_type: str = get_accelerator().device_name()
        self._host = torch.get_rng_state()
        self._device = None if self.device_type == "cpu" else get_accelerator().get_rng_state()
        self._tracked = checkpointing.get_cuda_rng_tracker().get_states()

    def _restore(self) -> None:
        torch.set_rng_state(self._host)
        if self._device is not None:
            get_accelerator().set_rng_state(self._device)
        checkpointing.get_cuda_rng_tracker().set_states(self._tracked)

    @contextmanager
    def replayed(self) -> Iterator[None]:
        now = RandomState()
        self._restore()
        try:
            yield
        finally:
            now._restore()
