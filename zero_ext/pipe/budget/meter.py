"""Counts the bytes of the tensors that are made while it is on."""

import weakref
from typing import Any

import torch
from torch.utils import _pytree as pytree
from torch.utils._python_dispatch import TorchDispatchMode, _get_current_dispatch_mode_stack, _pop_mode, _push_mode

Key = weakref.ref[torch.UntypedStorage]  # tells storages apart, even one that takes the place of another


class ByteMeter(TorchDispatchMode):
    """Unlike the profiler, it sees what gloo frees on its own threads, but not the scratch space of a kernel."""

    def __init__(self) -> None:
        super().__init__()
        self._sizes: dict[Key, int] = {}
        self.peak = self._at_most = 0

    def start(self) -> "ByteMeter":
        """In place of ``with``, for a span that a script's own modes may begin or end in. It goes below them all."""
        _set_modes([self, *_get_current_dispatch_mode_stack()])
        return self

    def stop(self) -> None:
        _set_modes([mode for mode in _get_current_dispatch_mode_stack() if mode is not self])

    @property
    def live(self) -> int:
        return sum(self.alive().values())

    def alive(self) -> dict[Key, int]:
        self._sizes = {key: storage.nbytes() for key in self._sizes if (storage := key()) is not None}
        self._at_most = sum(self._sizes.values())
        return dict(self._sizes)

    def ignore(self, tensors: Any) -> None:
        for key in bytes_by_storage(tensors):
            self._sizes.pop(key, None)

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        self.count(result, (args, kwargs))
        return result

    def count(self, result: Any, given: Any = ()) -> None:
        """A storage that has grown in place, as FSDP's do, is noticed when it is next used."""
        old = bytes_by_storage(given)
        for key, size in (old | bytes_by_storage(result)).items():
            if key in self._sizes or key not in old:
                self._at_most += size - self._sizes.get(key, 0)
                self._sizes[key] = size
        if self._at_most > self.peak:
            self.peak = max(self.peak, self.live)


def _set_modes(modes: list[TorchDispatchMode]) -> None:
    for _ in _get_current_dispatch_mode_stack():
        _pop_mode()
    for mode in modes:
        _push_mode(mode)


def tensors_in(value: Any) -> list[torch.Tensor]:
    return [leaf for leaf in pytree.tree_leaves(value) if isinstance(leaf, torch.Tensor)]


def size_of(value: Any) -> int:
    return sum(tensor.numel() * tensor.element_size() for tensor in tensors_in(value))


def bytes_by_storage(value: Any) -> dict[Key, int]:
    """Of the tensors that have data of their own. Lazy logits stay lazy."""
    found = {}
    with torch._C.DisableTorchFunction():
        for tensor in tensors_in(value):
            for part in (tensor._indices(), tensor._values()) if tensor.is_sparse else (tensor,):
                is_wrapper = type(part).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__
                if part.layout is torch.strided and not part.is_meta and not is_wrapper:
                    found[weakref.ref(part.untyped_storage())] = part.untyped_storage().nbytes()
    return found
