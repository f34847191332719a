"""A layer's arguments as the caller describes them to the owner. Consecutive layers mostly share one description."""

import copy
from typing import Any

import torch
from torch import nn

from zero_ext.ring.calls.cached import Kept
from zero_ext.ring.calls.lazy import Lazy
from zero_ext.ring.calls.messages import Code, Given
from zero_ext.ring.calls.values import CannotTravel, Values, form_of, reachable
from zero_ext.ring.library import Library, Table

_HIDDEN_NAMES = ("hidden_states", "x")

Entries = list[dict[int, Any]]  # for each table of each cache, a layer's own


def hidden_key(args: tuple[object, ...], kwargs: dict[str, object]) -> str | None:
    """The name of the hidden state, or None if it is the first argument."""
    if args:
        return None
    tensors = [key for key, value in kwargs.items() if isinstance(value, torch.Tensor)]
    return next((key for key in _HIDDEN_NAMES if key in tensors), tensors[0] if tensors else None)


def check_plain(tensor: torch.Tensor) -> None:
    if type(tensor) not in (torch.Tensor, nn.Parameter) or tensor.layout is not torch.strided or tensor.is_nested:
        raise CannotTravel(type(tensor).__name__ if tensor.layout is torch.strided else f"{tensor.layout} tensor")


class Arguments:
    """Those beside the hidden state. Raises ``CannotTravel``."""

    def __init__(
        self, args: tuple[object, ...], kwargs: dict[str, object], key: str | None, values: Values, library: Library
    ) -> None:
        self.hidden_key = key
        self.tensors: list[torch.Tensor] = []
        self._given = args, kwargs  # so that no other object takes the id of one of these
        named: list[tuple[int | str, Any]] = [*enumerate(args), *kwargs.items()]
        self.caches = {place: value for place, value in named if library.is_cache(value)}
        hollow = {place: library.hollow(cache) for place, cache in self.caches.items()}
        self.args = values.encode(tuple(hollow.get(place, value) for place, value in enumerate(args)), self._add)
        self.kwargs = values.encode({**kwargs, **{k: v for k, v in hollow.items() if k in kwargs}}, self._add)
        self.form = key, form_of(self.args), form_of(self.kwargs)
        self.versions = self.current_versions()
        others = tuple(value for place, value in named if place not in self.caches and not callable(value))
        self.is_reusable = not reachable(others)[1]  # a list may have other contents by the next layer

    def current_versions(self) -> list[int]:
        return [-1 if tensor.is_inference() else tensor._version for tensor in self.tensors]

    def _add(self, tensor: torch.Tensor) -> Code:
        if type(tensor) is Lazy:
            tensor.run()
        check_plain(tensor)
        for position, known in enumerate(self.tensors):
            if known is tensor:
                return Given(position)
        self.tensors.append(tensor)
        return Given(len(self.tensors) - 1)


def entries_in(tables: list[Table], keys: tuple[int, ...]) -> Entries:
    return [
        {key: table[key] for key in keys if (key < len(table) if type(table) is list else key in table)}
        for table in tables
    ]


def put_entries(tables: list[Table], entries: Entries) -> None:
    for table, own in zip(tables, entries, strict=True):
        for key in own:
            table[key] = own[key]


def copied(entries: object) -> Any:
    """With the same tensors, in containers that a layer can change without changing these."""
    return copy.deepcopy(entries, {id(tensor): tensor for tensor in reachable(entries)[0]})


def bring_home(entries: Entries) -> None:
    """For a layer that now runs on its caller, although its owner has kept its cache."""
    for container in reachable(entries)[1]:
        for key, value in list(container.items() if isinstance(container, dict) else enumerate(container)):
            if isinstance(value, Kept):
                container[key] = value.fetch()
