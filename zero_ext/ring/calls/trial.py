"""Watches one real run of a layer, to see whether it would give the same on another rank."""

import weakref
from collections.abc import Callable, Collection
from contextlib import nullcontext
from typing import Any, NamedTuple, TypeVar

import torch
from torch.autograd.graph import saved_tensors_hooks
from torch.overrides import TorchFunctionMode

from zero_ext.collector import without_collections
from zero_ext.ring.calls.cached import Kept
from zero_ext.ring.calls.settings import Settings
from zero_ext.ring.calls.values import reachable
from zero_ext.ring.library import Library
from zero_ext.tensors import StorageKey, bytes_by_storage, function_name, tensors_in, written_by

_COLLECTIVES = ("torch.distributed", "torch._ops.c10d", "torch._ops._c10d_functional")
_SET_DATA = torch.Tensor.data.__set__  # type: ignore[attr-defined]
_WITHOUT_VALUES = {"shape", "size", "dim", "ndim", "numel", "dtype", "device", "requires_grad", "_version", "__len__"}

Result = TypeVar("Result")


class Refusal(BaseException):
    """Leaves a layer before it does what must not be done on its owner, past any ``except Exception`` in it."""


class Finding(NamedTuple):
    problem: str  # why the layer must run on its caller
    changes_settings: bool  # which many layers do once, in their first call
    outside: list[torch.Tensor]  # that it reads, and that are neither arguments nor its own


class Trial(TorchFunctionMode):
    """``known`` has the memory of the model's weights. With ``is_remote``, a collective raises ``Refusal``."""

    def __init__(self, settings: Settings, library: Library, known: Collection[StorageKey], is_remote: bool) -> None:
        super().__init__()
        self._settings = settings
        self._library = library
        self._known = known
        self._is_remote = is_remote
        self._has_gradients = torch.is_grad_enabled()
        self._of_batch: set[StorageKey] = set()
        self._made: set[StorageKey] = set()
        self._guarded: dict[StorageKey, str] = {}
        self._results: dict[int, weakref.ref[torch.Tensor]] = {}
        self._outside: dict[int, torch.Tensor] = {}
        self._problem = ""

    def allow(self, entries: object) -> None:
        """The layer may read and write these entries of its cache, which are not yet among its arguments."""
        self._of_batch.update(bytes_by_storage(reachable(entries)[0]))

    def run(self, function: Callable[[], Result], arguments: list[object], collected: object) -> tuple[Result, Finding]:
        """``function`` calls the layer with ``arguments``. Its hooks may add to ``collected``."""
        others = [value for value in arguments if not self._library.is_cache(value)]
        given, containers = reachable(others)
        containers += [vars(value) for value in arguments if self._library.is_cache(value)]
        contents = [_contents(container) for container in containers]
        self._of_batch.update(bytes_by_storage(reachable(arguments)[0]))
        self._settings.refresh()
        self._guarded = dict.fromkeys(bytes_by_storage(given), "it changes an argument in place")
        self._guarded.update(dict.fromkeys(bytes_by_storage(self._settings.tensors), "it writes to a buffer"))
        self._guarded.update(dict.fromkeys(bytes_by_storage(self._settings.weights), "it writes to a weight"))
        # Or autograd would keep the very tensors of which we want to know who else keeps them.
        has_hooks = torch._C._autograd._top_saved_tensors_default_hooks(False) is not None
        hooks = nullcontext() if has_hooks else saved_tensors_hooks(pack_checked, unpack_checked)
        with without_collections(), hooks, self:  # a finalizer's work would be taken for the layer's
            result = function()
        if any(_contents(container) != before for container, before in zip(containers, contents, strict=True)):
            self._note("it changes one of its arguments")
        if self._settings.have_tensors_changed():
            self._note("it keeps a tensor in a buffer or an attribute")
        accounted = bytes_by_storage(reachable([result, arguments, collected])[0])
        survivors = [tensor for reference in self._results.values() if (tensor := reference()) is not None]
        if bytes_by_storage(survivors).keys() - accounted.keys():
            self._note("it leaves a tensor where other code can find it")
        outside = list(self._outside.values())
        return result, Finding(self._problem, not self._settings.is_current(), outside)

    def __torch_function__(self, function: Any, types: object, args: Any = (), kwargs: Any = None) -> Any:
        name = function_name(function)
        if name in _WITHOUT_VALUES:
            return function(*args, **(kwargs or {}))
        if (getattr(function, "__module__", None) or "").startswith(_COLLECTIVES):
            self._note("it runs a collective")
            if self._is_remote:
                raise Refusal(self._problem)
        inputs = tensors_in((args, kwargs))
        is_of_batch = any([self._read(tensor) for tensor in inputs])  # noqa: C419  each must be looked at
        self._write(written_by(function, args, kwargs or {}))
        if function == _SET_DATA and any(args[0] is tensor for tensor in self._settings.tensors):
            self._note("it writes to a buffer")
        result = function(*args, **(kwargs or {}))
        outputs = tensors_in(result)
        storages = bytes_by_storage(outputs).keys()
        (self._of_batch if is_of_batch else self._made).update(storages - bytes_by_storage(inputs).keys())
        if self._has_gradients and not torch.is_grad_enabled():  # an autograd function may keep these for its backward
            for tensor in inputs:
                self._results.pop(id(tensor), None)
        elif is_of_batch and storages <= self._of_batch:
            self._results.update((id(tensor), weakref.ref(tensor)) for tensor in outputs)
        return result

    def _note(self, problem: str) -> None:
        self._problem = self._problem or problem

    def _read(self, tensor: torch.Tensor) -> bool:
        """Whether it depends on the batch."""
        if isinstance(tensor, Kept):
            self._note("it reads another layer's cache")
        for key, size in bytes_by_storage(tensor).items():
            if key in self._of_batch:
                return True
            is_random_state = tensor.dtype is torch.uint8 and tensor.is_cpu and tensor.dim() == 1
            is_known = key in self._made or key in self._guarded or key in self._known
            if size > tensor.itemsize * (0 in tensor.stride()) and not (is_known or is_random_state):
                self._outside[id(tensor)] = tensor
        return False

    def _write(self, target: Any) -> None:
        for key in bytes_by_storage(target):
            if key in self._guarded:
                self._note(self._guarded[key])
            elif not (key in self._made or key in self._of_batch):
                self._note("it writes to a tensor from outside")


def _contents(container: Collection[object]) -> list[int]:
    return list(map(id, container.values() if isinstance(container, dict) else container))


def pack_checked(tensor: torch.Tensor) -> tuple[torch.Tensor, int]:
    with torch._C.DisableTorchFunction():
        return tensor.detach(), tensor._version


def unpack_checked(saved: tuple[torch.Tensor, int]) -> torch.Tensor:
    """Autograd does not check this for a tensor that a hook has saved."""
    tensor, version = saved
    if tensor._version != version:
        raise RuntimeError("A tensor that is needed for the gradient has been modified by an inplace operation.")
    return tensor
