"""Keeps each layer's keys, values and recurrent state on the layer's owner.

The caller's cache object is the usual one, but its tensors are ``Kept``: they have a shape and no data. What decoding
does to them, such as the reordering of beams, is noted, and the owner does it when the layer next needs the tensor.
"""

import itertools
from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch.utils import _pytree as pytree

from zero_ext.errors import ZeroExtError
from zero_ext.ring.weights.store import Store

Operation = tuple[str, str, list[object]]  # the name and overload of a torch operator, and its further arguments

_SELECTIONS = {"index_select", "index", "slice", "select", "unsqueeze", "expand", "view", "_unsafe_view"}
_COPIES = {"clone", "detach", "alias"}
_ZEROED: Operation = ("zeros_like", "default", [])
_CLONED: Operation = ("clone", "default", [])


class Handle:
    """The owner frees the tensor once it hears that its handle is gone."""

    __slots__ = ("keeper", "number", "owner", "shape")

    def __init__(self, keeper: "Keeper", owner: int, number: int, shape: Sequence[int]) -> None:
        keeper.is_used = True
        self.keeper = keeper
        self.owner = owner
        self.number = number
        self.shape = shape

    def __del__(self) -> None:
        self.keeper.released.append((self.owner, self.number))


class Kept(torch.Tensor):
    """With no handle, the tensor was made with gradients on, and nobody has kept it."""

    handle: Handle | None
    operations: tuple[Operation, ...]
    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    @staticmethod
    def of(shape: Any, dtype: torch.dtype, device: torch.device, handle: Handle | None, operations: Any = ()) -> "Kept":
        kept: Any = torch.Tensor._make_wrapper_subclass(Kept, shape, dtype=dtype, device=device)
        kept.handle = handle
        kept.operations = operations
        return kept

    def fetch(self) -> torch.Tensor:
        """A copy on this rank, through host memory."""
        if self.handle is None:
            raise ZeroExtError(
                "Something reads a tensor in the model's cache, which the ring keeps only under torch.no_grad(). "
                'Pass use_cache=False, or set zero_ext.pipeline.move to "weights".'
            )
        stored = self.handle.keeper.fetch(self.handle, self.dtype)
        return applied(stored.to(self.device), self.operations)

    @classmethod
    def __torch_dispatch__(cls, function: Any, types: object, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        kept, name = args[0], function.overloadpacket.__name__
        others = pytree.tree_leaves((args[1:], kwargs))
        is_alone = isinstance(kept, Kept) and not any(isinstance(other, Kept) for other in others)
        if name == "zero_" and kept.operations in ((), (_ZEROED,)):  # as by a reset. A view's base would not change.
            kept.operations = (_ZEROED,)
            return kept
        if function._schema.is_mutable and isinstance(kept, Kept):
            raise ZeroExtError(f"{function} writes to a tensor in the model's cache, which lies on another rank.")
        if not (is_alone and name in _SELECTIONS | _COPIES):
            args, kwargs = pytree.tree_map_only(Kept, Kept.fetch, (args, kwargs or {}))
            return function(*args, **kwargs)
        if name in _COPIES:
            operations = (*kept.operations, _CLONED)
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

    def __repr__(self, **_: object) -> str:  # type: ignore[override]
        return f"Kept(size={tuple(self.shape)})"


def _as_indices(index: torch.Tensor) -> torch.Tensor:
    return index.nonzero().squeeze(1) if index.dtype is torch.bool else index.clone()


def applied(tensor: torch.Tensor, operations: Iterable[Operation]) -> torch.Tensor:
    for name, overload, arguments in operations:
        if name not in {*_SELECTIONS, *_COPIES, _ZEROED[0]}:
            raise ZeroExtError(f"Another rank asks for {name} on a cache, which the ring does not do.")
        tensor = tensor.contiguous() if "view" in name else tensor
        tensor = getattr(getattr(torch.ops.aten, name), overload)(tensor, *arguments)
    return tensor


class Keeper:
    """What this rank keeps for its callers, and which of the tensors that others keep for it are no longer needed."""

    def __init__(self, store: Store) -> None:
        self._store = store
        self.tensors = store.shelf.cached
        self.released: list[tuple[int, int]] = []  # each with its owner
        self.is_used = False  # whether any of this rank's caches has been kept elsewhere
        self._numbers = itertools.count()

    def keep(self, tensor: torch.Tensor) -> int:
        number = next(self._numbers)
        self.tensors[number] = tensor
        return number

    def get(self, number: int) -> torch.Tensor:
        if number not in self.tensors:
            raise ZeroExtError("This cache was freed when a call of the model failed. Start again without it.")
        return self.tensors[number]

    def fetch(self, handle: Handle, dtype: torch.dtype) -> torch.Tensor:
        holder = self._store.grid.ring.ranks[handle.owner]
        size = torch.Size(handle.shape).numel()
        return self._store.shelf.fetch_cached(holder, handle.number, size, dtype).view(tuple(handle.shape))

    def take_released(self) -> tuple[tuple[int, int], ...]:
        """A handle may die on another thread meanwhile."""
        taken = tuple(self.released)
        del self.released[: len(taken)]
        return taken

    def release(self, released: Iterable[tuple[int, int]]) -> None:
        stage = self._store.grid.stage
        for owner, number in released:
            if owner == stage and number in self.tensors:
                del self.tensors[number]
