"""What modules keep apart from their weights: attributes, buffers, and the variables of their code and their hooks.

A *holder* is a dict, a list, an object's attributes or a function's variables. A *place* is one entry of a holder,
and its *path* leads to it from a root in the same way on every rank. Of installed libraries' objects, only modules
and configs are opened.
"""

import functools
import inspect
import itertools
import operator
import sys
import threading
import types
from collections import deque
from collections.abc import Callable, Iterator, Mapping, MutableMapping
from contextlib import contextmanager, suppress
from typing import Any, NamedTuple

import torch
from torch import nn

from zero_ext.budget.randomness import same_random_state_after
from zero_ext.errors import ZeroExtError

Path = tuple[Any, ...]
MISSING: Any = object()

_SCALARS = frozenset((type(None), bool, int, float, str))
_HOOKS = ("_forward_pre_hooks", "_forward_hooks")
_TORCHS_OWN = frozenset(vars(nn.Module())) - {"_buffers", *_HOOKS} | {"_compiled_call_impl"}
# A hook can reach a whole data set. New entries are at the end, so only so many of the last are looked at.
_DEPTH, _LAST_ITEMS, _LAST_KEYS = 12, 64, 4096
# Also when they run from a clone. Reading Transformers' registries would import every model.
_LIBRARIES = frozenset(("zero_ext", "transformers", "peft", *sys.stdlib_module_names))
_COPIED_TO_HOST = 2**26  # elements


class Place(NamedTuple):
    holder: Any
    key: Any
    value: Any
    version: int  # of a tensor, which in-place operations raise


def read(holder: Any, key: Any) -> Any:
    if isinstance(holder, Mapping):
        return holder[key] if key in holder else MISSING  # noqa: SIM401, as subclasses give get other meanings
    return holder[key] if key < len(holder) else MISSING


def version_of(value: Any) -> int:
    if not isinstance(value, torch.Tensor):
        return 0
    with torch._C.DisableTorchFunctionSubclass():  # another stage's buffer would refuse
        return 0 if value.is_inference() else value._version


class Snapshot:
    """It refers to the values, and copies none. Without ``follows_code`` it opens only attributes and containers."""

    def __init__(self, roots: Mapping[str, Any], follows_code: bool = True) -> None:
        self.holders: dict[Path, Any] = {}
        self.places: dict[Path, Place] = {}
        self._follows_code, self._seen = follows_code, {id(root): root for root in roots.values()}
        for name, root in roots.items():
            self._open((name,), root, is_root=True)
        self._seen.clear()
        self._lengths = list(map(len, self.holders.values()))
        self._columns = [*zip(*self.places.values(), strict=True)] or [(), (), ()]
        self._tensors = [place for place in self.places.values() if isinstance(place.value, torch.Tensor)]
        self.holds_results = any("_buffers" not in path for path, p in self.places.items() if torch.is_tensor(p.value))

    def is_current(self) -> bool:
        """Far quicker than a new snapshot."""
        if self._lengths != list(map(len, self.holders.values())):
            return False
        with suppress(KeyError):
            same = all(map(operator.is_, map(operator.getitem, *self._columns[:2]), self._columns[2]))
            return same and all(version_of(place.value) == place.version for place in self._tensors)
        return False

    def changed(self) -> list[Place]:
        """The places that hold another value now, with the one that they held."""
        return [place for place in self.places.values() if read(place.holder, place.key) is not place.value]

    def _open(self, path: Path, value: Any, is_root: bool = False) -> None:
        if (holder := _holder_of(value, self._follows_code)) is not None:
            if not isinstance(holder, tuple):
                self.holders[path] = holder
            hooks = itertools.count()
            for key in _keys_of(holder, value, opens_children=self._follows_code and not is_root):
                item = holder[key]
                if callable(item) and path[-1] in _HOOKS:  # ranks differ in libraries' hooks, and so in the keys
                    if _holder_of(item, self._follows_code) is not None or _parts_of(item):
                        self._visit((*path, next(hooks)), item)
                    continue
                if not callable(item):
                    self.places[(*path, key)] = Place(holder, key, item, version_of(item))
                self._visit((*path, key), item)
        if self._follows_code:
            for name, part in _parts_of(value).items():
                self._visit((*path, name), part)

    def _visit(self, path: Path, value: Any) -> None:
        if type(value) not in _SCALARS and id(value) not in self._seen and len(path) < _DEPTH:
            self._seen[id(value)] = value
            self._open(path, value)


class Backup:
    """Can put back what a snapshot reaches. ``copy`` keeps a tensor's values, or gives None for too large a one."""

    def __init__(self, snapshot: Snapshot, copy: Callable[[torch.Tensor], torch.Tensor | None]) -> None:
        self._contents = [(h, dict(h) if isinstance(h, Mapping) else list(h)) for h in snapshot.holders.values()]
        self._tensors = [
            (path, tensor, version, copy(tensor.detach()))
            for path, (_, _, tensor, version) in snapshot.places.items()
            if type(tensor) is torch.Tensor and tensor.is_leaf and tensor.layout is torch.strided and not tensor.is_meta
        ]

    def restore(self) -> None:
        for holder, contents in self._contents:
            if isinstance(contents, dict):
                for key in holder.keys() - contents.keys():
                    del holder[key]
                for key in [key for key, value in contents.items() if read(holder, key) is not value]:
                    holder[key] = contents[key]
            elif len(holder) != len(contents) or not all(map(operator.is_, holder, contents)):
                holder.clear()
                (holder.update if isinstance(holder, set) else holder.extend)(contents)
        for path, tensor, version, values in self._tensors:
            if values is None:
                if version_of(tensor) != version:
                    raise ZeroExtError(
                        f"A forward pass changes {name_of(path)} in place, and it is too large to keep a copy of. "
                        "Assign a new tensor in its place."
                    )
            elif tensor.shape != values.shape:
                tensor.data = values.to(tensor.device)
            elif 0 not in tensor.stride() and not (tensor.is_cpu and torch.equal(tensor, values)):
                tensor.data.copy_(values)  # a graph that has saved it must not take this for a change


@contextmanager
def leaving_no_trace(model: nn.Module) -> Iterator[None]:
    """For passes that are no part of the training. The weights and their gradients are the caller's matter."""
    snapshot = Snapshot(dict(model.named_modules()))
    backup = Backup(snapshot, lambda tensor: tensor.to("cpu", copy=True) if tensor.numel() <= _COPIED_TO_HOST else None)
    generators = [(p.value, p.value.get_state()) for p in snapshot.places.values() if type(p.value) is torch.Generator]
    try:
        with same_random_state_after():
            yield
    finally:
        backup.restore()
        for generator, state in generators:
            generator.set_state(state)


def name_of(path: Path) -> str:
    return ".".join(str(step) if type(step) in _SCALARS else type(step).__name__ for step in path).lstrip(".")


def _holder_of(value: Any, follows_code: bool) -> Any:
    if isinstance(value, dict | list | tuple | deque | set):
        return value
    if isinstance(value, nn.Module | types.SimpleNamespace | threading.local) or _is_config(value.__class__):
        return vars(value)
    if isinstance(value, types.FunctionType):
        return _Variables(value) if follows_code and not _is_installed(value.__globals__.get("__name__")) else None
    if isinstance(value, type):
        return _ClassAttributes(value) if follows_code and not _is_installed(value.__module__) else None
    if isinstance(value, types.ModuleType):
        return vars(value) if follows_code and not _is_installed(value.__name__) else None
    is_data = isinstance(value, torch.Tensor) or _is_installed(type(value).__module__)
    return None if is_data else getattr(value, "__dict__", None)


def _keys_of(holder: Any, value: Any, opens_children: bool) -> Any:
    if isinstance(value, nn.Module):
        return [key for key in holder if key not in _TORCHS_OWN or (opens_children and key == "_modules")]
    if isinstance(value, types.ModuleType):
        return [key for key in holder if not key.startswith("__")]
    if isinstance(holder, Mapping):
        return list(holder)[-_LAST_KEYS:]
    return () if isinstance(holder, set) else range(len(holder))[-_LAST_ITEMS:]


def _parts_of(value: Any) -> dict[str, Any]:
    """The code that runs when ``value`` is used, and what that code is bound to."""
    if isinstance(value, types.MethodType):
        return {"self": value.__self__, "function": value.__func__} if not _is_ours(value.__func__) else {}
    if isinstance(value, functools.partial):
        return {} if _is_ours(value.func) else {"function": value.func, "args": value.args, "keywords": value.keywords}
    if isinstance(value, types.FunctionType | staticmethod | classmethod):
        parts = {name: getattr(value, name, None) for name in ("__wrapped__", "__defaults__", "__kwdefaults__")}
        return {} if _is_ours(value) else {name: part for name, part in parts.items() if part}
    if _is_installed(type(value).__module__):
        return {}
    return {kind.__name__: kind for kind in type(value).__mro__}


def _is_ours(function: Any) -> bool:
    """Such wrappers come and go, and lead to the engine."""
    return getattr(function, "__globals__", {}).get("__name__", "").startswith(("zero_ext.", "deepspeed."))


@functools.lru_cache(maxsize=1024)
def _is_config(kind: type) -> bool:
    """All layers of a model share its config, so they can pass things to each other through it."""
    ours = (base for base in kind.__mro__ if base.__module__.partition(".")[0] in ("transformers", "peft"))
    return any(base.__name__.endswith("Config") for base in ours)


@functools.cache
def _is_installed(module: str | None) -> bool:
    file = getattr(sys.modules.get(module or ""), "__file__", None) or ""
    return (module or "").partition(".")[0] in _LIBRARIES or "-packages" in file


class _Variables(MutableMapping[str, Any]):
    """The variables of enclosing functions, and the globals, that a function's code names."""

    def __init__(self, function: types.FunctionType) -> None:
        self._cells = dict(zip(function.__code__.co_freevars, function.__closure__ or (), strict=True))
        self._globals, self._names = function.__globals__, sorted({*self._cells, *_names_in(function.__code__)})

    def __getitem__(self, name: str) -> Any:
        try:
            return self._cells[name].cell_contents if name in self._cells else self._globals[name]
        except ValueError:  # it has no value yet
            raise KeyError(name) from None

    def __setitem__(self, name: str, value: Any) -> None:
        if name in self._cells:
            self._cells[name].cell_contents = value
        else:
            self._globals[name] = value

    def __delitem__(self, name: str) -> None:
        if name in self._cells:
            del self._cells[name].cell_contents
        else:
            del self._globals[name]

    def __iter__(self) -> Iterator[str]:
        return (name for name in self._names if name in self._globals or (name in self._cells and name in self))

    def __len__(self) -> int:
        return sum(1 for _ in self)


def _names_in(code: types.CodeType) -> list[str]:
    return [*code.co_names, *(name for inner in code.co_consts if inspect.iscode(inner) for name in _names_in(inner))]


class _ClassAttributes(MutableMapping[str, Any]):
    def __init__(self, kind: type) -> None:
        self._kind = kind

    def __getitem__(self, name: str) -> Any:
        return vars(self._kind)[name]

    def __setitem__(self, name: str, value: Any) -> None:
        setattr(self._kind, name, value)

    def __delitem__(self, name: str) -> None:
        delattr(self._kind, name)

    def __iter__(self) -> Iterator[str]:
        return (name for name in vars(self._kind) if not name.startswith("__") or name == "__call__")

    def __len__(self) -> int:
        return len(vars(self._kind))
