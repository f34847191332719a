"""Gives adapters their usual initial values on a model whose weights have not been read.

PEFT moves each new adapter to its base weight's device, which on the meta device loses the values, and some methods
compute them from that weight. So while PEFT wraps a layer, the layer's weights pose as CPU tensors, and are read if
anything uses them.
"""

import functools
import inspect
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from peft.tuners.tuners_utils import BaseTuner
from peft.utils import ModulesToSaveWrapper
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from zero_ext import patching
from zero_ext.hf import stored


@functools.cache
def watch_peft() -> None:
    """It lasts, since the model may be wrapped at any time. A model that has its weights is not affected."""
    patching.Patches().wrap(BaseTuner, "inject_adapter", _inject)


def _inject(stock: Callable[..., Any], tuner: Any, model: nn.Module, *args: Any, **kwargs: Any) -> Any:
    if not stored.unread(model):
        return stock(tuner, model, *args, **kwargs)
    wrap = tuner._create_and_replace

    def wrap_with_weights(*args: Any, **kwargs: Any) -> Any:
        with _lent(stored.unread(inspect.signature(wrap).bind(*args, **kwargs).arguments["target"])):
            return wrap(*args, **kwargs)

    with patching.overridden(tuner, _create_and_replace=wrap_with_weights):
        result = stock(tuner, model, *args, **kwargs)
    for module in model.modules():
        if isinstance(module, ModulesToSaveWrapper):  # a saved adapter may be loaded into these copies next
            stored.fill(stored.unread(module.modules_to_save), "cpu")
    return result


@contextmanager
def _lent(origins: dict[nn.Parameter, stored.Origin]) -> Iterator[None]:
    """Afterwards the weights are on the meta device again, unless they were changed, as PiSSA does."""
    before = {param: param.detach() for param in origins}
    for param in origins:
        stored.replace_data(param, torch.empty_like(param, device="cpu"))  # untouched pages take no memory
    reader = _ReadOnUse(origins)
    try:
        with reader:
            yield
    finally:
        for param, origin in origins.items():
            if reader.is_unread(param) or torch.equal(param, _value(param, origin)):
                stored.replace_data(param, torch.empty_like(before[param]))


class _ReadOnUse(TorchDispatchMode):
    def __init__(self, origins: dict[nn.Parameter, stored.Origin]) -> None:
        super().__init__()
        self._unread = {_address(param): (param.data, origin) for param, origin in origins.items()}

    def is_unread(self, param: nn.Parameter) -> bool:
        return _address(param) in self._unread

    def __torch_dispatch__(self, func: Any, types: Any, args: tuple = (), kwargs: dict | None = None) -> Any:
        for tensor in () if func.is_view else tree_leaves((args, kwargs)):
            if isinstance(tensor, torch.Tensor) and _address(tensor) in self._unread:
                weight, origin = self._unread.pop(_address(tensor))
                weight.copy_(_value(weight, origin))
        return func(*args, **(kwargs or {}))


def _address(tensor: torch.Tensor) -> int:
    return tensor.untyped_storage().data_ptr()


def _value(like: torch.Tensor, origin: stored.Origin) -> torch.Tensor:
    return origin.source.read(like.dtype, "cpu")[origin.name]
