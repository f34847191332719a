"""Tensors that autograd saves, held so that a split backward pass can read them twice and free them early."""

import functools
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch.autograd.graph import saved_tensors_hooks


class SavedTensor:
    """Stands in the graph for a saved tensor. ``load`` sets ``tensor`` when it is first needed."""

    __slots__ = ("__weakref__", "load", "tensor")

    def __init__(self, load: Callable[["SavedTensor"], None], tensor: torch.Tensor | None = None) -> None:
        self.load, self.tensor = load, tensor

    def unpack(self) -> torch.Tensor:
        if self.tensor is None:
            self.load(self)
        assert self.tensor is not None
        return self.tensor


def unpacked_once() -> AbstractContextManager[Any]:
    """Wraps the caller's saved-tensor hooks, if any. An offloader may hand each tensor back only once."""
    hooks = torch._C._autograd._top_saved_tensors_default_hooks(False)
    if hooks is None:
        return nullcontext()
    pack, unpack = hooks

    def load(packed: Any, saved: SavedTensor) -> None:
        saved.tensor = unpack(packed)

    return saved_tensors_hooks(lambda tensor: SavedTensor(functools.partial(load, pack(tensor))), SavedTensor.unpack)


@functools.cache
def saved_names(kind: Any) -> tuple[str, ...]:
    return tuple(name for name in dir(kind) if name.startswith("_raw_saved_"))


def saved_by(node: Any) -> list[Any]:
    saved = [getattr(node, name) for name in saved_names(node.__class__)]
    return [item for group in saved for item in (group if isinstance(group, tuple) else [group])]


def free_saved(node: Any, *_: Any) -> None:
    """For a node that has run in a graph that is retained."""
    for saved in saved_by(node):
        if isinstance(saved.data, SavedTensor):
            saved.data.tensor, saved.data.load = None, _forget
        # Scalars stay: a dispatch mode, such as a FLOP counter, fails on one that wraps a Python number.
        elif saved.unpack_hook is None and saved.data is not None and saved.data.dim():
            saved.register_hooks(_forget, _forget)


def _forget(_: Any) -> None:
    return None
