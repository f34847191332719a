"""Spells a chain of objects as a user would write it: ``train.model.cache['key'][3]``."""

import contextlib
import enum
import gc
from collections import deque
from types import CellType, FrameType, FunctionType, GetSetDescriptorType, MemberDescriptorType, MethodType
from types import TracebackType as Traceback
from typing import Any, NamedTuple

import torch
from deepspeed import DeepSpeedEngine

from zero_ext.memory.watch.roots import Root, variables_of

_MODULE_TABLES = ("._modules", "._parameters", "._buffers")


class Role(enum.Enum):
    PLAIN = enum.auto()
    ROOT = enum.auto()
    CYCLE = enum.auto()  # garbage that only the collector can free
    UNSEEN = enum.auto()  # held from where the census cannot look
    BOUNDED = enum.auto()
    EXCEPTION = enum.auto()
    ENGINE = enum.auto()


class Link(NamedTuple):
    """A label and what it leads to. The type goes by name: a reference to a tensor class would count as a tensor."""

    label: str
    kind: str
    role: Role = Role.PLAIN


Path = tuple[Link, ...]


class Speller:
    """Indexes each container once. It is valid only while the objects are held."""

    def __init__(self) -> None:
        self._labels: dict[tuple[int, bool], dict[int, str]] = {}

    def spell(self, root: Root, chain: list[Any]) -> Path:
        links = [Link(root.name, "", Role.ROOT)]
        parent, as_attributes, in_module = root.variables, True, False
        for thing in chain:
            key = (id(parent), as_attributes)
            if key not in self._labels:
                self._labels[key] = _attributes(parent) if as_attributes else _labels(parent)
            label = self._labels[key].get(id(thing), f".<{_name(thing)}>")
            # obj.__dict__['x'] and module._modules['x'] both read better as .x
            as_attributes = issubclass(type(thing), dict) and (
                label == ".__dict__" or (label in _MODULE_TABLES and in_module)
            )
            if type(parent) is FunctionType and thing is parent.__closure__:
                self._labels[id(thing), False] = _closure_labels(parent)
            elif not as_attributes:
                label = links.pop().label if type(parent) is CellType else label
                links.append(Link(label, _name(thing), _role(thing)))
                in_module = issubclass(type(thing), torch.nn.Module)
            parent = thing
        return tuple(links)


def _name(thing: Any) -> str:
    return type(thing).__name__


def _role(thing: Any) -> Role:
    if type(thing) is deque and thing.maxlen is not None:
        return Role.BOUNDED
    if issubclass(type(thing), BaseException):
        return Role.EXCEPTION
    return Role.ENGINE if issubclass(type(thing), DeepSpeedEngine) else Role.PLAIN


def _attributes(namespace: dict[Any, Any]) -> dict[int, str]:
    return {id(value): f".{name}" for name, value in reversed(list(dict.items(namespace)))}


def _closure_labels(function: FunctionType) -> dict[int, str]:
    cells = zip(function.__code__.co_freevars, function.__closure__ or (), strict=True)
    return {id(cell): f".<closure>.{name}" for name, cell in cells}


def _labels(parent: Any) -> dict[int, str]:
    """A label for each thing that ``parent`` refers to, by its id."""
    kind = type(parent)
    if kind is FrameType:  # a finished one, kept by a traceback
        variables = {id(value): f".<{parent.f_code.co_name}>.{name}" for name, value in variables_of(parent).items()}
        return {**variables, id(parent.f_back): ".f_back"}
    labels = {}
    if issubclass(kind, dict):
        labels = {id(value): f"[{_key(key)}]" for key, value in list(dict.items(parent))}
    for sequence in (list, tuple, deque):
        if issubclass(kind, sequence):
            items = list(sequence.__iter__(parent))
            labels = {id(item): f"[{index}]" for index, item in reversed(list(enumerate(items)))}
    if issubclass(kind, set | frozenset):
        labels = {id(item): f"[<{_name(item)} at {id(item):#x}>]" for item in gc.get_referents(parent)}
    for name, value in _fields(parent):
        labels[id(value)] = f".{name}"
        if name == "__dict__":  # Python may keep the attributes in the object itself
            labels |= _attributes(value)
    return labels


def _fields(thing: Any) -> list[tuple[str, Any]]:
    """Slots and the instance's dict, read without calling any property or ``__getattr__``."""
    names = {"__dict__"}
    if issubclass(type(thing), BaseException | Traceback | FunctionType | MethodType):
        names |= {"__traceback__", "__context__", "__cause__", "args", "tb_next", "__defaults__", "__kwdefaults__"}
    fields = []
    for cls in type(thing).__mro__:
        for name, field in list(vars(cls).items()):
            if type(field) is MemberDescriptorType or (type(field) is GetSetDescriptorType and name in names):
                with contextlib.suppress(AttributeError, TypeError):
                    fields.append((name, field.__get__(thing)))
    return [(name, value) for name, value in fields if name != "__dict__" or type(value) is dict]


def _key(key: Any) -> str:
    plain = (str, int, float, bool, bytes, type(None))
    if type(key) in plain or (type(key) is tuple and all(type(part) in plain for part in key)):
        return repr(key)
    return f"<{_name(key)} at {id(key):#x}>"
