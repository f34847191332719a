"""What ZeRO puts on a model and its weights, through which scripts and DeepSpeed's ``safe_*`` functions reach them."""

import functools
import itertools
import weakref
from collections.abc import Callable
from typing import Any

import torch
from deepspeed.runtime.zero.partition_parameters import ZeroParamStatus

from zero_ext.errors import ZeroExtError
from zero_ext.ring.ring import Ring
from zero_ext.ring.update.masters import Masters, Piece

_ids = itertools.count(2**40)  # clear of those that zero.Init gives out


class Accessors:
    """The methods have the names that DeepSpeed calls. ``full`` ones are collective, and ``local`` ones are not.

    A rank's local part of a weight is its share of the update, which is empty for another rank's layer.
    """

    def __init__(self, ring: Ring, masters: Masters | None, optimizer: Any, is_zero3: bool) -> None:
        self._ring = ring
        self._is_zero3 = is_zero3
        self._masters = masters
        self._optimizer = optimizer

    def attach(self) -> None:
        ring, handle = self._ring, _Handle(self)
        ring.patches.set(ring.model, "ds_external_parameters", list)
        for weight in ring.model.parameters():
            slot = ring.store.slot_of(weight)
            if self._is_zero3:
                is_there = slot is None or (slot.flat.is_resident and slot.flat.team is ring.grid.world)
                attributes = {
                    "ds_id": next(_ids),
                    "ds_status": ZeroParamStatus.AVAILABLE if is_there else ZeroParamStatus.NOT_AVAILABLE,
                    "ds_shape": weight.shape,
                    "ds_numel": weight.numel(),
                    "ds_active_sub_modules": set(),
                    "_z3_optimizer": handle,
                    "all_gather": _Needless(),
                    "partition": _Needless(),
                }
            elif self._piece(weight) is not None:
                attributes = {
                    "_hp_mapping": None,
                    "get_full_hp_param": _Handle(self, "get_full_hp_param", weight),
                    "get_full_hp_grad": _Handle(self, "get_fp32_grad_for_param", weight),
                    "set_full_hp_param": _Handle(self, "set_full_hp_param", weight),
                    "set_full_hp_grad": _Handle(self, "set_fp32_grad_for_param", weight),
                }
            else:
                attributes = {}
            for name, value in attributes.items():
                ring.patches.set(weight, name, value)

    def get_full_hp_param(self, weight: torch.Tensor, optim_state_key: str | None = None) -> torch.Tensor | None:
        if (piece := self._piece(weight)) is None:
            return None
        with self._ring.conductor.between_calls("a safe_get_full function"):
            share = self.get_local_fp32_param(weight, optim_state_key)
        return self._ring.store.collect(piece.slot, share, torch.float32)

    def set_full_hp_param(self, value: torch.Tensor, weight: torch.Tensor, optim_state_key: str | None = None) -> None:
        if (piece := self._piece(weight)) is None:
            return
        if optim_state_key is None and self._is_zero3 and piece.slot.flat.dtype is torch.float32:
            self._ring.supply.release_all()
            self._ring.store.put(piece.slot, value)  # there, such a weight is its own master, and so changes at once
            piece.parameter.data.copy_(piece.of_weight(value))
        else:
            self.set_local_hp_param(piece.of_weight(value), weight, optim_state_key)

    def get_fp32_grad_for_param(self, weight: torch.Tensor) -> torch.Tensor | None:
        if (piece := self._piece(weight)) is None or not weight.requires_grad:
            return None
        return self._ring.store.collect(piece.slot, self.get_local_fp32_grad_for_param(weight), torch.float32)

    def set_fp32_grad_for_param(self, value: torch.Tensor, weight: torch.Tensor) -> None:
        if (piece := self._piece(weight)) is not None:
            self.set_local_grad_for_param(piece.of_weight(value), weight)

    def update_fp32_grad_for_param_vectorized(
        self, update: Callable[..., torch.Tensor], weights: list[torch.Tensor]
    ) -> None:
        for weight in filter(self._piece, weights):
            self.set_fp32_grad_for_param(update(self.get_fp32_grad_for_param(weight), weight), weight)

    def get_local_fp32_param(self, weight: torch.Tensor, optim_state_key: str | None = None) -> torch.Tensor | None:
        if (piece := self._piece(weight)) is None:
            return None
        if optim_state_key is None or piece.start == piece.stop:
            return piece.parameter.detach().view(-1)
        state = self._optimizer.state.get(piece.parameter, {})
        if optim_state_key not in state:
            raise ZeroExtError(
                f"The optimizer has no {optim_state_key!r} for {piece.slot.name}, or none before a step."
            )
        return state[optim_state_key].view(-1)

    @torch.no_grad()
    def set_local_hp_param(self, value: torch.Tensor, weight: torch.Tensor, optim_state_key: str | None = None) -> None:
        """As under ZeRO, the model computes with a new master weight only after the next step."""
        piece = self._piece(weight)
        if piece is not None and self._masters is not None and optim_state_key is None:
            self._masters.separate(piece.slot.flat)
        if (share := self.get_local_fp32_param(weight, optim_state_key)) is not None:
            share.copy_(value.reshape(-1))

    def get_local_fp32_grad_for_param(self, weight: torch.Tensor) -> torch.Tensor | None:
        """The first call after a backward pass is collective, since it sums the ranks' gradients."""
        share = self._gradient(weight)
        return None if share is None else share.float()

    @torch.no_grad()
    def set_local_grad_for_param(self, value: torch.Tensor, weight: torch.Tensor) -> None:
        if (share := self._gradient(weight)) is not None:
            share.copy_(value.reshape(-1))

    def _gradient(self, weight: torch.Tensor) -> torch.Tensor | None:
        gradients = self._ring.gradients
        if (piece := self._piece(weight)) is None:
            return None
        if not gradients.is_settled:
            with self._ring.conductor.between_calls("a function that reads or writes gradients"):
                gradients.settle_all()
        total = gradients.sum_of(piece.slot.flat, creates=True) if piece.slot.flat.is_held else None
        return torch.empty(0, device=self._ring.grid.device) if total is None else piece.of_share(total).view(-1)

    def _piece(self, weight: torch.Tensor) -> Piece | None:
        slot = self._ring.store.slot_of(weight)
        return self._masters.pieces.get(slot) if self._masters and slot else None


class _Unpickled:
    """A saved weight names no class of the plugin."""

    def __reduce__(self) -> tuple[object, ...]:
        return set, ()


class _Needless(_Unpickled):
    """DeepSpeed's own ``linear`` gathers a weight that seems absent. A ring's has its values whenever it is read."""

    def __call__(self, *args: object, **kwargs: object) -> None:
        return None


class _Handle(_Unpickled):
    """It keeps neither the engine nor the weight alive."""

    def __init__(self, accessors: Accessors, method: str = "", weight: torch.Tensor | None = None) -> None:
        self._accessors = weakref.ref(accessors)
        self._method = method
        self._weight = None if weight is None else weakref.ref(weight)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        if (accessors := self._accessors()) is None:
            raise ZeroExtError("The engine of this weight has been destroyed.")
        return getattr(accessors, name)

    def __call__(self, *args: object) -> object:
        """Below ZeRO-3, DeepSpeed calls methods of the weight, which take a value first if they set one."""
        assert self._weight is not None
        method, values = getattr(self, self._method), args[: self._method.startswith("set")]
        return functools.partial(method, *values, self._weight())(*args[len(values) :])
