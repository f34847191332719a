"""Watches what a layer depends on beside its arguments and weights: attributes, buffers, hooks and configs.

An owner runs the layer as it is on the owner's own rank, which is right only while all ranks have it alike.
"""

import operator
import zlib
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import torch
from torch import nn
from torch.nn.modules import module as torch_module

from zero_ext.ring.calls.values import SCALARS
from zero_ext.ring.library import Library
from zero_ext.ring.weights.store import Store
from zero_ext.tensors import host_memory, is_dense

_HOOKS = ("_forward_pre_hooks", "_forward_hooks", "_backward_pre_hooks", "_backward_hooks")
_OF_TORCH = frozenset(vars(nn.Module())) - {"training", "_buffers", "_parameters"}
_version = operator.attrgetter("_version")


class Settings:
    """Of one layer. ``digest`` is equal on ranks that have it alike, and ``problem`` says why it cannot be shared."""

    def __init__(self, module: nn.Module, shared: Sequence[Any], library: Library, store: Store) -> None:
        self._module = module
        self._shared = shared
        self._library = library
        self._store = store
        self._constants: list[torch.Tensor] = []
        self._checksums: dict[int, tuple[torch.Tensor, int, int]] = {}
        self.digest = 0
        self.problem = ""
        self.weights: list[nn.Parameter] = []
        self.tensors: list[torch.Tensor] = []  # in buffers and attributes
        self._containers: list[dict | list | set] = []
        self._copies: list[object] = []
        self._versions: list[int] = []
        self._hook_tables: list[dict[int, Any]] = []
        self._hook_count = -1

    def is_current(self) -> bool:
        """Python compares all containers in one call, and takes the same object for an equal one."""
        if sum(map(len, self._hook_tables)) != self._hook_count:
            return False
        try:
            return self._containers == self._copies and list(map(_version, self.tensors)) == self._versions
        except (RuntimeError, ValueError):  # a tensor or an array has taken the place of another value
            return False

    def have_tensors_changed(self) -> bool:
        found = [tensor for _, value in self._entries() for tensor in self._tensors_in(value)] + self._constants
        is_same = len(found) == len(self.tensors) and all(map(operator.is_, found, self.tensors))
        return not is_same or list(map(_version, found)) != self._versions

    def refresh(self) -> None:
        if not self.is_current():
            self._read()

    def add_constants(self, tensors: Iterable[torch.Tensor]) -> None:
        """Tensors from outside the model that the layer reads."""
        self._constants += [tensor for tensor in tensors if not any(tensor is known for known in self._constants)]
        self._read()

    def _read(self) -> None:
        inner = [part for part in self._module.modules() if part is not self._module]
        self._hook_tables = [vars(torch_module)[f"_global{name}"] for name in _HOOKS]
        self._hook_tables += [vars(part)[name] for part in inner for name in _HOOKS]
        self._hook_count = sum(map(len, self._hook_tables))
        self.weights = list(self._module.parameters())
        entries = list(self._entries())
        self.tensors = [tensor for _, value in entries for tensor in self._tensors_in(value)] + self._constants
        self._versions = list(map(_version, self.tensors))
        tables = [vars(owner) for owner in self._owners()]
        nested = (value for table in tables for value in table.values() if isinstance(value, dict | list | set))
        self._containers = [*tables, *filter(None, nested)]
        self._copies = [container.copy() for container in self._containers]
        self._checksums = {id(tensor): self._checksum(tensor) for tensor in self.tensors}
        plain = [(key, _plain(value)) for key, value in entries if key not in self._library.ignored_settings]
        self.problem = self._find_problem()
        checksums = [checksum for _, _, checksum in self._checksums.values()]
        self.digest = zlib.crc32(repr((plain, checksums, self.problem)).encode())

    def _owners(self) -> list[object]:
        return [*self._module.modules(), *self._shared]

    def _entries(self) -> Iterator[tuple[str, Any]]:
        for owner in self._owners():
            yield from sorted(entry for entry in vars(owner).items() if entry[0] not in _OF_TORCH)

    def _tensors_in(self, value: object) -> list[torch.Tensor]:
        items = value.values() if isinstance(value, dict) else value if isinstance(value, list | tuple) else [value]
        tensors = [item for item in items if isinstance(item, torch.Tensor) and not self._store.slot_of(item)]
        return [tensor for tensor in tensors if not tensor.is_inference()]

    def _checksum(self, tensor: torch.Tensor) -> tuple[torch.Tensor, int, int]:
        """It waits for the device, but only when the tensor has changed."""
        known = self._checksums.get(id(tensor))
        if known is not None and known[1] == tensor._version:
            return known
        values = tensor.detach().cpu().contiguous() if is_dense(tensor) and not tensor.requires_grad else torch.empty(0)
        return tensor, tensor._version, zlib.crc32(host_memory(values))

    def _find_problem(self) -> str:
        if not all(self._is_harmless(hook) for table in self._hook_tables for hook in table.values()):
            return "a module inside it has a hook"
        if any(tensor.requires_grad for tensor in self.tensors):
            return "it holds a tensor that needs a gradient and is no weight of the engine"
        return ""

    def _is_harmless(self, hook: object) -> bool:
        return (getattr(hook, "__module__", None) or "").startswith("zero_ext.") or self._library.is_own_hook(hook)


def _plain(value: object) -> Any:
    """What can be compared between processes."""
    if type(value) in SCALARS or isinstance(value, torch.dtype):
        return value
    if isinstance(value, dict):
        return sorted((str(key), repr(_plain(item))) for key, item in value.items())
    if isinstance(value, set | frozenset):
        return sorted(repr(_plain(item)) for item in value)
    return [_plain(item) for item in value] if isinstance(value, list | tuple) else None


def kind_of(module: nn.Module) -> Any:
    """Equal for layers that run the same code on weights of the same shapes, as far as one can tell."""
    parts = [
        (
            type(part),
            [entry for entry in vars(part).items() if type(entry[1]) in (bool, str) and entry[0] != "training"],
        )
        for part in module.modules()
    ]
    return repr((parts, [tuple(weight.shape) for weight in module.parameters()]))
