"""Counts the bytes of the tensors that are made while it is on."""

from typing import Any

import torch
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils import _pytree as pytree
from torch.utils._python_dispatch import TorchDispatchMode

Key = StorageWeakRef  # tells storages apart, even one that takes the place of another


class LiveBytes(TorchDispatchMode):
    def __init__(self) -> None:
        super().__init__()
        self.sizes: dict[Key, int] = {}
        self.peak = self._at_most = 0

    @property
    def live(self) -> int:
        return sum(self.alive().values())

    def alive(self) -> dict[Key, int]:
        self.sizes = {key: size for key, size in self.sizes.items() if not key.expired()}
        self._at_most = sum(self.sizes.values())
        return dict(self.sizes)

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        self.count(result, (args, kwargs))
        return result

    def count(self, result: Any, given: Any = ()) -> None:
        old = bytes_by_storage(given)
        if new := {key: size for key, size in bytes_by_storage(result).items() if key not in old}:
            self.sizes.update(new)
            self._at_most += sum(new.values())
            if self._at_most > self.peak:
                self.peak = max(self.peak, self.live)


def tensors_in(value: Any) -> list[torch.Tensor]:
    return [leaf for leaf in pytree.tree_leaves(value) if isinstance(leaf, torch.Tensor)]


def bytes_by_storage(value: Any) -> dict[Key, int]:
    """Of the tensors that have data of their own. Lazy logits stay lazy."""
    found = {}
    with torch._C.DisableTorchFunction():
        for tensor in tensors_in(value):
            for part in (tensor._indices(), tensor._values()) if tensor.is_sparse else (tensor,):
                is_wrapper = type(part).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__
                if part.layout is torch.strided and not part.is_meta and not is_wrapper:
                    found[Key(part.untyped_storage())] = part.untyped_storage().nbytes()
    return found
