"""Lets a recomputation see a layer's settings as they were in the call that it repeats.

A *holder* is the attributes of a module or of its config, or a small dict, list or set among those. This runs for every
call of a layer, so the usual case, in which nothing has changed, has no loop in Python.
"""

import enum
import numbers
from collections import OrderedDict, defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack
from itertools import chain, compress, repeat
from operator import attrgetter, is_, is_not, itemgetter, le, methodcaller, not_
from typing import Any

import torch
from torch import nn

Holder = dict[Any, Any] | list[Any] | set[Any]

_HOOKS = ("_forward_pre_hooks", "_forward_pre_hooks_with_kwargs", "_forward_hooks", "_forward_hooks_with_kwargs")
_NOT_OPENED = frozenset(vars(nn.Module())) - {"_buffers", "_modules", *_HOOKS}
_CONTAINERS = frozenset((dict, OrderedDict, defaultdict, list, set))
_LARGEST_CONTAINER = 1024  # a larger one is data, and no setting
_PLAIN = (type(None), numbers.Number, str, enum.Enum, torch.dtype, torch.Tensor, tuple, frozenset, dict, list, set)
_ENGINES_OWN = ("ds_", "applied_pre_backward", "_zero_ext")  # beginnings of names, whose values must go on
_ABSENT: Any = object()


def as_switched_now(module: nn.Module, function: Callable[..., Any]) -> Callable[..., Any]:
    """A script may change adapters, scales, modes or hooks between a call and the backward pass that recomputes it.

    Any call of the result but the first is taken for a recomputation, and what it assigns to the settings is undone.
    """
    settings = _Settings(module)
    calls = 0

    def switched(*args: Any, **kwargs: Any) -> Any:
        nonlocal calls
        calls += 1
        if settings.are_current():
            return function(*args, **kwargs)
        with settings.restored(undoes_assignments=calls > 1):
            return function(*args, **kwargs)

    return switched


class _Settings:
    """It refers to the values, so it does not notice a change within a tensor."""

    def __init__(self, module: nn.Module) -> None:
        of_modules = _attributes_of_modules(module)
        self._attributes = [*of_modules, *_attributes_of_configs(of_modules)]
        self._holders: list[Holder] = [*self._attributes, *_containers_in(self._attributes)]
        self._copies = _copies_of(self._holders)
        self._contents = _contents_of(self._holders)
        self._own_hooks = list(map(id, map(vars(module).get, _HOOKS)))  # which are outside the function

        self._weights = _without_none(_values_of(map(itemgetter("_parameters"), of_modules)))
        self._trained = list(map(attrgetter("requires_grad"), self._weights))

    def are_current(self) -> bool:
        if self._trained != list(map(attrgetter("requires_grad"), self._weights)):
            return False
        lengths, items = _contents_of(self._holders)
        return lengths == self._contents[0] and all(map(is_, items, self._contents[1]))

    def restored(self, undoes_assignments: bool) -> ExitStack:
        with ExitStack() as stack:
            present = _copies_of(self._holders)
            for position, (then, now) in enumerate(zip(self._copies, present, strict=True)):
                if id(self._holders[position]) in self._own_hooks:
                    continue
                changed = self._change(position, then)
                if undoes_assignments:
                    stack.callback(self._change, position, now)
                elif changed:
                    stack.callback(self._change, position, now, changed)
            for weight, trains in zip(self._weights, self._trained, strict=True):
                if weight.requires_grad != trains:
                    weight.requires_grad_(trains)
                    stack.callback(weight.requires_grad_, not trains)
            return stack.pop_all()

    def _change(self, position: int, wanted: Any, names: Sequence[str] = ()) -> Sequence[str]:
        """Makes a holder like a copy of it, or only its attributes ``names``. Empty if nothing had to change."""
        holder: Any = self._holders[position]
        if _are_same(holder, wanted):
            return ()
        if position >= len(self._attributes):
            holder.clear()
            (holder.extend if isinstance(holder, list) else holder.update)(wanted)
            return ["all"]
        names = [name for name in names or {*holder, *wanted} if _is_changed_setting(name, holder, wanted)]
        for name in names:
            if name in wanted:
                holder[name] = wanted[name]
            else:
                del holder[name]
        return names


def _is_changed_setting(name: str, one: Mapping[str, Any], other: Mapping[str, Any]) -> bool:
    """Functions and objects are not, since engines wrap ``forward`` and move the scales of quantized weights."""
    values = one.get(name, _ABSENT), other.get(name, _ABSENT)
    if values[0] is values[1] or name.startswith(_ENGINES_OWN):
        return False
    return all(value is _ABSENT or isinstance(value, _PLAIN) for value in values)


def _are_same(one: Holder, other: Holder) -> bool:
    if len(one) != len(other) or not all(map(is_, one, other)):
        return False
    return not (isinstance(one, dict) and isinstance(other, dict)) or all(map(is_, one.values(), other.values()))


def _attributes_of_modules(module: nn.Module) -> list[dict[str, Any]]:
    found: dict[int, dict[str, Any]] = {}
    level = [module]
    while level:
        attributes = list(map(vars, level))
        found.update(zip(map(id, level), attributes, strict=True))
        children = _without_none(_values_of(map(itemgetter("_modules"), attributes)))
        level = list(compress(children, map(not_, map(found.__contains__, map(id, children)))))
    return list(found.values())


def _attributes_of_configs(of_modules: list[dict[str, Any]]) -> list[dict[str, Any]]:
    configs = _without_none(map(methodcaller("get", "config"), of_modules))
    distinct = dict(zip(map(id, configs), configs, strict=True)).values()
    return [vars(config) for config in distinct if hasattr(config, "__dict__") and not callable(config)]


def _containers_in(attributes: list[dict[str, Any]]) -> list[Holder]:
    names = list(chain.from_iterable(attributes))
    values = list(_values_of(attributes))
    is_container = list(map(_CONTAINERS.__contains__, map(type, values)))
    names = list(compress(names, is_container))
    containers = list(compress(values, is_container))
    wanted = zip(
        map(not_, map(_NOT_OPENED.__contains__, names)),
        map(not_, map(str.startswith, names, repeat(_ENGINES_OWN))),
        map(le, map(len, containers), repeat(_LARGEST_CONTAINER)),
        strict=True,
    )
    containers = list(compress(containers, map(all, wanted)))
    return list(dict(zip(map(id, containers), containers, strict=True)).values())


def _copies_of(holders: list[Holder]) -> list[Holder]:
    return list(map(methodcaller("copy"), holders))


def _contents_of(holders: list[Holder]) -> tuple[list[int], list[Any]]:
    """Their lengths, and all their keys, items and values. These are compared by identity, since some are tensors."""
    dicts: Any = compress(holders, map(isinstance, holders, repeat(dict)))
    return list(map(len, holders)), [*chain.from_iterable(holders), *_values_of(dicts)]


def _values_of(dicts: Iterable[dict[Any, Any]]) -> Iterator[Any]:
    return chain.from_iterable(map(dict.values, dicts))


def _without_none(values: Iterable[Any]) -> list[Any]:
    values = list(values)
    return list(compress(values, map(is_not, values, repeat(None))))
