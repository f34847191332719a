"""What a pipeline rank keeps from step to step under ZeRO-2 and ZeRO-3, in place of ZeRO's gradient hooks."""

import functools
from collections.abc import Iterable, Sequence
from typing import Any

import torch

from zero_ext.engine_view import StockPipelineEngine
from zero_ext.errors import ZeroExtError
from zero_ext.pipe.optim.gradients import tied_across_ranks
from zero_ext.pipe.optim.sharded_weights import ShardedWeights
from zero_ext.pipe.optim.units import StageUnits, units_of
from zero_ext.pipe.runtime.stage import Stage

USE_STEP = 'Set zero_ext.pipeline.reduce to "step".'


class GradientStash:
    """Takes each gradient from its parameter. ZeRO would take any that it found there for a reduced one.

    It refers to no parameter, because torch keeps hooks where the garbage collector cannot see them.
    """

    def __init__(self, dtype: torch.dtype) -> None:
        self.dtype = dtype
        self.sums: dict[int, torch.Tensor] = {}
        self.with_zero: set[int] = set()  # the parameters whose gradients ZeRO is reducing right now

    def take_from(self, name: str, parameter: Any) -> None:
        if id(parameter) in self.with_zero:
            raise ZeroExtError(f"{name} got a gradient after its layer's gradients had been reduced. {USE_STEP}")
        gradient, parameter.grad = parameter.grad.to_dense(), None
        earlier = self.sums.get(id(parameter))
        self.sums[id(parameter)] = gradient if earlier is None else earlier.to(self.dtype).add_(gradient)

    def pop(self, parameter: Any, device: torch.device) -> torch.Tensor:
        """Zeros for a parameter that this replica did not use, since others may have."""
        if (gradient := self.sums.pop(id(parameter), None)) is not None:
            return gradient.contiguous()
        return torch.zeros(getattr(parameter, "ds_shape", parameter.shape), dtype=parameter.dtype, device=device)


class ShardedState:
    def __init__(self, engine: StockPipelineEngine, stages: Sequence[Stage]) -> None:
        optimizer, self._module, self._stages = engine.optimizer, engine.module, stages
        self._tied = [weight for weight, _ in tied_across_ranks(engine)]
        self.weights: ShardedWeights | None = None
        if engine.zero_optimization_partition_weights():
            offload = getattr(optimizer, "parameter_offload", optimizer)
            self.weights = ShardedWeights(offload, engine._config.zero_config)
        groups = getattr(optimizer, "bit16_groups", None) or getattr(optimizer, "fp16_groups", [])
        self.group_of = {parameter: index for index, group in enumerate(groups) for parameter in group}
        self.stash = GradientStash(engine.get_data_types()[1])
        for handle in (*getattr(optimizer, "_grad_acc_hooks", ()), *getattr(optimizer, "_leaf_module_hooks", ())):
            handle.remove()
        names = {parameter: name for name, parameter in self._module.named_parameters()}
        self._hooks = [
            parameter.register_post_accumulate_grad_hook(
                functools.partial(self.stash.take_from, names.get(parameter, "A weight"))
            )
            for parameter in self.group_of
        ]
        self._grouped_for: tuple[int, int] | None = None
        self._units: dict[int, StageUnits] = {}
        self.reduced_last: dict[Any, None] = {}  # not with any one stage's, but at the end of the step
        self.resident: set[Any] = set()

    def units(self, stage: int) -> StageUnits:
        # A forward pass may register another external parameter, and the user may change the checkpoint interval.
        now = len(getattr(self._module, "_external_params", ())), self._module.activation_checkpoint_interval
        if now != self._grouped_for:
            self._grouped_for = now
            self._units, shared = units_of(self._module, self._stages)
            self.reduced_last = dict.fromkeys([*self._tied, *shared])
            every_unit = [unit for root, units in self._units.values() for unit in (root, *units)]
            self.resident = _first_within(every_unit, self.weights.reuse_limit) if self.weights else set()
        return self._units[stage]

    def close(self) -> None:
        while self._hooks:
            self._hooks.pop().remove()


def _first_within(units: Iterable[list[Any]], elements: int) -> set[Any]:
    chosen: set[Any] = set()
    for unit in units:
        elements -= sum(getattr(parameter, "ds_numel", 0) for parameter in unit if parameter not in chosen)
        if elements < 0:
            break
        chosen.update(unit)
    return chosen
