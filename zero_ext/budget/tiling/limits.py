"""Notices code that would treat more tokens differently than the few of a trial.

A trial compares results, and so is blind to a limit that its tokens do not reach: the best 64 tokens, an expert's fixed
capacity, a window, or another path for long rows. Such a limit shows in the way that the code uses their number.
"""

import functools
import operator
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

import torch
from torch import nn
from torch.overrides import TorchFunctionMode

from zero_ext.expert_stacks import PackedExperts
from zero_ext.patching import overridden
from zero_ext.tensors import StorageKey, bytes_by_storage, function_name

_NO_LIMIT = 2**30  # larger numbers guard a kernel's indices, or mean "to the end"
# For each operation, the position of its argument ``dim``, and that argument's default.
_ACCUMULATING = dict.fromkeys(("cumsum", "cumprod", "cummax", "cummin", "logcumsumexp"), (1, 0))
_SELECTING = dict.fromkeys(("topk", "kthvalue"), (2, -1))
_SORTING = {"sort": (1, -1), "argsort": (1, -1), "msort": (1, 0)}
_SPLITTING = {"split": (2, 0)}
_ALONG_A_DIMENSION = _ACCUMULATING | _SELECTING | _SORTING | _SPLITTING
_COMPARING = frozenset(("lt", "le", "gt", "ge", "clamp", "clamp_max", "minimum", "mod", "remainder", "floordiv"))


def has_limit(part: nn.Module, call: Callable[[], Any], prime: int) -> bool:
    """``call`` runs ``part`` on rows whose length is ``prime``."""
    with ExitStack() as stack:
        watch = _LimitWatch(prime)
        for experts in filter(_drops_no_tokens, part.modules()):
            stack.enter_context(overridden(experts, forward=functools.partial(watch.trusting, experts.forward)))
        with watch:
            call()
    return watch.has_seen_limit


def _drops_no_tokens(module: nn.Module) -> bool:
    """Behind Transformers' interface for experts, the router has chosen already. Its limits only save memory."""
    namespace = getattr(type(module).forward, "__globals__", {})
    return isinstance(module, PackedExperts) or namespace.get("__name__") == "transformers.integrations.moe"


class _LimitWatch(TorchFunctionMode):
    """A dimension that is a multiple of ``prime`` is taken for the tokens."""

    def __init__(self, prime: int) -> None:
        super().__init__()
        self._prime = prime
        self._positions: dict[StorageKey, int] = {}
        self.has_seen_limit = False

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        name = function_name(function).strip("_")
        if args and isinstance(args[0], torch.Tensor):
            self.has_seen_limit |= self._is_limit(name, args, kwargs)
        result = function(*args, **kwargs)
        if name == "arange" and self._is_tokens(len(result)):
            self._positions |= bytes_by_storage(result)
        if name not in ("shape", "size", "numel"):
            return result
        return torch.Size(map(self._watched, result)) if isinstance(result, tuple) else self._watched(result)

    def trusting(self, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """Calls a function whose limits are known to change no result."""
        seen_before = self.has_seen_limit
        result = function(*args, **kwargs)
        self.has_seen_limit = seen_before
        return result

    def _is_tokens(self, size: int) -> bool:
        return size > 0 and size % self._prime == 0

    def _watched(self, size: int) -> int:
        return _Length(size, self) if self._is_tokens(size) else size

    def _is_limit(self, name: str, args: Any, kwargs: dict[str, Any]) -> bool:
        tensor = args[0]
        if name == "len":  # Python makes a plain number of it, which cannot be followed
            return self._is_tokens(len(tensor))
        if name in ("getitem", "setitem"):
            return _is_sliced_beyond_its_end(tensor, args[1])
        if name in _COMPARING:
            return bool(bytes_by_storage(args).keys() & self._positions.keys())
        if name not in _ALONG_A_DIMENSION or (name in _SORTING and not tensor.is_floating_point()):
            return False  # sorting integers groups the tokens by their experts
        position, default = _ALONG_A_DIMENSION[name]
        dimension = args[position] if len(args) > position else kwargs.get("dim", kwargs.get("axis", default))
        if name in _SPLITTING and isinstance(args[1], list | tuple):
            return False
        return any(map(self._is_tokens, tensor.shape[dimension:]))  # the rows come before their tokens


def _is_sliced_beyond_its_end(tensor: torch.Tensor, index: Any) -> bool:
    parts = [part for part in (index if isinstance(index, tuple) else (index,)) if part is not None]
    ellipsis = next((place for place, part in enumerate(parts) if part is Ellipsis), len(parts))
    from_the_front = zip(parts[:ellipsis], tensor.shape, strict=False)
    from_the_back = zip(parts[:ellipsis:-1], tensor.shape[::-1], strict=False)
    for part, size in (*from_the_front, *from_the_back):
        bounds = (part.start, part.stop) if isinstance(part, slice) else ()
        if any(type(bound) is int and size < abs(bound) < _NO_LIMIT for bound in bounds):
            return True
    return False


class _Length(int):
    """A number that grows with the tokens. It tells the watch if it meets a larger number that does not."""

    watch: _LimitWatch

    def __new__(cls, value: int, watch: _LimitWatch) -> "_Length":
        length = super().__new__(cls, value)
        length.watch = watch
        return length

    def meet(self, operation: Callable[[Any, Any], Any], other: Any) -> Any:
        if isinstance(other, int | float) and not isinstance(other, _Length):
            self.watch.has_seen_limit |= int(self) <= other < _NO_LIMIT
        return self.combine(operation, other)

    def combine(self, operation: Callable[[Any, Any], Any], other: Any) -> Any:
        result = operation(int(self), int(other) if isinstance(other, _Length) else other)
        return _Length(result, self.watch) if type(result) is int else result


for _name in "lt", "le", "gt", "ge", "floordiv", "mod", "sub":
    setattr(_Length, f"__{_name}__", functools.partialmethod(_Length.meet, getattr(operator, _name)))
for _name in "add", "mul":
    for _method in f"__{_name}__", f"__r{_name}__":
        setattr(_Length, _method, functools.partialmethod(_Length.combine, getattr(operator, _name)))
