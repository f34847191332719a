"""Counts the bytes of the tensors that are made while it is on."""

import weakref
from typing import Any

import torch
from torch.utils import _pytree as pytree
from torch.utils._python_dispatch import TorchDispatchMode


class ByteMeter(TorchDispatchMode):
    """Unlike the profiler, it also sees the frees that gloo makes on its own threads.

    It asks every storage for its size after each operation. The memory budget's ``LiveBytes`` is quicker, but misses
    a storage that is resized in place.
    """

    def __init__(self) -> None:
        super().__init__()
        self._counted: weakref.WeakKeyDictionary[torch.UntypedStorage, bool] = weakref.WeakKeyDictionary()
        self.peak = 0

    @property
    def live(self) -> int:
        # By its present size, since FSDP frees a storage by resizing it.
        return sum(storage.nbytes() for storage, counted in self._counted.items() if counted)

    def ignore(self, tensors: Any) -> None:
        for storage in _storages(tensors):
            self._counted[storage] = False

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        given = _storages((args, kwargs))
        if made := [storage for storage in _storages(result) if storage not in given and storage not in self._counted]:
            self._counted.update(dict.fromkeys(made, True))
            self.peak = max(self.peak, self.live)
        return result


def _storages(value: Any) -> list[torch.UntypedStorage]:
    """One on the meta device, as of another stage's weight, reports a size but takes no memory."""
    tensors = [leaf for leaf in pytree.tree_leaves(value) if isinstance(leaf, torch.Tensor)]
    return [tensor.untyped_storage() for tensor in tensors if not tensor.is_meta]
