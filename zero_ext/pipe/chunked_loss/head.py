"""Lets a head run as it is written, and catches its product with the vocabulary's matrix."""

import functools
import weakref
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
import torch.nn.functional as F
from torch.overrides import TorchFunctionMode

from zero_ext.patching import overridden
from zero_ext.pipe.chunked_loss.kernel import Operands
from zero_ext.pipe.chunked_loss.lazy_logits import LazyLogits

_LINEAR = torch._C._nn.linear
_PRODUCTS = (torch.matmul, torch.Tensor.matmul, torch.Tensor.__matmul__, torch.mm, torch.Tensor.mm)


class ChunkedHead:
    """A head whose first training pass needs whole logits is left alone from then on, and ``is_chunked`` turns false.

    No other pass decides that, since an evaluation or a rare look at the logits must not cost every later step.
    """

    def __init__(self, layer: Any, shapes: set[torch.Size]) -> None:
        self._layer, self._shapes = layer, shapes
        self.is_chunked, self._has_trained = True, False
        self._products: weakref.WeakSet[Any] = weakref.WeakSet()

    @classmethod
    def of(cls, layer: Any) -> "ChunkedHead | None":
        """``layer`` is a module, or the ``functools.partial`` of a tied layer's function and its module."""
        modules = layer.args if isinstance(layer, functools.partial) else (layer,)
        parts = [part for module in modules if isinstance(module, torch.nn.Module) for part in module.modules()]
        matrices = [_shape(p) for part in parts for p in part.parameters(recurse=False) if len(_shape(p)) == 2]
        # The vocabulary's matrix is the tallest, unless the layer also embeds more positions than it has words.
        tables = {_shape(part.weight) for part in parts if isinstance(part, torch.nn.Embedding)}
        return cls(layer, {max(matrices), *tables}) if matrices else None

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self._run(self._layer, *args, **kwargs)

    def deferred(self) -> AbstractContextManager[None]:
        """Within the block, the head gives lazy logits to whatever model calls it."""
        if not self.is_chunked:
            return nullcontext()
        return overridden(self._layer, forward=functools.partial(self._run, self._layer.forward))

    def make_whole(self) -> None:
        """Before the weight changes: compute the lazy logits that someone still holds."""
        for product in list(self._products):
            if any(member() is not None for member in product.members):
                product.make_whole()

    def _run(self, function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        if not self.is_chunked:
            return function(*args, **kwargs)
        decides = torch.is_grad_enabled() and not self._has_trained
        self._has_trained |= decides
        # zero.Init replaces F.linear with an autograd function, inside which a product cannot be put off.
        interception = _Interception(self._shapes, functools.partial(self._made_whole, decides), self._products)
        with overridden(F, linear=_LINEAR), interception:
            return function(*args, **kwargs)

    def _made_whole(self, decides: bool) -> None:
        self.is_chunked &= not decides


def _shape(parameter: torch.Tensor) -> torch.Size:
    return getattr(parameter, "ds_shape", parameter.shape)


class _Interception(TorchFunctionMode):
    def __init__(self, shapes: set[torch.Size], on_whole: Callable[[], None], products: Any) -> None:
        super().__init__()
        self._products = products
        self._shapes, self._on_whole, self._tracks_gradients = shapes, on_whole, torch.is_grad_enabled()

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        # Gradients are off inside someone else's autograd function, which has its own backward pass.
        operands = (
            self._operands(func, args, kwargs or {}) if torch.is_grad_enabled() == self._tracks_gradients else None
        )
        if operands is None:
            return func(*args, **(kwargs or {}))
        return LazyLogits.of(operands, self._on_whole, self._products)

    def _operands(self, func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Operands | None:
        if func is _LINEAR:
            given = dict(zip(("input", "weight", "bias"), args, strict=False), **kwargs)
            tensors: list[Any] = [given["input"], given["weight"], given.get("bias")]
        elif func in _PRODUCTS and len(args) == 2 and not kwargs and getattr(args[1], "ndim", 0) == 2:
            tensors = [args[0], args[1].t(), None]
        else:
            return None
        if any(type(tensor) not in (torch.Tensor, torch.nn.Parameter, type(None)) for tensor in tensors):
            return None
        hidden, weight, bias = tensors
        if weight.shape not in self._shapes or hidden.dim() < 2 or hidden.shape[-1] != weight.shape[1]:
            return None
        if torch.is_autocast_enabled(kind := weight.device.type):
            dtype = torch.get_autocast_dtype(kind)
            tensors = [t if t is None or t.dtype is torch.float64 else t.to(dtype) for t in tensors]
        alike = len({(tensor.dtype, tensor.device) for tensor in tensors if tensor is not None}) == 1
        return Operands(*tensors) if alike and (bias is None or bias.shape == weight.shape[:1]) else None
