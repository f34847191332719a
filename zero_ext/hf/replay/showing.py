"""Puts a value from another stage, or from an earlier moment, into a place for one pass, and takes it out again.

A place may hold a running total, as logs keep them. What the pass adds to it is added to this rank's own total.
"""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch

from zero_ext.budget.snapshot import MISSING, read

_LARGEST_TOTAL = 4096  # elements


class Tally:
    """A value that remembers what was added to it."""

    added: tuple[Any, ...] = ()

    def __add__(self: Any, other: Any) -> Any:
        total = torch.Tensor.__add__(self, other) if isinstance(self, torch.Tensor) else self.real + other
        if isinstance(total := _as_tally(total), Tally):
            total.added = (*self.added, other)
        return total


class _Int(Tally, int):
    pass


class _Float(Tally, float):
    pass


class _Tensor(Tally, torch.Tensor):
    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]


@contextmanager
def shown(holder: Any, key: Any, value: Any) -> Iterator[Any]:
    """A list that is too short gets ``value`` at its end. What the block itself stores in the place stays."""
    own, is_list = read(holder, key), not isinstance(holder, Mapping)
    value = _as_tally(value.clone() if _is_total(value) else value)
    start = value.clone() if isinstance(value, _Tensor) else None
    version = start is not None and value._version
    if is_list and own is MISSING:
        key = len(holder)
        holder.append(value)
    else:
        holder[key] = value
    try:
        yield value
    finally:
        if is_list and read(holder, key) is not value:
            key = next((index for index, item in enumerate(holder) if item is value), key)
        now = read(holder, key)
        if now is value and start is not None and value._version != version:
            holder[key] = _with_added(own, (value - start,), value) if value.dtype != torch.bool else _plain(value)
        elif now is not value:
            if isinstance(now, Tally) and now.added:
                holder[key] = _with_added(own, now.added, now)
        elif own is not MISSING:
            holder[key] = own
        elif not (isinstance(value, list | dict) and value):
            del holder[key]


def _is_total(value: Any) -> bool:
    return type(value) is torch.Tensor and not value.requires_grad and value.numel() <= _LARGEST_TOTAL


def _as_tally(value: Any) -> Any:
    if _is_total(value):
        value.__class__ = _Tensor  # it must stay the same object, by which the tape knows it
    return _Int(value) if type(value) is int else _Float(value) if type(value) is float else value


def _plain(value: Any) -> Any:
    if isinstance(value, Tally):
        return value.as_subclass(torch.Tensor) if isinstance(value, torch.Tensor) else value.real  # type: ignore[attr-defined]
    return value


def _with_added(own: Any, terms: tuple[Any, ...], total: Any) -> Any:
    """``own`` may be the tally of an earlier block, which must learn of the terms too."""
    if isinstance(own, Tally | int | float) or (type(own) is torch.Tensor and own.shape == getattr(total, "shape", ())):
        return sum(terms, own)
    return sum(terms) if own is MISSING or own is None else _plain(total)
