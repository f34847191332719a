"""Finds the tensors in whatever a caller passes."""

import operator
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import torch

from zero_ext.zero3 import params as zero3


def named_tensors(source: Any, name: str = "") -> Iterator[tuple[str, torch.Tensor]]:
    """Each tensor in ``source``, in order, with its dotted path. A list's items are named by position."""
    if isinstance(source, torch.Tensor):
        yield name, source
    elif isinstance(source, torch.nn.Module):
        yield from source.named_parameters(prefix=name)
    elif isinstance(source, Mapping):
        for key, value in source.items():
            yield from named_tensors(value, _joined(name, key))
    elif _is_named(source):
        yield from named_tensors(source[1], _joined(name, source[0]))
    elif isinstance(source, Iterable) and not isinstance(source, str | bytes):
        for position, item in enumerate(source):
            yield from named_tensors(item, name if _is_named(item) else _joined(name, position))
    elif source is not None:
        raise TypeError(
            f"GatheredParameters: cannot gather the {type(source).__name__} {source!r:.60}. Pass parameters, modules, "
            "(name, parameter) pairs, or lists and dicts of those."
        )


def distinct(source: Any) -> list[tuple[str, torch.Tensor]]:
    """As ``named_tensors``, but a tied or repeated tensor comes once, under its first name."""
    first: dict[int, tuple[str, torch.Tensor]] = {}
    for pair in named_tensors(source):
        first.setdefault(id(pair[1]), pair)
    return list(first.values())


def tensors_in(source: Any) -> Iterable[torch.Tensor]:
    """The tensors of ``distinct``, without the cost of naming those of a plain list."""
    if isinstance(source, list | tuple | Iterator):
        source = list(source)
        if all(isinstance(item, torch.Tensor) for item in source):
            return {id(tensor): tensor for tensor in source}.values()
    return [tensor for _, tensor in distinct(source)]


def by_sharding(tensors: Iterable[torch.Tensor]) -> tuple[list[zero3.Sharded], list[torch.Tensor]]:
    """The sharded parameters, in an order that all ranks share, and the tensors that are whole anyway."""
    sharded: list[zero3.Sharded] = []
    unsharded: list[torch.Tensor] = []
    for tensor in tensors:
        (sharded if zero3.is_sharded(tensor) else unsharded).append(tensor)
    return sorted(sharded, key=operator.attrgetter("ds_id")), unsharded


def rank_in(modifier_rank: Any, group_size: int) -> int | None:
    """``modifier_rank`` as an int; None if a group of this size has no such rank."""
    if isinstance(modifier_rank, bool) or not hasattr(modifier_rank, "__index__"):
        return None
    rank = operator.index(modifier_rank)
    return rank if 0 <= rank < group_size else None


def _is_named(item: Any) -> bool:
    return isinstance(item, tuple | list) and len(item) == 2 and isinstance(item[0], str)


def _joined(name: str, key: Any) -> str:
    return f"{name}.{key}" if name else str(key)
