"""Activation checkpointing that is exact for any arguments, under split backward passes and under ZeRO."""

import weakref
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import torch
from deepspeed.runtime.activation_checkpointing import checkpointing
from torch.autograd.graph import saved_tensors_hooks
from torch.utils import _pytree as pytree

from zero_ext.budget.randomness import RandomState
from zero_ext.budget.saved_tensors import SavedTensor
from zero_ext.budget.switches import as_switched_now as as_switched_now
from zero_ext.errors import ZeroExtError

_IN_PLACE = "Make that operation out of place, or leave the layer out of checkpointable_layers."


def recompute(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Call ``function``, keep only its arguments for the backward pass, and run it once more there.

    The graph stays whole, so a weight that is used twice gets one gradient, and both parts of a split
    backward pass share one recomputation. DeepSpeed's two functions refuse a split pass, and torch's
    recomputes for each of its many autograd calls.
    """
    if not torch.is_grad_enabled():
        return function(*args, **kwargs)
    inputs = TensorTemplate.of((args, kwargs))[1]
    versions = [tensor._version for tensor in inputs]
    outputs = (segment := Segment(function, args, kwargs)).run(*args, **kwargs)
    segment.forget_saved()
    if versions != [tensor._version for tensor in inputs]:
        raise ZeroExtError(f"A checkpointed layer changed its input in place, so it cannot be recomputed. {_IN_PLACE}")
    return outputs


def checkpoint_function(module: Any) -> Callable[..., Any]:
    """What runs a pipeline module's checkpointed layers: its own function, unless that only recomputes."""
    given = module.activation_checkpoint_func
    options = checkpointing.PARTITION_ACTIVATIONS or checkpointing.CPU_CHECKPOINT or checkpointing.PROFILE_TIME
    if given in (checkpointing.checkpoint, checkpointing.non_reentrant_checkpoint) and not options:
        return recompute
    trains = any(parameter.requires_grad for layer in module.children() for parameter in layer.parameters())
    needs_anchor = trains and given is not checkpointing.non_reentrant_checkpoint
    return lambda layers, *inputs: _with_flat_tensors(given, needs_anchor, layers, inputs)


def _with_flat_tensors(checkpoint: Callable[..., Any], needs_anchor: bool, layers: Any, inputs: tuple[Any, ...]) -> Any:
    """Run ``layers`` under ``checkpoint``, which sees flat tensors on both sides.

    A reentrant checkpoint loses the gradients of nested tensors. If no input needs a gradient, as
    with token ids, it loses those of its parameters too; an empty anchor tensor prevents that.
    """
    if not torch.is_grad_enabled():
        return layers(*inputs)
    going_in, tensors = TensorTemplate.of(inputs)
    given = len(tensors)
    if needs_anchor and not any(tensor.requires_grad for tensor in tensors):
        tensors.append(torch.empty(0, requires_grad=True, device=tensors[0].device if tensors else None))
    coming_out: list[TensorTemplate] = []
    originals = [(tensor.detach(), tensor._version) for tensor in tensors]

    def flat_layers(*flat: torch.Tensor) -> tuple[torch.Tensor, ...]:
        if coming_out and any(tensor._version != version for tensor, version in originals):
            raise ZeroExtError(f"The input of a checkpointed layer was changed in place. {_IN_PLACE}")
        template, outputs = TensorTemplate.of(layers(*going_in.filled(flat)))
        coming_out[:] = [template]
        return (*outputs, *(anchor.clone() for anchor in flat[given:]))

    if checkpointing.PARTITION_ACTIVATIONS or checkpointing.CPU_CHECKPOINT:
        originals.clear()  # the checkpoint keeps copies, and these references would undo its saving
    outputs = checkpoint(flat_layers, *tensors)
    return coming_out[0].filled([outputs] if isinstance(outputs, torch.Tensor) else outputs)


class TensorTemplate:
    """A nested value with its tensors taken out."""

    def __init__(self, leaves: list[Any], spec: Any) -> None:
        self._leaves, self._spec = leaves, spec

    @classmethod
    def of(cls, value: Any) -> tuple["TensorTemplate", list[torch.Tensor]]:
        leaves, spec = pytree.tree_flatten(value)
        tensors = [leaf for leaf in leaves if isinstance(leaf, torch.Tensor)]
        return cls([cls if isinstance(leaf, torch.Tensor) else leaf for leaf in leaves], spec), tensors

    @property
    def constants(self) -> tuple[Any, ...]:
        return tuple(self._leaves)

    @property
    def is_plain(self) -> bool:
        """Whether it holds nothing that a call could change."""
        return all(leaf is TensorTemplate or isinstance(leaf, int | float | str | None) for leaf in self._leaves)

    def filled(self, tensors: Any) -> Any:
        supply = iter(tensors)
        leaves = [next(supply) if leaf is TensorTemplate else leaf for leaf in self._leaves]
        return pytree.tree_unflatten(leaves, self._spec)


class _KeepInputs(torch.autograd.Function):
    """Saves tensors as any operation does, so that autograd notices in-place changes and offloading hooks apply."""

    @staticmethod
    def forward(ctx: Any, anchor: torch.Tensor, *inputs: torch.Tensor) -> torch.Tensor:
        ctx.save_for_backward(*inputs)
        return torch.empty(0)


class _Recomputed(Exception):
    """Ends a recomputation early."""


class Segment:
    """One call of ``function``, which is recomputed only if ``forget_saved`` comes before its backward pass."""

    def __init__(self, function: Callable[..., Any], args: Any, kwargs: Any, random: RandomState | None = None) -> None:
        self._function, (self._template, inputs) = function, TensorTemplate.of((args, kwargs))
        self._needs_gradient = [tensor.requires_grad for tensor in inputs]
        self._kept = _KeepInputs.apply(torch.empty(0, requires_grad=True), *(tensor.detach() for tensor in inputs))
        self._random = random or RandomState()
        kind = self._random.device_type
        self._autocast = kind, torch.get_autocast_dtype(kind), torch.is_autocast_enabled(kind)
        self._saved: list[weakref.ref[SavedTensor]] = []
        self._shapes: list[torch.Size] = []

    def run(self, /, *args: Any, **kwargs: Any) -> Any:
        try:
            with saved_tensors_hooks(self._pack, SavedTensor.unpack):
                return self._function(*args, **kwargs)
        except BaseException:
            self.forget_saved()
            raise
        finally:
            torch.clear_autocast_cache()  # or it would keep the 16-bit weights that this layer no longer saves

    def _pack(self, tensor: torch.Tensor) -> SavedTensor:
        """The tensor stays until the layer returns, since the layer itself may call ``autograd.grad``."""
        saved = SavedTensor(self._recompute, tensor.detach())
        self._saved.append(weakref.ref(saved))
        self._shapes.append(tensor.shape)
        return saved

    def saved_tensors(self) -> list[torch.Tensor | None]:
        return [saved.tensor for reference in self._saved if (saved := reference()) is not None]

    def forget_saved(self) -> None:
        for reference in self._saved:
            if (saved := reference()) is not None:
                saved.tensor = None

    def _recompute(self, _: SavedTensor) -> None:
        """Stops at the last tensor that the graph still needs, which often spares the layer's last product."""
        (args, kwargs), found = self._template.filled(self._take_inputs()), []
        needed = [reference() for reference in self._saved]
        while needed[-1] is None:
            needed.pop()

        def note(tensor: torch.Tensor) -> int:
            found.append((tensor.detach(), tensor._version))
            if len(found) == len(needed):
                raise _Recomputed
            return len(found) - 1

        noting = saved_tensors_hooks(note, lambda index: found[index][0])
        with (
            self._random.replayed(),
            torch.enable_grad(),
            torch.autocast(*self._autocast),
            noting,
            suppress(_Recomputed),
        ):
            self._function(*args, **kwargs)
        if [tensor.shape for tensor, _ in found[: len(needed)]] != self._shapes[: len(needed)]:
            raise ZeroExtError("A checkpointed layer took another path when it was recomputed.")
        for (tensor, version), saved in zip(found, needed, strict=False):
            if saved is not None:
                if tensor._version != version:
                    raise ZeroExtError("A checkpointed layer changes in place a tensor that its backward pass needs.")
                saved.tensor = tensor
        found.clear()
        needed.clear()

    def _take_inputs(self) -> list[torch.Tensor]:
        if self._kept is None:
            raise ZeroExtError("The backward pass went through a checkpointed layer twice.")
        kept, self._kept = self._kept, None
        try:
            inputs = kept.grad_fn.saved_tensors
        except RuntimeError as error:
            if "inplace" not in str(error):
                raise
            raise ZeroExtError(f"The input of a checkpointed layer was changed in place later. {_IN_PLACE}") from error
        return [t.detach().requires_grad_(needed) for t, needed in zip(inputs, self._needs_gradient, strict=True)]
