"""The pipeline module around a split model: what this rank holds, under the user's own names."""

import functools
from collections.abc import Callable, Iterator
from typing import Any

import deepspeed.comm
import torch
from torch import nn

from zero_ext import quantized
from zero_ext.budget.planner.layouts import Layouts
from zero_ext.comm import accelerator_device
from zero_ext.engine_view import StockPipelineEngine
from zero_ext.errors import ZeroExtError
from zero_ext.hf.replay import objectives
from zero_ext.hf.replay.absent import CALL_INSTEAD
from zero_ext.hf.replay.forward import ModelCall
from zero_ext.hf.replay.held import HeldPart
from zero_ext.hf.replay.ownership import Ownership
from zero_ext.hf.replay.stage import ModelStage
from zero_ext.hf.replay.view import SplitModelView
from zero_ext.pipe.loss import Objective
from zero_ext.pipe.runtime.stage import Stage
from zero_ext.plan.schedules import Placement
from zero_ext.tensors import broadcast_from


class SplitModel(HeldPart):
    """``initialize`` builds it, once the model holds this rank's weights and no others.

    Attributes:
        partition: the number of layers in each stage.
        compute_loss: if set, on every rank, ``compute_loss(model, batch)`` runs in place of ``model(**batch)``.
            It calls the model once, and returns a scalar or a ``LossSum``.
    """

    compute_loss: ModelCall | None = None

    def __init__(
        self, ownership: Ownership, placement: Placement, schedule_is_open: bool, layouts: Layouts | None
    ) -> None:
        self._ownership, self.schedule_is_open = ownership, schedule_is_open
        self.partition, self.v_shaped, self.layouts = ownership.partition, placement.v_shaped, layouts
        super().__init__(ownership.anatomy.model, placement, sum(self.partition))
        self.stages_per_rank = placement.stages_per_rank
        _mirror(self.model, self, set(ownership.anatomy.blocks.values()))
        copies = [tie["module"].weight for tie in self.tied_comms.values() if tie["ranks"][0] != self.global_rank]
        for parameter in self.parameters():
            parameter.ds_pipe_replicated = any(parameter is copy for copy in copies)

    def build_stages(self) -> list[Stage]:
        indices = self.placement.stages_of(self.stage_id)
        return [ModelStage(self, self._ownership, index, accelerator_device()) for index in indices]

    def objective(self, given: Objective | None, computes_loss: bool) -> Objective:
        if self.loss_fn is not None:
            raise ZeroExtError("A split model has no loss_fn. Set its compute_loss to a function of (model, batch).")
        if given is not None:
            return given
        if self.compute_loss is not None:
            return functools.partial(objectives.loss_from, self.compute_loss)
        own_loss = functools.partial(objectives.own_loss, self._ownership.survey.shifts_labels)
        return own_loss if computes_loss else objectives.no_loss

    def call(self, stage_pass: Callable[[Any], Any], inputs: Any) -> Any:
        return self(inputs, stage_pass=stage_pass)

    def forward(self, *inputs: Any, stage_pass: Callable[[Any], Any] | None = None, **_: Any) -> Any:
        if stage_pass is None:
            raise ZeroExtError(f"A split model runs through the engine's train_batch and eval_batch. {CALL_INSTEAD}")
        return stage_pass(*inputs)

    def checkpoint_view(self, engine: StockPipelineEngine) -> SplitModelView:
        return SplitModelView(engine)

    def compile(self, *args: Any, **kwargs: Any) -> None:
        for start, stop in self.phase_bounds:
            for number in range(start, stop):
                self._ownership.anatomy.layers[number].compile(*args, **kwargs)

    def activate_phase(self, phase: int) -> None:
        self.active_phase = phase
        self._local_start, self._local_stop = self.phase_bounds[phase]

    def stage_owner(self, layer_idx: int) -> int:
        return self.placement.rank_of(next(s for s, stop in enumerate(self.parts[1:]) if layer_idx < stop))

    def get_tied_weights_and_groups(self) -> list[tuple[Any, Any]]:
        return [(tie["module"].weight, tie["group"]) for tie in self.tied_comms.values()]

    def _partition_layers(self, method: str = "") -> None:
        self.parts = [sum(self.partition[:stage]) for stage in range(len(self.partition) + 1)]
        self.phase_bounds = [tuple(self.parts[s : s + 2]) for s in self.placement.stages_of(self.stage_id)]
        self.activate_phase(0)

    def _build(self) -> None:
        """The weights are registered later, or DeepSpeed's constructor would move them all to the device."""

    def _index_tied_modules(self) -> dict[str, Any]:
        """In the form that DeepSpeed's engine reads. It also gives shared buffers the same values on all stages."""
        ties: dict[str, Any] = {}
        groups: dict[tuple[int, ...], Any] = {}
        for tensor, stages in self._shared_tensors():
            ranks = [self._grid.stage_to_global(stage) for stage in stages]
            if stages not in groups:
                groups[stages] = self._group_of(stages)
            if self.global_rank not in ranks:
                continue
            if isinstance(tensor, nn.Parameter):
                holder = nn.ParameterDict({"weight": tensor})
                tie = {"ranks": ranks, "group": groups[stages], "module": holder, "weight_attr": ["weight"]}
                ties[self._ownership.names[tensor]] = tie
            else:
                buffer = self.model.get_buffer(self._ownership.names[tensor])
                broadcast_from(ranks[0], buffer, buffer.device, groups[stages])
        return ties

    def _shared_tensors(self) -> Iterator[tuple[torch.Tensor, tuple[int, ...]]]:
        for tensor, stages in self._ownership.stages.items():
            holders = sorted({self.placement.rank_of(stage) for stage in stages})
            if len(holders) > 1 and not quantized.is_packed(tensor):
                yield tensor, tuple(holders)

    def _group_of(self, stages: tuple[int, ...]) -> Any:
        if len(stages) == self.placement.ranks:
            return self._grid.get_pipe_parallel_group()
        pipelines = self._topo.get_axis_comm_lists("pipe")
        # Through DeepSpeed, so that a later pipeline takes the groups over.
        groups = [deepspeed.comm.new_group([ranks[stage] for stage in stages]) for ranks in pipelines]
        return groups[self._grid.data_parallel_id]


def _is_for_engine(tensor: torch.Tensor | None) -> bool:
    return tensor is not None and not (tensor.is_meta or quantized.is_packed(tensor))


def _mirror(original: nn.Module, mirror: nn.Module, blocks: set[nn.Module]) -> nn.Module:
    """Register what is neither packed nor on the meta device: whole blocks as they are, and the rest on bare modules.

    The modules around the blocks stay out, so that nothing of DeepSpeed's sees other ranks' weights or hooks the glue.
    """
    mirror._parameters.update({name: p for name, p in original._parameters.items() if _is_for_engine(p)})
    mirror._non_persistent_buffers_set = original._non_persistent_buffers_set
    held = {name: buffer for name, buffer in original._buffers.items() if buffer is None or not buffer.is_meta}
    # One dict for both, since a cast replaces the buffers.
    mirror._buffers = original._buffers if len(held) == len(original._buffers) else held
    for name, child in original._modules.items():
        present = list(map(_is_for_engine, (*child.parameters(), *child.buffers()))) if child is not None else []
        if child is not None and any(present):
            mirror._modules[name] = child if child in blocks and all(present) else _mirror(child, nn.Module(), blocks)
    return mirror
