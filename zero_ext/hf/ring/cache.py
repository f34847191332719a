"""Keeps each layer's keys, values and recurrent state on the layer's owner.

The caller's cache object is the usual one, but its tensors are ``Kept``: they have a shape and no data. What decoding
does to them, such as the reordering of beams, is noted, and the owner does it when the layer next needs the tensor.
"""

import copy
import itertools
import weakref
from collections import defaultdict
from collections.abc import Iterator
from typing import Any

import torch
from torch.utils import _pytree as pytree
from transformers import cache_utils

from zero_ext.errors import ZeroExtError

_SELECTIONS = {"index_select", "index", "slice", "select", "unsqueeze", "expand", "view", "_unsafe_view"}
_COPIES = {"clone", "detach", "alias"}
_ZEROED: Any = ("zeros_like", "default", [])
_PLAIN_LAYERS = (cache_utils.DynamicLayer, cache_utils.DynamicSlidingWindowLayer)


class Handle:
    """The owner frees the tensor once it hears that its handle is gone."""

    def __init__(self, store: "Store", owner: int, number: int) -> None:
        self.store, self.owner, self.number = store, owner, number
        weakref.finalize(self, store.released[owner].append, number).atexit = False


class Kept(torch.Tensor):
    """With no handle, the tensor was not kept, or is another owner's."""

    handle: Handle | None
    operations: tuple[Any, ...]
    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    @staticmethod
    def of(shape: Any, dtype: torch.dtype, device: torch.device, handle: Handle | None, operations: Any = ()) -> "Kept":
        kept: Any = torch.Tensor._make_wrapper_subclass(Kept, shape, dtype=dtype, device=device)
        kept.handle, kept.operations = handle, operations
        return kept

    @classmethod
    def __torch_dispatch__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        kept, name = args[0], function.overloadpacket.__name__
        others = pytree.tree_leaves((args[1:], kwargs))
        is_alone = isinstance(kept, Kept) and not any(isinstance(other, Kept) for other in others)
        if name == "zero_" and kept.operations in ((), (_ZEROED,)):  # as by a reset. A view's base would not change.
            kept.operations = (_ZEROED,)
            return kept
        if not (is_alone and name in _SELECTIONS | _COPIES):
            raise ZeroExtError(
                f"{function} reads a tensor in the model's cache. Under the ring, only the layer that made it can, and "
                "only if it was made under torch.no_grad(). Decode in another way, or pass use_cache=False."
            )
        if name in _COPIES:
            operations: Any = (*kept.operations, ("clone", "default", []))
            if name == "clone":  # the copy is made later, and by then a layer might have written to the original
                kept.operations = operations
            return Kept.of(kept.shape, kept.dtype, kept.device, kept.handle, operations)
        rest = pytree.tree_map_only(torch.Tensor, _as_indices, list(args[1:]))
        like = torch.empty(kept.shape, dtype=kept.dtype, device="meta")
        shape = function(like, *pytree.tree_map_only(torch.Tensor, lambda index: index.to("meta"), rest)).shape
        operation = name, function._overloadname, rest
        return Kept.of(shape, kept.dtype, kept.device, kept.handle, (*kept.operations, operation))

    def __deepcopy__(self, memo: Any) -> Any:
        return self.clone()

    def __repr__(self, **_: Any) -> str:  # type: ignore[override]
        return f"Kept(size={tuple(self.shape)})"


def _as_indices(index: torch.Tensor) -> torch.Tensor:
    return index.nonzero().squeeze(1) if index.dtype is torch.bool else index.clone()


class Store:
    """What this rank keeps for its callers, and which of the tensors that others keep for it are no longer needed."""

    def __init__(self) -> None:
        self._tensors: dict[int, tuple[int, torch.Tensor]] = {}  # with their callers
        self._numbers = itertools.count()
        self.released: dict[int, list[int]] = defaultdict(list)  # by owner

    def keep(self, caller: int, tensor: torch.Tensor) -> int:
        self._tensors[number := next(self._numbers)] = caller, tensor
        return number

    def fetch(self, number: int, operations: list[Any]) -> torch.Tensor:
        if number not in self._tensors:
            raise ZeroExtError("This cache was freed when a call of the model failed. Start again without it.")
        tensor = self._tensors[number][1]
        for name, overload, arguments in operations:
            assert name in {*_SELECTIONS, *_COPIES, _ZEROED[0]}
            tensor = tensor.contiguous() if "view" in name else tensor
            tensor = getattr(getattr(torch.ops.aten, name), overload)(tensor, *arguments)
        return tensor

    def tensors(self) -> list[torch.Tensor]:
        return [tensor for _, tensor in self._tensors.values()]

    def take_released(self, owner: int) -> list[int]:
        released = self.released[owner]
        return [released.pop() for _ in range(len(released))]

    def release(self, numbers: list[int]) -> None:
        for number in numbers:
            self._tensors.pop(number, None)

    def mark(self) -> int:
        return next(self._numbers)

    def release_since(self, mark: int, callers: list[int]) -> None:
        self.release([number for number, (caller, _) in self._tensors.items() if number > mark and caller in callers])

    def clear(self) -> None:
        self._tensors.clear()


class SomeLayers:
    """Stands for a cache's list of layers in a request, which so stays short however deep the model is."""

    def __init__(self, layers: list[Any], wanted: set[int]) -> None:
        self.length, self.entries = len(layers), {index: layers[index] for index in wanted if index < len(layers)}

    def __len__(self) -> int:
        return self.length

    def __getitem__(self, index: int) -> Any:
        if index not in self.entries:
            raise ZeroExtError(f"A layer reads the cache of layer {index}, which another rank keeps.")
        return self.entries[index]

    def __iter__(self) -> Iterator[Any]:
        return map(self.__getitem__, range(self.length))


def narrowed(value: Any, wanted: set[int]) -> Any:
    """A plain cache with only the ``wanted`` layers, which stay the same objects. Anything else stays as it is."""
    if type(value) is not cache_utils.DynamicCache or not wanted or value.layer_class_to_replicate is not None:
        return value
    if not all(type(layer) in _PLAIN_LAYERS for layer in value.layers):
        return value
    twin = copy.copy(value)
    twin.layers = SomeLayers(value.layers, {0, *wanted})  # layers ask the first for the length so far
    return twin
