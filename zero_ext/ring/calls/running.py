"""Runs one layer on this rank, whoever's batch it is, and recomputes, tiles or offloads it as has been asked."""

from collections.abc import Callable
from contextlib import nullcontext
from typing import NamedTuple, Protocol

import torch

from zero_ext.budget.offload import Offload
from zero_ext.budget.recompute import Segment, as_switched_now
from zero_ext.errors import ZeroExtError
from zero_ext.ring.layers import Layer

Function = Callable[[torch.Tensor], object]  # calls a layer with this hidden state, each time from the same cache


class Budget(Protocol):
    """The part of the memory budget that has a say in how a layer runs."""

    @property
    def offloads(self) -> bool: ...

    def tiled(self, layer: Layer, function: Function) -> Function: ...

    def keep_while_room(self, layer: Layer, segment: Segment, hidden: torch.Tensor, offloaded: int) -> None: ...


class Saving(NamedTuple):
    """How a layer saves what its backward pass needs."""

    budget: Budget | None
    is_checkpointed: bool  # by the model's own settings
    offloads: bool
    offload: Offload  # one for each batch

    @property
    def is_active(self) -> bool:
        return torch.is_grad_enabled() and (self.budget is not None or self.is_checkpointed)


def run_layer(
    layer: Layer, function: Function, hidden: torch.Tensor, saving: Saving
) -> tuple[object, Callable[[], None]]:
    """The result, and a function that lets the budget drop the layer's activations, if it can run twice."""
    budget = saving.budget
    if not saving.is_active:
        return function(hidden), _keep_all
    function = as_switched_now(layer.module, function)
    function = budget.tiled(layer, function) if budget else function
    offloads = saving.offloads or (budget is not None and budget.offloads)
    moved, version = saving.offload.moved_bytes, hidden._version
    with saving.offload.around_layer() if offloads and not hidden.is_cpu else nullcontext():
        segment = Segment(function, (hidden,), {})
        result = segment.run(hidden)
    if saving.is_checkpointed and hidden._version != version:
        raise ZeroExtError(f"{layer.name} changes its input in place, so gradient checkpointing cannot recompute it.")
    if saving.is_checkpointed:
        segment.forget_saved()
    if budget is None or hidden._version != version:
        return result, _keep_all
    offloaded = 0 if saving.offloads else saving.offload.moved_bytes - moved
    return result, lambda: budget.keep_while_room(layer, segment, hidden, offloaded)


def _keep_all() -> None:
    """For a layer whose activations stay, or have gone already."""
