"""What torch lacks a call for: finding tensors in nested values, getting at their bytes, and changing their class."""

import ctypes
import weakref
from collections.abc import Mapping, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch.utils import _pytree as pytree

StorageKey = weakref.ref[torch.UntypedStorage]  # tells storages apart, even one that takes the place of another

_OPERATORS = ("add", "sub", "mul", "div", "truediv", "floordiv", "mod", "pow", "and", "or", "xor")
_IN_PLACE = frozenset({"__setitem__", *(f"__i{operator}__" for operator in _OPERATORS)})


def tensors_in(value: Any) -> list[torch.Tensor]:
    return [leaf for leaf in pytree.tree_leaves(value) if isinstance(leaf, torch.Tensor)]


def size_of(value: Any) -> int:
    return sum(tensor.numel() * tensor.element_size() for tensor in tensors_in(value))


def is_dense(tensor: torch.Tensor) -> bool:
    """Whether it has strided data of its own."""
    is_wrapper = type(tensor).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__
    return tensor.layout is torch.strided and not tensor.is_meta and not is_wrapper


def bytes_by_storage(value: Any) -> dict[StorageKey, int]:
    """Lazy logits stay lazy."""
    with torch._C.DisableTorchFunction():
        parts = (part for t in tensors_in(value) for part in ((t._indices(), t._values()) if t.is_sparse else (t,)))
        storages = [part.untyped_storage() for part in parts if is_dense(part)]
    return {weakref.ref(storage): storage.nbytes() for storage in storages}


def host_memory(flat: torch.Tensor) -> Any:
    """Valid while ``flat`` lives. Unlike ``numpy()``, it takes any dtype and leaves the storage resizable."""
    return (ctypes.c_char * flat.nbytes).from_address(flat.data_ptr())


def broadcast_from(source: int, tensor: torch.Tensor, device: torch.device, group: Any = None) -> None:
    """In place, for any dtype and strides, and for a tensor that is not on the group's ``device``."""
    value = tensor.data.to(device).contiguous()
    dist.broadcast(value.view(-1).view(torch.uint8), source, group)
    if value.data_ptr() != tensor.data_ptr():
        tensor.data.copy_(value)


def become(tensor: torch.Tensor, other: torch.Tensor) -> None:
    """Give the object ``tensor`` the data, graph and class of ``other``, so that all who hold it see the change.

    It keeps its attributes and its hooks.
    """
    torch._C._swap_tensor_impl(tensor, other)
    tensor.__class__, other.__class__ = other.__class__, tensor.__class__
    with torch._C.DisableTorchFunctionSubclass():
        for name in ("_backward_hooks", "_post_accumulate_grad_hooks"):
            if (hooks := getattr(tensor, name)) is not None:
                setattr(tensor, name, hooks)  # autograd learns of them when they are assigned


def function_name(function: Any) -> str:
    """Of a function that reaches ``__torch_function__``, or of the property that it reads."""
    name = getattr(function, "__name__", "")
    return getattr(function.__self__, "__name__", name) if name == "__get__" else name


def written_by(function: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> list[torch.Tensor]:
    """The tensors whose values a function that reaches ``__torch_function__`` changes, going by torch's names."""
    name = getattr(function, "__name__", "")
    is_method = name.endswith("_") and not name.endswith("__") and name not in ("requires_grad_", "detach_")
    in_place = is_method or name in _IN_PLACE or kwargs.get("inplace")
    first = args[0] if args else kwargs.get("tensor")
    return tensors_in([kwargs.get("out"), first if in_place else None]) if in_place or "out" in kwargs else []
