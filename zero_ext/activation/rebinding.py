"""Replaces a class in every module that has imported it."""

import sys
from types import ModuleType


def rebind(old: type, new: type) -> list[tuple[dict[str, object], str]]:
    """Point every module-level name for ``old`` at ``new``, and return the names. zero_ext's own stay."""
    bindings = []
    for module_name, module in list(sys.modules.items()):
        # Lazy modules run code on attribute access, so read their namespaces directly.
        if issubclass(type(module), ModuleType) and module_name.partition(".")[0] != "zero_ext":
            namespace = object.__getattribute__(module, "__dict__")
            bindings += [(namespace, name) for name, value in list(namespace.items()) if value is old]
    for namespace, name in bindings:
        namespace[name] = new
    return bindings
