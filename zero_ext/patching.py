"""The only way in which zero_ext changes an attribute of someone else's module, class or instance.

``Patches`` records each change, and undoes those and no others. ``overridden`` is the form for one ``with`` block.
"""

import functools
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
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
    def __init__(self, owner: Any, name: str) -> None:
        self.owner, self.name, self.active = owner, name, True
        self.before, self.value = vars(owner).get(name, _ABSENT), None


class Patches:
    """Changes that are undone together.

    What someone else has replaced since stays theirs. If they wrapped a wrapper of ours, it only passes calls on.
    """

    def __init__(self) -> None:
        self._patches: list[_Patch] = []

    def __bool__(self) -> bool:
        return bool(self._patches)

    def set(self, owner: Any, name: str, value: Any) -> None:
        self._apply(_Patch(owner, name), value)

    def wrap(self, owner: Any, name: str, wrapper: Wrapper) -> None:
        """Send calls of a function or method to ``wrapper(stock, *args, **kwargs)``.

        On a class, ``args`` starts with the instance. On an instance it does not, and ``stock`` is bound.
        """
        patch = _Patch(owner, name)
        earlier = None
        if (
            isinstance(patch.before, MethodType)
            and patch.before.__self__ is owner
            and not isinstance(owner, ModuleType)
        ):
            earlier = patch.before.__func__
        elif isinstance(owner, type | ModuleType) or patch.before is not _ABSENT:
            stock = getattr(owner, name)

            @functools.wraps(stock)
            def function(*args: Any, **kwargs: Any) -> Any:
                return wrapper(stock, *args, **kwargs) if patch.active else stock(*args, **kwargs)

            function._zero_ext_patch = patch  # type: ignore[attr-defined]
            self._apply(patch, function)
            return

        @functools.wraps(earlier or getattr(type(owner), name))
        def method(self: Any, /, *args: Any, **kwargs: Any) -> Any:
            # Looked up at each call, so that a library that patches the class later is still heard.
            bound = MethodType(earlier or getattr(type(self), name), self)
            is_wanted = patch.active and self is patch.owner  # a deep copy of the instance has this method too
            return wrapper(bound, *args, **kwargs) if is_wanted else bound(*args, **kwargs)

        method._zero_ext_patch = patch  # type: ignore[attr-defined]
        self._apply(patch, MethodType(method, owner))

    def rebind(self, old: Any, new: Any) -> None:
        """Point every module-level name for ``old`` at ``new``, in the modules that are loaded now."""
        for module, name in names_for(old):
            self.set(module, name, new)

    def undo(self) -> None:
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


@contextmanager
def overridden(owner: Any, **values: Any) -> Iterator[None]:
    """Whatever the block assigns to these names, they get their old values back.

    A method is shadowed on an instance and then uncovered again.
    """
    before = {name: vars(owner).get(name, _ABSENT) for name in values}
    try:
        for name, value in values.items():
            _assign(owner, name, value)
        yield
    finally:
        for name, value in before.items():
            _assign(owner, name, value)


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
