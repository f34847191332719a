"""Activation checkpointing that is exact for any inputs and outputs, and under a split backward pass."""

import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch.autograd.graph import saved_tensors_hooks
from torch.utils import _pytree as pytree

from zero_ext.errors import ZeroExtError
from zero_ext.pipe.interleaving import RandomState


class _Mould:
    """A nested value with its tensors taken out."""

    def __init__(self, value: Any) -> None:
        leaves, self._spec = pytree.tree_flatten(value)
        self._leaves = [_Mould if isinstance(leaf, torch.Tensor) else leaf for leaf in leaves]

    def filled(self, tensors: Any) -> Any:
        supply = iter(tensors)
        return pytree.tree_unflatten([next(supply) if leaf is _Mould else leaf for leaf in self._leaves], self._spec)


def _tensors_in(value: Any) -> list[torch.Tensor]:
    return [leaf for leaf in pytree.tree_leaves(value) if isinstance(leaf, torch.Tensor)]


def checkpoint_any(checkpoint: Callable[..., Any], needs_anchor: bool, layers: Callable[..., Any], *inputs: Any) -> Any:
    """Run ``layers`` under ``checkpoint``, which sees flat tensors on both sides.

    A reentrant checkpoint loses the gradients of nested tensors. If no input needs a gradient, as
    with token ids, it loses those of its parameters too; an empty anchor tensor prevents that.
    """
    if not torch.is_grad_enabled():
        return layers(*inputs)
    tensors, going_in = _tensors_in(inputs), _Mould(inputs)
    count = len(tensors)
    if needs_anchor and not any(tensor.requires_grad for tensor in tensors):
        tensors.append(torch.empty(0, requires_grad=True, device=tensors[0].device if tensors else None))
    coming_out: list[_Mould] = []

    def flat_layers(*flat: torch.Tensor) -> tuple[torch.Tensor, ...]:
        outputs = layers(*going_in.filled(flat))
        coming_out[:] = [_Mould(outputs)]
        return (*_tensors_in(outputs), *(anchor.clone() for anchor in flat[count:]))

    outputs = checkpoint(flat_layers, *tensors)
    return coming_out[0].filled([outputs] if isinstance(outputs, torch.Tensor) else outputs)


class Recomputed:
    """Stands in the graph for a saved tensor, and holds it once it has been recomputed."""

    tensor: torch.Tensor | None = None


def checkpoint_once(layers: Callable[..., Any], *inputs: torch.Tensor) -> Any:
    """A checkpoint that recomputes once for both parts of a split backward pass.

    DeepSpeed's two functions refuse a split pass, and torch's recomputes for each of its many autograd calls.
    """
    segment = _Segment(layers, inputs)
    versions = [tensor._version for tensor in inputs]
    with saved_tensors_hooks(segment.pack, segment.unpack):
        outputs = layers(*inputs)
    if versions != [tensor._version for tensor in inputs]:
        raise ZeroExtError(
            "A checkpointed layer changed its input in place, so it cannot be recomputed. "
            "Make that operation out of place, or leave the layer out of checkpointable_layers."
        )
    return outputs


class _Segment:
    def __init__(self, layers: Callable[..., Any], inputs: tuple[torch.Tensor, ...]) -> None:
        self._layers = layers
        self._inputs: list[Any] | None = [tensor.detach().requires_grad_(tensor.requires_grad) for tensor in inputs]
        self._random = RandomState()
        kind = self._random.device_type
        self._autocast = kind, torch.get_autocast_dtype(kind), torch.is_autocast_enabled(kind)
        self._stand_ins: list[weakref.ref[Recomputed]] = []

    def pack(self, _: torch.Tensor) -> Recomputed:
        stand_in = Recomputed()
        self._stand_ins.append(weakref.ref(stand_in))
        return stand_in

    def unpack(self, stand_in: Recomputed) -> torch.Tensor:
        if self._inputs is not None:
            inputs, self._inputs = self._inputs, None
            self._recompute(inputs)
        assert stand_in.tensor is not None
        return stand_in.tensor

    def _recompute(self, inputs: list[torch.Tensor]) -> None:
        saved: list[torch.Tensor] = []
        noting = saved_tensors_hooks(lambda tensor: saved.append(tensor.detach()), lambda nothing: nothing)
        with self._random.replayed(), torch.enable_grad(), torch.autocast(*self._autocast), noting:
            self._layers(*inputs)
        if len(saved) != len(self._stand_ins):
            raise ZeroExtError("A checkpointed layer took another path when it was recomputed.")
        for tensor, reference in zip(saved, self._stand_ins, strict=True):
            if (stand_in := reference()) is not None:
                stand_in.tensor = tensor
        saved.clear()
