"""Transformers models with zero_ext: loading, splitting, saving, and the Trainers.

Transformers, PEFT and TRL are optional, so each name is imported when it is first used.
"""

import importlib
import importlib.metadata
import importlib.util
import sys
from typing import Any

from packaging.version import Version

from zero_ext.errors import ZeroExtError

__all__ = ["SFTTrainer", "Trainer", "from_pretrained", "iter_weights", "save_pretrained"]

OLDEST = {"transformers": "5.6", "peft": "0.18.1", "trl": "1.17.1"}

# Each name's module, and the packages that it needs beside Transformers.
_HOMES: dict[str, tuple[str, tuple[str, ...]]] = {
    "from_pretrained": ("hf.loading", ()),
    "iter_weights": ("hf.weights", ()),
    "save_pretrained": ("hf.saving", ()),
    "Trainer": ("trainer", ("accelerate",)),
    "SFTTrainer": ("trainer.sft", ("accelerate", "trl")),
}


class MissingPackageError(ZeroExtError, ImportError):
    """An optional package is needed and is not installed."""


def require(feature: str, *packages: str) -> None:
    """Raise unless Transformers and ``packages`` are installed, in releases that the feature works with."""
    from zero_ext import compat

    extras = "hf,trl" if "trl" in packages else "hf"
    remedy = f"In your clone of zero_ext, run: pip install '.[{extras}]'"
    if missing := [name for name in ("transformers", *packages) if importlib.util.find_spec(name) is None]:
        raise MissingPackageError(f"{feature} needs {' and '.join(missing)}, which this environment lacks. {remedy}")
    for name in filter(OLDEST.get, ("transformers", *packages)):
        found = getattr(sys.modules.get(name), "__version__", None) or importlib.metadata.version(name)
        if Version(Version(found).base_version) < Version(OLDEST[name]):
            raise ZeroExtError(f"{feature} needs {name} {OLDEST[name]} or later, and {found} is installed. {remedy}")
    for name in ("transformers", *packages):
        if lacking := compat.lacking(name):
            raise ZeroExtError(f"{feature} needs {lacking}, which the installed release lacks. {remedy}")


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    home, packages = _HOMES[name]
    require(f"{__name__}.{name}", *packages)
    return getattr(importlib.import_module(f"zero_ext.{home}"), name)


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
