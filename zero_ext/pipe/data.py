"""Where a step's micro-batches come from. Each is fetched just in time and handed over without a trace."""

import contextlib
import functools
import operator
from collections import deque
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch.utils import _pytree as pytree

from zero_ext.errors import ZeroExtError, warn


@dataclass(frozen=True)
class WholeBatch:
    """``fetch()`` gives a whole step's ``(inputs, labels)``, which the engine slices along dimension 0."""

    fetch: Callable[[], Any]

    def __post_init__(self) -> None:
        _require_callable(self.fetch, "WholeBatch(fetch)")


@dataclass(frozen=True)
class SplitFetch:
    """For each micro-batch, only the input stage calls ``inputs()`` and only the loss stage ``labels()``."""

    inputs: Callable[[], Any]
    labels: Callable[[], Any]

    def __post_init__(self) -> None:
        _require_callable(self.inputs, "SplitFetch(inputs=...)")
        _require_callable(self.labels, "SplitFetch(labels=...)")


def _require_callable(fetch: Any, where: str) -> None:
    if not callable(fetch):
        raise TypeError(f"{where} takes a function of no arguments, not a {type(fetch).__name__}.")


class DataError(ZeroExtError, ValueError):
    """The data has a form that the engine cannot use."""


def is_spent(iterator: Any) -> bool:
    """Only Python's own iterators are trusted to know how much they have left."""
    built_in = type(iterator).__module__ in ("builtins", "collections", "_collections")
    return built_in and hasattr(iterator, "__next__") and operator.length_hint(iterator, 1) == 0


class Feed:
    """One step's data on one rank. ``wanted`` holds 0 on the input stage's rank and 1 on the loss stage's."""

    def __init__(self, data: Any, count: int, wanted: set[int], batch_fn: Any, device: torch.device) -> None:
        self._data, self._count, self._wanted, self._batch_fn, self._device = data, count, wanted, batch_fn, device
        # Paired data is drawn once for both halves, by the first stage on this rank that needs either.
        self._left = dict.fromkeys(wanted if isinstance(data, SplitFetch) else sorted(wanted)[:1], count)
        self._drawn: deque[Any] = deque()
        self._ready: tuple[deque[Any], deque[Any]] = deque(), deque()
        self.has_batch_fn = batch_fn is not None
        self.ran_out = False

    def draws_for(self, half: int) -> bool:
        return half in self._left

    def draw(self, half: int) -> None:
        self._left[half] -= 1
        try:
            if not isinstance(self._data, WholeBatch):
                self._drawn.append(self._fetch(half))
            elif self._left[half] == self._count - 1:
                self._drawn += _slices(self._fetch(half), self._count, self._wanted if not self._batch_fn else None)
        except StopIteration:
            self.ran_out = True
            raise

    def prepare(self, half: int) -> None:
        """Turn what was drawn into inputs and labels on the device."""
        batch = self._drawn.popleft()
        if isinstance(self._data, SplitFetch):
            halves = {half: batch}
        else:
            halves = _halves(self._batch_fn(batch) if self._batch_fn else batch, self._wanted)
        for index, value in halves.items():
            # A first layer may work in place, and a slice would pin its whole batch.
            copy = index == 0 or isinstance(self._data, WholeBatch)
            value = _map_tensors(functools.partial(_moved, self._device, copy), value)
            self._ready[index].append(tuple(value) if type(value) is list else value)

    def take(self, half: int) -> Any:
        return self._ready[half].popleft()

    def discard(self) -> None:
        for queue in (self._drawn, *self._ready):
            queue.clear()

    def skip_rest(self) -> None:
        """Use up a failed step's data. The input stage reads ahead of the loss stage, and they must stay in step."""
        for half, left in self._left.items():
            calls = int(left == self._count) if isinstance(self._data, WholeBatch) else left
            for _ in range(0 if self.ran_out and len(self._left) == 1 else calls):
                with contextlib.suppress(Exception):  # the step has failed already, and its first error is raised
                    self._fetch(half)

    def _fetch(self, half: int) -> Any:
        data = self._data
        if isinstance(data, SplitFetch):
            if self._batch_fn:
                raise DataError("set_batch_fn needs a whole micro-batch. With SplitFetch, do its work in the fetches.")
            return (data.inputs, data.labels)[half]()
        if isinstance(data, WholeBatch):
            return data.fetch()
        if hasattr(data, "__next__"):
            return next(data)
        if callable(data):
            return data()
        if data is None and self._batch_fn:  # tensor-parallel ranks may get their data from a peer in batch_fn
            return None
        if data is None:
            raise DataError("There is no data. Pass some to this call, or training_data to initialize.")
        raise DataError(
            f"The data is a {type(data).__name__}. Pass an iterator such as iter(data), "
            "a callable, a WholeBatch or a SplitFetch."
        )


def _halves(batch: Any, wanted: set[int]) -> dict[int, Any]:
    if isinstance(batch, Mapping | str) or not hasattr(batch, "__getitem__") or len(batch) <= max(wanted):
        raise DataError(f"A batch must be a pair (inputs, labels), and this one is {_outline(batch)}.")
    if len(batch) > 2:
        warn(
            f"a batch has {len(batch)} items. Only the first two, inputs and labels, are used; nest the rest in those."
        )
    return {half: batch[half] for half in wanted}


def _outline(batch: Any) -> str:
    return f"a {type(batch).__name__}" + (f" of length {len(batch)}" if hasattr(batch, "__len__") else "")


def _slices(batch: Any, count: int, wanted: set[int] | None) -> list[Any]:
    if wanted is not None:
        halves = _halves(batch, wanted)
        batch = halves.get(0), halves.get(1)
    return [_map_tensors(functools.partial(_slice, index, count), batch) for index in range(count)]


def _slice(index: int, count: int, tensor: torch.Tensor) -> torch.Tensor:
    if tensor.dim() == 0:
        return tensor
    size, rest = divmod(len(tensor), count)
    if rest or not size:
        raise DataError(
            f"WholeBatch cannot cut a tensor of shape {tuple(tensor.shape)} into {count} equal micro-batches. "
            f"Every tensor's dimension 0 must be a multiple of {count}."
        )
    return tensor[index * size : (index + 1) * size]


def _moved(device: torch.device, copy: bool, tensor: torch.Tensor) -> torch.Tensor:
    return tensor.detach().to(device, copy=copy)


def _map_tensors(function: Callable[[torch.Tensor], torch.Tensor], value: Any) -> Any:
    if isinstance(value, torch.Tensor):
        return function(value)
    if not pytree.tree_is_leaf(value):
        return pytree.tree_map(functools.partial(_map_tensors, function), value)
    if isinstance(value, Mapping):  # one that pytree does not know, such as a tokenizer's output
        return type(value)(_map_tensors(function, dict(value)))  # type: ignore[call-arg]
    return value
