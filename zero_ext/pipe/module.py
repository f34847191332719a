"""DeepSpeed's pipeline module with several stages on a rank, of which it shows one at a time."""

import bisect
from collections.abc import Iterator
from typing import Any

import deepspeed.pipe

from zero_ext.errors import ConfigError, ZeroExtError
from zero_ext.patching import overridden


def is_v_shaped(module: Any) -> bool:
    return getattr(module, "v_shaped", isinstance(module, getattr(deepspeed.pipe, "DualPipeVModule", ())))


def stages_per_rank(module: Any) -> int:
    return len(getattr(module, "phase_bounds", [None]))


def show_stage(module: Any, index: int) -> None:
    """Make the rank's ``index``-th stage the one that DeepSpeed's own code sees."""
    if getattr(module, "active_phase", index) != index:
        module.activate_phase(index)


class PipelineModule(deepspeed.pipe.PipelineModule):
    """``num_stages`` counts a pipeline's ranks, as in DeepSpeed. Each of them holds ``stages_per_rank`` stages."""

    num_stages: int
    is_driven = False  # by an engine that runs all of the rank's stages; stock's would train the first alone

    def __init__(self, *args: Any, stages_per_rank: int = 1, **kwargs: Any) -> None:
        if type(stages_per_rank) is not int or stages_per_rank < 1:
            raise ConfigError(f"stages_per_rank must be a whole number, 1 or more, and is {stages_per_rank!r}.")
        self.stages_per_rank = stages_per_rank
        with overridden(self, _partition_layers=self._partition_all_stages):
            super().__init__(*args, **kwargs)

    def _partition_all_stages(self, method: str = "uniform") -> None:
        """Calls the class's ``_partition_layers``, which may be the user's, as if every stage had a rank."""
        ranks = self.num_stages
        self.num_stages = stages = ranks * self.stages_per_rank
        # Older releases, and most overrides, ask the topology for the number of stages.
        stock = self._topo.get_dim
        with overridden(self._topo, get_dim=lambda axis: stages if axis == "pipe" else stock(axis)):
            type(self)._partition_layers(self, method)
        if self.stages_per_rank == 1:
            return
        if len(parts := list(getattr(self, "parts", ()))) != stages + 1:
            raise ConfigError(
                f"{type(self).__name__}._partition_layers must set self.parts to {stages + 1} boundaries, since "
                f"{ranks} ranks with stages_per_rank={self.stages_per_rank} make {stages} stages. It gave {parts}."
            )
        self.phase_bounds = [tuple(parts[stage : stage + 2]) for stage in range(self.stage_id, stages, ranks)]

    def forward(self, forward_input: Any) -> Any:
        if self.stages_per_rank > 1 and not self.is_driven:
            raise ZeroExtError(
                "A module with several stages per rank runs only on zero_ext's pipeline engine. "
                'Add a "zero_ext" section to the config, or call zero_ext.initialize.'
            )
        return super().forward(forward_input)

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
        """Under the names that DualPipeVModule uses."""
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
