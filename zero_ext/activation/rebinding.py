"""Replaces a class in every module that has imported it."""

import sys
from types import ModuleType

# zero_ext's own names stay as they are. The others are large, and never import DeepSpeed.
_PASSED_OVER = {"zero_ext", "torch", "sympy", "mpmath", "numpy", *sys.stdlib_module_names}


def rebind(old: type, new: type) -> None:
    """Point every module-level name for ``old`` at ``new``."""
    for module_name, module in list(sys.modules.items()):
        # Lazy modules run code on attribute access, so read their namespaces directly.
        if issubclass(type(module), ModuleType) and module_name.partition(".")[0] not in _PASSED_OVER:
            namespace = object.__getattribute__(module, "__dict__")
            namespace.update({name: new for name, value in list(namespace.items()) if value is old})
