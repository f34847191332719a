"""The only way in which zero_ext changes an attribute of someone else's module, class or instance.

``Patches`` records each change, and undoes those and no others. ``overridden`` is the form for one ``with`` block.
"""

import functools
import sys
from collections.abc import Callable, Iterator
from contextlib import ContextDecorator
from types import MethodType, ModuleType
from typing import Any

Wrapper = Callable[..., Any]
"""Takes the function that it stands in for, and then that function's arguments."""

_ABSENT = object()
_OWN_PATCHES = "_zero_ext_patches"
# zero_ext's own names stay as they are. The others are large, and never import DeepSpeed.
_NEVER_REBOUND = {"zero_ext", "torch", "sympy", "mpmath", "numpy", "scipy", "pandas", "pyarrow", "networkx"}
_NEVER_REBOUND |= sys.stdlib_module_names


class _Patch:
    __slots__ = ("active", "before", "name", "owner", "value")

    def __init__(self, owner: Any, name: str) -> None:
        self.owner, self.name, self.active = owner, name, True
        self.before, self.value = vars(owner).get(name, _ABSENT), None


class Patches:
    """Changes that are undone together.

    What someone else has replaced since stays theirs. If they wrapped a wrapper of ours, it only passes calls on.
    """

    def __init__(self) -> None:
        self._patches: list[_Patch] = []
        self._suspended: list[_Patch] = []

    def __bool__(self) -> bool:
        return bool(self._patches)

    def set(self, owner: Any, name: str, value: Any) -> None:
        self._apply(_Patch(owner, name), value)

    def wrap(self, owner: Any, name: str, wrapper: Wrapper) -> None:
        """Send calls of a function or method to ``wrapper(stock, *args, **kwargs)``.

        On a class, ``args`` starts with the instance. On an instance it does not, and ``stock`` is bound.
        """
        patch = _Patch(owner, name)
        if isinstance(owner, type | ModuleType) or patch.before is not _ABSENT:
            stock = getattr(owner, name)

            @functools.wraps(stock)
            def function(*args: Any, **kwargs: Any) -> Any:
                return wrapper(stock, *args, **kwargs) if patch.active else stock(*args, **kwargs)

            function._zero_ext_patch = patch  # type: ignore[attr-defined]
            self._apply(patch, function)
            return

        @functools.wraps(getattr(type(owner), name))
        def method(self: Any, /, *args: Any, **kwargs: Any) -> Any:
            # Looked up at each call, so that a library that patches the class later is still heard.
            bound = MethodType(getattr(type(self), name), self)
            return wrapper(bound, *args, **kwargs) if patch.active else bound(*args, **kwargs)

        method._zero_ext_patch = patch  # type: ignore[attr-defined]
        self._apply(patch, MethodType(method, owner))

    def rebind(self, old: Any, new: Any) -> None:
        """Point every module-level name for ``old`` at ``new``, in the modules that are loaded now."""
        for module, name in names_for(old):
            self.set(module, name, new)

    def suspend(self) -> None:
        """As ``undo``, but it keeps the wrappers for ``resume``, which is far cheaper than making them again."""
        for patch in self._patches:
            # An inherited function may change unseen, and a wrapper that someone else has covered must stay inactive.
            if patch.before is _ABSENT or vars(patch.owner).get(patch.name) is not patch.value:
                self.undo()
                return
        self._suspended, self._patches = self._patches, []
        for patch in reversed(self._suspended):
            patch.active = False
            _assign(patch.owner, patch.name, _without_undone_wrappers(patch.before))

    def resume(self) -> bool:
        """Make the suspended changes again. Makes none, and says so, if anything that they replaced has changed."""
        patches, self._suspended = self._suspended, []
        if any(vars(patch.owner).get(patch.name) is not patch.before for patch in patches):
            return False
        for patch in patches:
            patch.active = True
            self._apply(patch, patch.value)
        return bool(patches)

    def undo(self) -> None:
        self._suspended = []
        while self._patches:
            patch = self._patches.pop()
            patch.active = False
            if vars(patch.owner).get(patch.name) is patch.value:
                _assign(patch.owner, patch.name, _without_undone_wrappers(patch.before))
                patch.value = None  # a wrapper and its patch refer to each other, and both to the owner

    def _apply(self, patch: _Patch, value: Any) -> None:
        patch.value = value
        self._patches.append(patch)
        _assign(patch.owner, patch.name, value)


def patches_of(instance: Any) -> Patches:
    """The patches that belong to one object. An engine's are undone when it is destroyed."""
    return vars(instance).setdefault(_OWN_PATCHES, Patches())


class overridden(ContextDecorator):
    """Whatever the ``with`` block assigns to these names, they get their old values back.

    A method is shadowed on an instance and then uncovered again.
    """

    def __init__(self, owner: Any, **values: Any) -> None:
        self._owner, self._values = owner, values

    def __enter__(self) -> None:
        namespace, self._before = vars(self._owner), []
        for name, value in self._values.items():
            self._before.append((name, namespace.get(name, _ABSENT)))
            _assign(self._owner, name, value)

    def __exit__(self, *_: object) -> None:
        for name, value in self._before:
            _assign(self._owner, name, value)


def names_for(value: Any) -> Iterator[tuple[ModuleType, str]]:
    """The module-level names that stand for ``value``."""
    for module_name, module in list(sys.modules.items()):
        # Lazy modules run code on attribute access, so read their namespaces directly.
        if issubclass(type(module), ModuleType) and module_name.partition(".")[0] not in _NEVER_REBOUND:
            namespace = object.__getattribute__(module, "__dict__")
            if id(value) in map(id, namespace.values()):
                yield from [(module, name) for name, found in list(namespace.items()) if found is value]


def _assign(owner: Any, name: str, value: Any) -> None:
    """Goes past an instance's ``__setattr__``, which on a torch module would register the value."""
    if not isinstance(owner, type):
        if value is _ABSENT:
            vars(owner).pop(name, None)
        else:
            vars(owner)[name] = value
    elif value is not _ABSENT:
        setattr(owner, name, value)
    elif name in vars(owner):
        delattr(owner, name)


def _without_undone_wrappers(value: Any) -> Any:
    while isinstance(patch := getattr(value, "_zero_ext_patch", None), _Patch) and patch.value is value:
        if patch.active:
            break
        value, patch.value = patch.before, None
    return value
