"""The named places from which a census starts: running functions, modules and classes."""

import inspect
import site
import sys
import sysconfig
import traceback
from collections.abc import Iterator
from pathlib import Path
from types import FrameType, ModuleType
from typing import Any, NamedTuple

_LIBRARIES = (sysconfig.get_path("stdlib"), *site.getsitepackages(), site.getusersitepackages())


class Root(NamedTuple):
    name: str
    variables: dict[str, Any]
    is_users: bool


def running_frames() -> list[FrameType]:
    """Outermost first, so that a holder is named by the variable nearest to the user's script."""
    # Without the caller, whose variable would make a cycle with this list.
    return [frame for frame, _ in traceback.walk_stack(sys._getframe(2))][::-1]


def of_frames(frames: list[FrameType]) -> Iterator[Root]:
    for frame in frames:
        if frame.f_code.co_flags & inspect.CO_OPTIMIZED:
            if not str(frame.f_globals.get("__name__")).startswith("zero_ext."):
                yield Root(frame.f_code.co_name, variables_of(frame), _is_users(frame.f_code.co_filename))
        else:  # the top level of a script, which a runner may have kept out of sys.modules
            yield _of_namespace(frame.f_globals)


def namespaces() -> list[dict[str, Any]]:
    # Lazy modules run code on attribute access, so read their namespaces directly.
    modules = [module for module in list(sys.modules.values()) if issubclass(type(module), ModuleType)]
    return [object.__getattribute__(module, "__dict__") for module in modules]


def of_modules(module_namespaces: list[dict[str, Any]]) -> Iterator[Root]:
    return map(_of_namespace, module_namespaces)


def of_class(cls: type) -> Root:
    return Root(type.__dict__["__qualname__"].__get__(cls), dict(type.__dict__["__dict__"].__get__(cls)), False)


def _of_namespace(namespace: dict[str, Any]) -> Root:
    name, file = str(namespace.get("__name__")), namespace.get("__file__")
    if name == "__main__":
        return Root(Path(file).stem if isinstance(file, str) else name, namespace, True)
    return Root(name, namespace, isinstance(file, str) and _is_users(file) and not name.startswith("zero_ext."))


def _is_users(file: str) -> bool:
    return not file.startswith(_LIBRARIES)


def variables_of(frame: FrameType) -> dict[str, Any]:
    snapshot = frame.f_locals
    variables = dict(snapshot)
    # Before Python 3.13, reading f_locals leaves a copy on the frame, which would keep tensors that the function
    # goes on to delete. Three references are the frame's, ours and the call's; a fourth is a user's locals().
    if type(snapshot) is dict and sys.getrefcount(snapshot) <= 3:
        code = frame.f_code
        for name in (*code.co_varnames, *code.co_cellvars, *code.co_freevars):
            snapshot.pop(name, None)
    return variables
