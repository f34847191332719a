"""Python values on a tape: what a call was given, what it returned, and what it changed in its arguments.

They are written as plain JSON. Nothing is unpickled or imported on a peer's word.
"""

import enum
import functools
import types
import zlib
from collections import OrderedDict
from collections.abc import Callable
from typing import Any

import torch
from transformers import PretrainedConfig

from zero_ext.hf.replay.anatomy import SplitError
from zero_ext.hf.replay.showing import Tally
from zero_ext.pipe.runtime.boundary import loaded_class
from zero_ext.pipe.runtime.wire import dtype_named

_SCALARS = frozenset((type(None), bool, int, float, str))
_NOT_DATA = (PretrainedConfig, enum.Enum, types.ModuleType)
_TUPLES: dict[str, Any] = {"tuple": tuple, "Size": torch.Size}

Contents = list[Any]  # a list's or a set's items, or a dict's keys and values in turn
Snapshot = list[tuple[Any, Contents]]


class Arguments:
    """Everything that a call can reach through its arguments, in an order that is the same on every rank."""

    def __init__(self, *values: Any) -> None:
        self.objects: list[Any] = []
        self.numbers: dict[int, int] = {}
        self.tensors: list[torch.Tensor] = []
        self._scalars: list[Any] = []
        self._visit(values)

    def add(self, value: Any) -> None:
        self.numbers[id(value)] = len(self.objects)
        self.objects.append(value)

    def _visit(self, value: Any) -> None:
        if type(value) in _SCALARS or (isinstance(value, Tally) and not isinstance(value, torch.Tensor)):
            self._scalars.append(value)
        elif isinstance(value, tuple):
            for item in value:
                self._visit(item)
        elif isinstance(value, slice):
            self._visit((value.start, value.stop, value.step))
        elif id(value) not in self.numbers and not isinstance(value, torch.device | torch.dtype):
            self.add(value)
            if isinstance(value, torch.Tensor):
                self.tensors.append(value)
                return
            if isinstance(value, dict):  # sorted, since a dict made from a set has another order in each process
                self._visit(tuple(sorted(value.items(), key=lambda item: str(item[0]))))
            elif isinstance(value, list):
                self._visit(tuple(value))
            if _has_state(value):
                self._visit(vars(value))

    def digest(self, tensors: list[Any]) -> int:
        """Tells one call from another. ``tensors`` says what is known of each tensor."""
        return zlib.crc32(repr((self._scalars, len(self.objects), tensors)).encode())

    def snapshot(self) -> Snapshot:
        return [(item, contents_of(item)) for item in self.objects if isinstance(item, dict | list | set)]


def _has_state(value: Any) -> bool:
    return hasattr(value, "__dict__") and not callable(value) and not isinstance(value, _NOT_DATA)


def contents_of(container: Any) -> Contents:
    return [part for item in container.items() for part in item] if isinstance(container, dict) else list(container)


def changed_since(snapshot: Snapshot) -> Snapshot:
    def differs(now: Contents, before: Contents) -> bool:
        return len(now) != len(before) or any(new is not old for new, old in zip(now, before, strict=True))

    return [(container, before) for container, before in snapshot if differs(contents_of(container), before)]


def refill(container: Any, contents: Contents) -> None:
    container.clear()
    if isinstance(container, dict):
        store = OrderedDict.__setitem__ if isinstance(container, OrderedDict) else dict.__setitem__
        for key, value in zip(contents[::2], contents[1::2], strict=True):
            store(container, key, value)
    else:
        (container.extend if isinstance(container, list) else container.update)(contents)


class NotPortable(Exception):
    """A value that another rank could not rebuild."""


def encode(value: Any, known: Arguments, encode_tensor: Callable[[torch.Tensor], Any]) -> Any:
    """``known`` gains the new containers, so that one which appears twice is rebuilt once."""
    kind, again = type(value), functools.partial(encode, known=known, encode_tensor=encode_tensor)
    if kind in _SCALARS:
        return value
    if isinstance(value, torch.Tensor):
        return encode_tensor(value)
    if id(value) in known.numbers:
        return ["argument", known.numbers[id(value)]]
    if kind in _TUPLES.values():
        return [kind.__name__, *map(again, value)]
    if kind is torch.dtype:
        return ["dtype", str(value).removeprefix("torch.")]
    if kind is torch.device:
        return ["device", value.type == "cpu"]
    if isinstance(value, type):  # a cache that grows holds the class of its layers
        return ["class", *_name_of(value)]
    if isinstance(value, tuple):
        return ["named", *_name_of(kind), *map(again, value)]
    name, is_container = _name_of(kind), isinstance(value, dict | list | set)
    if not is_container and not (_has_state(value) and kind.__new__ is object.__new__):
        raise NotPortable(kind.__qualname__)
    known.add(value)
    contents = [again(item) for item in contents_of(value)] if is_container else None
    state = [again(item) for item in contents_of(vars(value))] if _has_state(value) else None
    return ["object", *name, contents, state]


def _name_of(kind: type) -> tuple[str, str]:
    if loaded_class(kind.__module__, kind.__qualname__) is not kind:
        raise NotPortable(kind.__qualname__)
    return kind.__module__, kind.__qualname__


def decode(code: Any, known: Arguments, decode_tensor: Callable[..., torch.Tensor], device: torch.device) -> Any:
    if not isinstance(code, list):
        return code
    (tag, *parts), again = code, functools.partial(decode, known=known, decode_tensor=decode_tensor, device=device)
    if tag == "tensor":
        return decode_tensor(*parts)
    if tag == "argument":
        return known.objects[parts[0]]
    if tag in _TUPLES:
        return _TUPLES[tag](map(again, parts))
    if tag == "dtype":
        return dtype_named(parts[0])
    if tag == "device":
        return torch.device("cpu") if parts[0] else device
    if (kind := loaded_class(*parts[:2])) is None:
        raise SplitError(f"An earlier stage made a {parts[0]}.{parts[1]}, a class that this rank has not imported.")
    if tag == "class":
        return kind
    if tag == "named":
        return getattr(kind, "_make", kind)([again(part) for part in parts[2:]])
    known.add(value := kind.__new__(kind))
    if parts[2] is not None:
        refill(value, [again(part) for part in parts[2]])
    if parts[3] is not None:
        refill(vars(value), [again(part) for part in parts[3]])
    return value
