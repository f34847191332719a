"""Turns a layer's arguments and results into plain records, and back."""

from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from zero_ext.errors import ZeroExtError
from zero_ext.pipe.runtime.boundary import loaded_class
from zero_ext.ring.calls.messages import Code, Copied, Inline, Named, Shared, dtype_named, spec_of
from zero_ext.ring.library import Library
from zero_ext.tensors import host_memory

SCALARS = frozenset((type(None), bool, int, float, str))
_LARGEST_INLINE = 2**16  # bytes


class CannotTravel(Exception):
    """Another rank could not rebuild this value."""


class Values:
    """``on_tensor`` gives the record for a tensor on the device, and ``from_record`` the tensor for such a record."""

    def __init__(self, model: nn.Module, library: Library, device: torch.device) -> None:
        self._library = library
        self._device = device
        self._shared = [*model.modules(), *library.shared_objects(model)]
        self._classes: dict[tuple[str, str], type] = {}
        self._numbers = {id(item): number for number, item in enumerate(self._shared)}

    def encode(self, value: Any, on_tensor: Callable[[torch.Tensor], Code]) -> Code:
        kind = type(value)
        if kind in SCALARS:
            return value
        if kind is dict:
            if not SCALARS.issuperset(map(type, value)):
                raise CannotTravel("dict whose keys are no plain values")
            return {key: item if type(item) in SCALARS else self.encode(item, on_tensor) for key, item in value.items()}
        if kind is tuple or kind is list:
            return kind([item if type(item) in SCALARS else self.encode(item, on_tensor) for item in value])
        if isinstance(value, torch.Tensor):
            return on_tensor(value) if value.device == self._device else _inline(value)
        if kind is torch.device:
            return Named("device", value.type == "cpu")
        if kind is torch.dtype:
            return Named("dtype", str(value))
        if kind is torch.Size:
            return Named("size", tuple(value))
        if kind is slice:
            return Named("slice", self.encode((value.start, value.stop, value.step), on_tensor))
        if id(value) in self._numbers:
            return Shared(self._numbers[id(value)])
        if isinstance(value, type) and self._library.may_copy(value):
            return Named("class", (value.__module__, value.__qualname__))
        if self._library.may_copy(kind):
            return Copied(kind.__module__, kind.__qualname__, self.encode(vars(value), on_tensor))
        raise CannotTravel(kind.__qualname__)

    def decode(self, code: Code, from_record: Callable[[Any], torch.Tensor]) -> Any:
        kind = type(code)
        if kind in SCALARS:
            return code
        if kind is dict:
            return {
                key: item if type(item) in SCALARS else self.decode(item, from_record) for key, item in code.items()
            }
        if kind is tuple or kind is list:
            return kind([item if type(item) in SCALARS else self.decode(item, from_record) for item in code])
        if kind is Copied:
            value: object = object.__new__(self._class_named(code.module, code.name))
            value.__dict__.update(self.decode(code.attributes, from_record))
            return value
        if kind is Named:
            return self._named(code, from_record)
        if kind is Shared:
            return self._shared[code.number]
        if kind is Inline:
            tensor = torch.empty(code.spec[0], dtype=dtype_named(code.spec[1]), device="cpu")
            memoryview(host_memory(tensor)).cast("B")[:] = code.values
            return tensor
        return from_record(code)

    def _named(self, code: Named, from_record: Callable[[Any], torch.Tensor]) -> Any:
        if code.kind == "device":
            return torch.device("cpu") if code.value else self._device
        if code.kind == "dtype":
            return dtype_named(code.value)
        if code.kind == "size":
            return torch.Size(code.value)
        if code.kind == "slice":
            return slice(*self.decode(code.value, from_record))
        return self._class_named(*code.value)

    def _class_named(self, module: str, name: str) -> type:
        if (module, name) in self._classes:
            return self._classes[module, name]
        kind = loaded_class(module, name)
        if kind is None or not self._library.may_copy(kind):
            raise ZeroExtError(f"Another rank has sent a {module}.{name}, which this rank cannot build.")
        self._classes[module, name] = kind
        return kind


def _inline(tensor: torch.Tensor) -> Inline:
    if not tensor.is_cpu or tensor.requires_grad or tensor.nbytes > _LARGEST_INLINE:
        raise CannotTravel(f"tensor on {tensor.device}")
    values = tensor.contiguous()
    return Inline(spec_of(tensor), bytes(host_memory(values)))


def form_of(code: Code) -> Any:
    """Hashable, and the same for calls that differ only in their numbers and tensors."""
    kind = type(code)
    if kind is tuple or kind is list:
        return tuple(map(form_of, code))
    if kind is dict:
        return tuple(zip(code, map(form_of, code.values()), strict=True))
    if kind is Copied:
        return code.name
    return code if code is None or kind is bool or kind is str else kind


def reachable(value: object) -> tuple[list[torch.Tensor], list[Any]]:
    """The tensors in a layer's arguments or result, and the lists and dicts, whatever objects hold them."""
    tensors: list[torch.Tensor] = []
    containers: list[object] = []
    seen: set[int] = set()
    pending = [value]
    while pending:
        item = pending.pop()
        if type(item) in SCALARS or id(item) in seen:
            continue
        seen.add(id(item))
        if isinstance(item, torch.Tensor):
            tensors.append(item)
        elif isinstance(item, tuple | list | set | dict):
            pending += item.values() if isinstance(item, dict) else item
            containers += [] if isinstance(item, tuple) else [item]
        elif hasattr(item, "__dict__") and not callable(item):
            pending.append(vars(item))
    return tensors, containers
