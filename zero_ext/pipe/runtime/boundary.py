"""What may cross a stage boundary: a value is taken apart into tensors and a description in plain JSON.

A peer's description is only ever read as data. Nothing is unpickled or imported on its word.
"""

import functools
import sys
from collections import OrderedDict
from typing import Any

import torch

from zero_ext.errors import ZeroExtError
from zero_ext.tensors import is_dense

MAX_DEPTH = 32
MAX_LEAVES = 1024

_SCALARS = (type(None), bool, int, float, str)
_SEQUENCES: dict[str, Any] = {"tuple": tuple, "list": list, "size": torch.Size}
_MAPPINGS: dict[str, Any] = {"dict": dict, "ordered": OrderedDict}
_TAGS = {kind: tag for tag, kind in {**_SEQUENCES, **_MAPPINGS}.items()}


class BoundaryError(ZeroExtError, TypeError):
    """A value cannot go from one rank to another."""


def take_apart(value: Any, owner: str, root: str = "output") -> tuple[Any, list[torch.Tensor]]:
    """The description of ``value`` and its distinct tensors. ``owner`` and ``root`` name it in errors."""
    walk = _Walk(owner)
    return walk.describe(value, root, 0), walk.tensors


def put_together(description: Any, tensors: list[Any]) -> Any:
    if not isinstance(description, list):
        return description
    if description[0] == "tensor":
        return tensors[description[1]]
    tag, *parts = description
    items = [put_together(part, tensors) for part in parts]
    if tag == "complex":
        return complex(*items)
    if tag == "named":
        return _named_tuple(*items[:2])(*items[2:])
    return _MAPPINGS[tag](zip(items[::2], items[1::2], strict=True)) if tag in _MAPPINGS else _SEQUENCES[tag](items)


def loaded_class(module: str, name: str) -> Any:
    """The class of that qualified name, or None. It imports nothing."""
    kind = functools.reduce(lambda owner, part: getattr(owner, part, None), name.split("."), sys.modules.get(module))
    return kind if isinstance(kind, type) else None


def _named_tuple(module: str, name: str) -> Any:
    kind = loaded_class(module, name)
    if not (kind and issubclass(kind, tuple) and hasattr(kind, "_fields")):
        raise BoundaryError(
            f"The named tuple {module}.{name} cannot cross a stage boundary. "
            "Define it under that name at the top of a module that every rank imports."
        )
    return kind


class _Walk:
    def __init__(self, owner: str) -> None:
        self._owner = owner
        self._leaves = 0
        self._indices: dict[int, int] = {}
        self.tensors: list[torch.Tensor] = []

    def describe(self, value: Any, path: str, depth: int) -> Any:
        kind = type(value)
        if depth > MAX_DEPTH:
            raise self._refusal(path, f"is nested more than {MAX_DEPTH} deep")
        if kind in _MAPPINGS.values():
            description = [_TAGS[kind]]
            for key, item in value.items():
                description.append(self.describe(key, f"a key of {path}", depth + 1))
                self._leaves -= type(key) in _SCALARS
                description.append(self.describe(item, f"{path}[{key!r}]", depth + 1))
            return description
        if kind in _TAGS or (isinstance(value, tuple) and hasattr(kind, "_fields")):
            head = [_TAGS[kind]] if kind in _TAGS else self._named_head(kind, path)
            return head + [self.describe(item, f"{path}[{index}]", depth + 1) for index, item in enumerate(value)]
        self._leaves += 1
        if self._leaves > MAX_LEAVES:
            raise self._refusal(path, f"is past the limit of {MAX_LEAVES} tensors and scalars")
        return self._leaf(value, path)

    def _named_head(self, kind: type, path: str) -> list[Any]:
        try:
            _named_tuple(kind.__module__, kind.__qualname__)
        except BoundaryError:
            raise self._refusal(path, f"is a {kind.__name__}, a named tuple that no module exports") from None
        return ["named", kind.__module__, kind.__qualname__]

    def _leaf(self, value: Any, path: str) -> Any:
        if type(value) in _SCALARS:
            return value
        if type(value) is complex:
            return ["complex", value.real, value.imag]
        if not isinstance(value, torch.Tensor):
            raise self._refusal(path, f"is a {type(value).__module__}.{type(value).__qualname__}")
        if not is_dense(value) or value.is_quantized or value.is_nested:
            raise self._refusal(path, "is not a plain dense tensor")
        if self._indices.setdefault(id(value), len(self.tensors)) == len(self.tensors):
            self.tensors.append(value)
        return ["tensor", self._indices[id(value)]]

    def _refusal(self, path: str, problem: str) -> BoundaryError:
        return BoundaryError(
            f"{self._owner}: {path} {problem}. What passes between stages may hold dense tensors, None, bools, "
            "numbers and strings, in tuples, lists and dicts."
        )
