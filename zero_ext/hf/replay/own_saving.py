"""A rank holds only part of a split model, so the model's own ways to save itself refuse before they touch the disk."""

import functools
import inspect
import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

import torch
from torch import nn

from zero_ext.hf.pieces import has_adapters
from zero_ext.hf.replay.absent import SAVE_INSTEAD
from zero_ext.hf.replay.anatomy import SplitError
from zero_ext.patching import Patches

_is_listing: ContextVar[bool] = ContextVar("is_listing", default=False)


def guard(model: nn.Module, held: nn.Module) -> None:
    """``model`` has given up the other ranks' weights, and ``held`` is the engine's module, which has the rest."""
    if not _absent(model):
        return
    held.register_state_dict_pre_hook(_refuse_state_dict)
    if "__reduce_ex__" in vars(model):  # from an earlier engine
        return
    patches = Patches()  # not kept, since a cycle would hold the weights until the next garbage collection
    for module in filter(_absent, model.modules()):
        module.register_state_dict_pre_hook(_refuse_unless_gathered)
        if hasattr(type(module), "save_pretrained"):
            patches.set(module, "save_pretrained", functools.partial(_save_given_weights, weakref.ref(module)))
            patches.set(module, "__reduce_ex__", functools.partial(_refuse, "copy or pickle"))
        if hasattr(type(module), "merge_and_unload"):
            patches.set(module, "merge_and_unload", functools.partial(_refuse, "merge_and_unload"))


@contextmanager
def listing() -> Iterator[None]:
    """Within the block, ``state_dict`` serves code that wants only its names, as ``keep_vars=True`` always does."""
    token = _is_listing.set(True)
    try:
        yield
    finally:
        _is_listing.reset(token)


def _absent(module: nn.Module) -> list[torch.Tensor]:
    state = nn.Module.state_dict(module, keep_vars=True)  # a wrapper's own may leave the layers out
    return [tensor for tensor in state.values() if getattr(tensor, "is_meta", False)]


def _refuse_state_dict(module: nn.Module, prefix: str, keep_vars: bool) -> None:
    if not (keep_vars or _is_listing.get()):
        _refuse("state_dict")


def _refuse_unless_gathered(module: nn.Module, prefix: str, keep_vars: bool) -> None:
    if not keep_vars and _absent(module):
        _refuse_state_dict(module, prefix, keep_vars)


def _save_given_weights(reference: weakref.ref[Any], /, *args: Any, **kwargs: Any) -> Any:
    """Under ZeRO-3, Accelerate's ``get_state_dict`` brings all the weights to rank 0, which passes them in here."""
    model: Any = reference()
    stock = functools.partial(type(model).save_pretrained, model)
    given = kwargs | inspect.signature(stock).bind(*args, **kwargs).arguments
    if not given.get("is_main_process", True):
        return None
    own, state = model.state_dict(keep_vars=True), given.get("state_dict") or {}
    needed = {id(tensor) for tensor in _absent(model) if tensor.requires_grad or not has_adapters(model)}
    if not state or needed - {id(own.get(name)) for name, value in state.items() if not getattr(value, "is_meta", 0)}:
        _refuse("save_pretrained")
    with listing():
        return stock(*args, **kwargs)


def _refuse(call: str, *_: Any, **__: Any) -> None:
    raise SplitError(f"A split model's own {call} would lack the weights of the other stages. {SAVE_INSTEAD}")
