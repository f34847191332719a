"""Tensors whose data is on another stage. They have a shape and a dtype, and any use of their data raises."""

from collections.abc import Container, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

import torch
from torch.utils import _pytree as pytree

from zero_ext import quantized
from zero_ext.hf.replay.anatomy import SplitError
from zero_ext.tensors import become, function_name

# What may be asked of a tensor without reading it.
_ABOUT_DEVICE = {"device", "get_device", "is_cpu", "is_cuda", "is_xpu", "is_mps", "is_meta"}
_ABOUT_SHAPE = {"shape", "size", "dim", "ndim", "ndimension", "numel", "nelement", "__len__"}
_ABOUT_TYPE = {"dtype", "element_size", "itemsize", "nbytes", "is_floating_point", "is_complex"}
METADATA = _ABOUT_DEVICE | _ABOUT_SHAPE | _ABOUT_TYPE | {"layout", "is_sparse", "is_nested", "is_quantized"}
CALL_INSTEAD = 'To call the model, or its generate, on all ranks, set "schedule": "ring" in zero_ext.pipeline.'
UNFORESEEN = (
    "This batch takes a path through the model that the trial at initialize, on plain text, did not. "
    "Train on such batches without pipeline.stages."
)
SAVE_INSTEAD = (
    "On every rank, call trainer.save_model() or zero_ext.hf.save_pretrained(engine, folder), which can also merge "
    "adapters. zero_ext.hf.iter_weights(engine) yields the tensors."
)
_running_on: ContextVar[torch.device | None] = ContextVar("running_on", default=None)


@contextmanager
def running_on(device: torch.device) -> Iterator[None]:
    """Absent weights claim to be on ``device``, since models move their tensors to where a weight is."""
    token = _running_on.set(device)
    try:
        yield
    finally:
        _running_on.reset(token)


class StandIn(torch.Tensor):
    """A tensor that an earlier stage computed and has not sent. ``refusal`` says which, and what to do about it."""

    refusal: str
    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    @staticmethod
    def of(shape: list[int], refusal: str, **options: Any) -> "StandIn":
        stand_in: Any = torch.Tensor._make_wrapper_subclass(StandIn, shape, **options)
        stand_in.refusal = refusal
        return stand_in

    @classmethod
    def __torch_dispatch__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        refusal = next(leaf.refusal for leaf in pytree.tree_leaves((args, kwargs)) if isinstance(leaf, StandIn))
        raise SplitError(f"{function} reads {refusal}")

    def __repr__(self, **_: Any) -> str:  # type: ignore[override]
        return f"StandIn(size={tuple(self.shape)})"


class _Absent:
    absent_name: str

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, device = function_name(function), _running_on.get()
        if device is not None and name in _ABOUT_DEVICE:
            return function(torch.empty(0, device=device))
        with torch._C.DisableTorchFunctionSubclass():
            if name not in METADATA and name not in ("requires_grad", "copy_"):
                _refuse_use(pytree.tree_leaves((args, kwargs)), name, device is not None)
            return function(*args, **(kwargs or {}))

    def __reduce_ex__(self, protocol: Any) -> Any:
        raise SplitError(f"A weight of another stage cannot be saved on this rank. {SAVE_INSTEAD}")


def _refuse_use(arguments: list[Any], operation: str, in_pass: bool) -> None:
    """Torch itself lets some products of a real tensor and a meta one return uninitialised memory."""
    name = next((getattr(item, "absent_name", "a weight") for item in arguments if isinstance(item, _Absent)), "")
    if in_pass:
        raise SplitError(f"{operation} reads {name}, which is on another stage. {UNFORESEEN}")
    if any(isinstance(item, torch.Tensor) and not item.is_meta for item in arguments):
        raise SplitError(
            f"{name} is on another stage, so the model cannot run on this rank alone. "
            f"Use the engine's train_batch and eval_batch. {CALL_INSTEAD}"
        )


class AbsentParameter(_Absent, torch.nn.Parameter):
    """A parameter of another stage, on the meta device."""


class AbsentBuffer(_Absent, torch.Tensor):
    """A buffer of another stage, on the meta device."""


def give_up_others(model: torch.nn.Module, mine: Container[torch.Tensor], dtype: torch.dtype | None) -> None:
    for layer in quantized.layers_of(model).values():
        if layer.weight not in mine:
            quantized.drop_scales(layer)
    for name, tensor in [*model.named_parameters(), *model.named_buffers()]:
        if tensor not in mine:
            give_up(tensor, name, dtype)


def give_up(tensor: torch.Tensor, name: str, dtype: torch.dtype | None) -> None:
    """Free a parameter or buffer, and keep the object. ``dtype`` is what the stage that holds it casts it to."""
    kind: Any = AbsentParameter if isinstance(tensor, torch.nn.Parameter) else AbsentBuffer
    if quantized.is_packed(tensor):
        kind, dtype = quantized.class_with(kind, type(tensor)), None
    dtype = dtype if dtype is not None and tensor.is_floating_point() else tensor.dtype
    empty = torch.empty(tensor.shape, dtype=dtype, device="meta")
    become(tensor, torch.Tensor._make_subclass(kind, empty, tensor.requires_grad))
    tensor.absent_name = name  # type: ignore[attr-defined]
