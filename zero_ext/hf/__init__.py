"""Transformers models with zero_ext: loading, splitting, saving, and the Trainers.

Transformers, PEFT and TRL are optional, so each name is imported when it is first used.
"""

import importlib
import importlib.util
from typing import Any

from zero_ext.errors import ZeroExtError

__all__ = ["SFTTrainer", "Trainer", "from_pretrained", "iter_weights", "save_pretrained"]

# Each name's module, and the packages that it needs beside Transformers.
_HOMES: dict[str, tuple[str, tuple[str, ...]]] = {
    "from_pretrained": ("loading", ()),
    "iter_weights": ("weights", ()),
    "save_pretrained": ("saving", ()),
    "Trainer": ("trainer", ("accelerate",)),
    "SFTTrainer": ("trainer.sft", ("accelerate", "trl")),
}


class MissingPackageError(ZeroExtError, ImportError):
    """An optional package is needed and is not installed."""


def require(feature: str, *packages: str) -> None:
    """Raise unless Transformers and ``packages`` are installed."""
    if missing := [name for name in ("transformers", *packages) if importlib.util.find_spec(name) is None]:
        extras = "hf,trl" if "trl" in missing else "hf"
        raise MissingPackageError(
            f"{feature} needs {' and '.join(missing)}, which this environment lacks. "
            f"In your clone of zero_ext, run: pip install '.[{extras}]'"
        )


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    home, packages = _HOMES[name]
    require(f"{__name__}.{name}", *packages)
    return getattr(importlib.import_module(f"{__name__}.{home}"), name)


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
