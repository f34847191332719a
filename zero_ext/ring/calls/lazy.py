"""The result of a layer that has been recorded and not yet run. The first read runs the whole chain."""

from collections.abc import Callable
from typing import Any

import torch

from zero_ext.tensors import function_name, tensors_in

_WITHOUT_VALUES = frozenset(
    {
        *("shape", "size", "dim", "ndim", "numel", "__len__", "dtype", "is_floating_point", "element_size", "layout"),
        *("device", "is_cuda", "is_cpu", "is_meta", "is_nested", "requires_grad", "grad_fn", "is_leaf", "__hash__"),
    }
)


class Lazy(torch.Tensor):
    """It is part of the autograd graph from the start. Once it has its values, it is an ordinary tensor."""

    run: Callable[[], None]

    @classmethod
    def __torch_function__(cls, function: Any, types: object, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = function_name(function), kwargs or {}
        with torch._C.DisableTorchFunctionSubclass():
            if name in _WITHOUT_VALUES:
                return function(*args, **kwargs)
            if name in ("to", "contiguous") and type(args[0]) is Lazy and _changes_nothing(function, args, kwargs):
                return args[0]
        for tensor in tensors_in((args, kwargs)):
            if type(tensor) is Lazy:
                tensor.run()
        return function(*args, **kwargs)


def fill(lazy: torch.Tensor, values: torch.Tensor) -> None:
    lazy.__class__ = torch.Tensor
    del lazy.run  # type: ignore[attr-defined]
    lazy.data = values


def _changes_nothing(function: Any, args: tuple[torch.Tensor, ...], kwargs: dict[str, object]) -> bool:
    empty = args[0].new_empty(0)
    return "memory_format" not in kwargs and function(empty, *args[1:], **kwargs) is empty
