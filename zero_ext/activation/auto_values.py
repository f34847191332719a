"""Accelerate refuses every ``"auto"`` in a DeepSpeed config that it cannot fill in. Those of our section are ours."""

import functools
import sys
from collections.abc import Callable, Sequence
from importlib.machinery import ModuleSpec, PathFinder
from types import ModuleType

from zero_ext.config.source import SECTION
from zero_ext.patching import Patches

_HOME = "accelerate.utils.dataclasses"


def keep_from_accelerate(patches: Patches) -> None:
    """A script may import Accelerate before DeepSpeed, after it, or never."""
    if _HOME in sys.modules:
        _patch(patches, sys.modules[_HOME])
    elif not any(isinstance(finder, _OnImport) for finder in sys.meta_path):
        sys.meta_path.insert(0, _OnImport(patches))


class _OnImport:
    def __init__(self, patches: Patches) -> None:
        self._patches = patches

    def find_spec(self, name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        spec = PathFinder.find_spec(name, path) if name == _HOME and self._patches else None
        if spec is not None and spec.loader is not None:
            vars(spec.loader)["exec_module"] = functools.partial(self._load, spec.loader.exec_module)
        return spec

    def _load(self, stock: Callable[[ModuleType], None], module: ModuleType) -> None:
        stock(module)
        _patch(self._patches, module)


def _patch(patches: Patches, module: ModuleType) -> None:
    patches.wrap(module.DeepSpeedPlugin, "fill_match", _fill_others)


def _fill_others(
    stock: Callable[..., None], plugin: object, /, ds_key_long: str, *args: object, **kwargs: object
) -> None:
    if not ds_key_long.startswith(f"{SECTION}."):
        stock(plugin, ds_key_long, *args, **kwargs)
