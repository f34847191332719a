"""The step hook: clears caches when that helps, gives memory back, and names leaks.

The names load on first use, so that reading a report needs neither torch nor DeepSpeed.
"""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from zero_ext.memory.hook import attach, memory_stats, release_memory

__all__ = ["attach", "memory_stats", "release_memory"]


def __getattr__(name: str) -> Any:
    if name in __all__:
        return getattr(importlib.import_module(f"{__name__}.hook"), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
