"""A weight whose values are not on this device. It has their shape and dtype, and fetches them when they are read.

All ranks run the same script, so a write is left to the rank that stores the weight.
"""

import copy
import functools
from collections.abc import Callable, Iterable
from typing import Any, Protocol

import torch
from torch import nn
from torch.utils._pytree import tree_map_only

from zero_ext.tensors import function_name, written_by

_SOURCE = "_zero_ext_source"
# What needs no values. Nor does any property, apart from those that give a view.
_WITHOUT_VALUES = frozenset(
    {
        *("size", "dim", "ndimension", "numel", "nelement", "element_size", "get_device", "is_same_size"),
        *("is_floating_point", "is_complex", "is_signed", "is_inference", "is_pinned", "is_conj", "is_neg"),
        *("requires_grad_", "register_hook", "register_post_accumulate_grad_hook", "retain_grad", "storage_offset"),
        *("empty_like", "zeros_like", "ones_like", "full_like", "rand_like", "randn_like", "result_type"),
        *("new", "new_empty", "new_zeros", "new_ones", "new_full", "new_tensor", "record_stream"),
        *("__len__", "__hash__", "__dir__", "_is_view", "_has_compatible_shallow_copy_type"),
    }
)
_VIEWS = frozenset({"T", "mT", "H", "mH", "real", "imag"})
_CASTS = frozenset({"to", "cpu", "cuda", "xpu", "float", "double", "half", "bfloat16"})
_ADDRESSES = frozenset({"data_ptr", "untyped_storage", "storage", "_typed_storage"})

_moves: list[None] = []  # an entry for each call of ``Module.to`` that is under way


class Source(Protocol):
    """Where the values of one weight are."""

    name: str

    def read(self) -> torch.Tensor:
        """On the host or on this rank's device. The caller must not write to it."""

    def write(self, change: Callable[[torch.Tensor], object]) -> None:
        """Apply ``change`` if this rank stores the weight."""


class Remote:
    """Mixed into the class of a tensor whose data is a ``placeholder``."""

    @property
    def is_meta(self) -> bool:
        """True for the weight itself. What a script has taken from it, such as its ``data``, has values."""
        return isinstance(self, nn.Parameter)

    def is_contiguous(self, *_: object, **__: object) -> bool:
        return True

    def stride(self, *dimension: int) -> Any:
        return torch.empty(self.shape, device="meta").stride(*dimension)  # type: ignore[attr-defined]

    def __deepcopy__(self, memo: dict[int, Any]) -> torch.Tensor:
        twin = _detached_copy(self)
        own = {key: value for key, value in vars(self).items() if key in ("quant_state", "SCB")}
        vars(twin).update(copy.deepcopy(own, memo))
        return twin

    def __reduce_ex__(self, protocol: object) -> Any:
        return _detached_copy(self).__reduce_ex__(protocol)

    @classmethod
    def __torch_function__(cls, function: Any, types: object, args: Any = (), kwargs: Any = None) -> Any:
        with torch._C.DisableTorchFunctionSubclass():
            return _call(function, args, kwargs or {})


@functools.cache
def remote_class(kind: type) -> type:
    """It has the name of ``kind``, by which PEFT and Transformers know a quantized weight."""
    return type(kind.__name__, (Remote, kind), {})


def local_class(tensor: torch.Tensor) -> type:
    return type(tensor).__bases__[1] if isinstance(tensor, Remote) else type(tensor)


@torch.inference_mode(False)
def placeholder(shape: tuple[int, ...], dtype: torch.dtype, device: torch.device) -> torch.Tensor:
    """One element for any shape. It is NaN, so that a kernel which gets at it past torch gives no plausible result."""
    return _element(dtype, device).expand(shape).data


@functools.cache
def _element(dtype: torch.dtype, device: torch.device) -> torch.Tensor:
    return torch.full((), torch.nan if dtype.is_floating_point else 0, dtype=dtype, device=device)


def set_source(tensor: torch.Tensor, source: Source | None) -> None:
    vars(tensor).pop(_SOURCE, None)
    if source is not None:
        vars(tensor)[_SOURCE] = source


def source_of(tensor: Any) -> Source:
    return vars(tensor)[_SOURCE]


def make_local(tensor: torch.Tensor) -> None:
    """Fetch the values, and keep them. The object stays the same."""
    with torch._C.DisableTorchFunctionSubclass():
        values = _values(tensor)
    tensor.__class__ = local_class(tensor)
    tensor.data = values
    set_source(tensor, None)


def make_all_local(tensors: Iterable[torch.Tensor]) -> None:
    for tensor in tensors:
        if isinstance(tensor, Remote):
            make_local(tensor)


def once_local(tensors: list[torch.Tensor], stock: Callable[..., object], /, *args: object, **kwargs: object) -> object:
    make_all_local(tensors)
    tensors.clear()
    return stock(*args, **kwargs)


def with_gradient(tensor: torch.Tensor) -> torch.Tensor:
    """A copy of the values, through which a gradient reaches ``tensor``."""
    with torch._C.DisableTorchFunctionSubclass():
        return _Read.apply(tensor) if tensor.requires_grad and torch.is_grad_enabled() else _values(tensor)


class _Read(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, tensor: torch.Tensor) -> torch.Tensor:
        return _values(tensor)

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> torch.Tensor:
        return gradient


def _values(tensor: torch.Tensor) -> torch.Tensor:
    return source_of(tensor).read().to(tensor.device, tensor.dtype, copy=True, non_blocking=not tensor.is_cpu)


def _detached_copy(tensor: Any) -> torch.Tensor:
    with torch._C.DisableTorchFunctionSubclass():
        values = _values(tensor)
    if isinstance(tensor, nn.Parameter):
        return torch.Tensor._make_subclass(local_class(tensor), values, tensor.requires_grad)
    return values


def alias(source: Source, shape: tuple[int, ...], like: torch.Tensor) -> torch.Tensor:
    """A tensor that has the weight's values whenever it is read, with the dtype and device of ``like``."""
    tensor = placeholder(tuple(shape), like.dtype, like.device)
    set_source(tensor, source)
    tensor.__class__ = remote_class(torch.Tensor)
    return tensor


def moving(stock: Callable[..., object], /, *args: object, **kwargs: object) -> object:
    """Around what ``Module.to`` calls, which would else bring the whole model to every rank."""
    _moves.append(None)
    try:
        return stock(*args, **kwargs)
    finally:
        _moves.pop()


def _call(function: Any, args: tuple[Any, ...], kwargs: dict[str, object]) -> Any:
    name = function_name(function)
    first: Any = args[0] if args else kwargs.get("tensor")
    if function.__name__ == "__set__":
        return _assign_data(*args) if function.__self__.__name__ == "data" else function(*args)
    if name in ("data", "detach"):
        return alias(source_of(first), first.shape, first)
    if name in _WITHOUT_VALUES or (function.__name__ == "__get__" and name not in _VIEWS):
        return function(*args, **kwargs)
    if name in _ADDRESSES:
        if not isinstance(first, nn.Parameter):  # whoever asks is going to read the memory
            make_local(first)
        return 0 if name == "data_ptr" and isinstance(first, Remote) else function(*args, **kwargs)
    if name in ("type_as", "to", "view_as", "expand_as", "reshape_as") and not isinstance(first, Remote):
        return function(*args, **kwargs)
    if name in _CASTS and not kwargs.get("copy"):
        like = function(first.new_empty(0), *args[1:], **kwargs)
        if (like.device, like.dtype) == (first.device, first.dtype):
            return first
        if _moves and not like.is_meta:
            return alias(source_of(first), first.shape, like)
    written = written_by(function, args, kwargs)
    if any(isinstance(tensor, Remote) for tensor in written):
        return _write(function, args, kwargs, written)
    args, kwargs = tree_map_only(Remote, with_gradient, (args, kwargs))
    return function(*args, **kwargs)


def _assign_data(tensor: torch.Tensor, value: torch.Tensor) -> None:
    if isinstance(value, Remote) and source_of(value) is source_of(tensor):
        tensor.data = placeholder(tuple(tensor.shape), value.dtype, value.device)
        return
    source_of(tensor).write(lambda stored: stored.copy_(with_gradient(value) if isinstance(value, Remote) else value))


def _write(function: Any, args: tuple[object, ...], kwargs: dict[str, object], targets: list[torch.Tensor]) -> Any:
    """Each written weight is changed by a call of its own, in which the others are scratch."""

    def change(target: torch.Tensor, stored: torch.Tensor) -> None:
        values = stored.to(target.device)

        def substitute(tensor: torch.Tensor) -> torch.Tensor:
            if tensor is target:
                return values
            if any(tensor is other for other in targets):
                return torch.zeros_like(tensor)
            return _values(tensor) if isinstance(tensor, Remote) else tensor

        own_args, own_kwargs = tree_map_only(torch.Tensor, substitute, (args, kwargs))
        function(*own_args, **own_kwargs)
        stored.copy_(values)

    for target in targets:
        if isinstance(target, Remote):
            source_of(target).write(functools.partial(change, target))
        else:
            change(target, target)
    return targets[0] if len(targets) == 1 else None
