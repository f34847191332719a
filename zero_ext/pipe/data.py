"""Where a step's micro-batches come from. Each is fetched just in time and handed over without a trace."""

import contextlib
import enum
import functools
import operator
from collections import deque
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from deepspeed.accelerator import get_accelerator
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


class Part(enum.IntEnum):
    INPUTS = 0
    LABELS = 1


class Feed:
    """One step's data on one rank. ``wanted`` has the parts that this rank's stages take.

    With ``is_paired`` false, a micro-batch is not a pair but goes to the first stage whole.
    """

    def __init__(
        self,
        data: Any,
        num_micro_batches: int,
        wanted: set[Part],
        batch_fn: Any,
        loader: "DeviceLoader",
        is_paired: bool,
    ) -> None:
        self.data, self._total, self._batch_fn, self._loader = data, num_micro_batches, batch_fn, loader
        self._wanted, self._is_paired = wanted if is_paired else wanted - {Part.LABELS}, is_paired
        # A pair is drawn once for both parts, by the first stage on this rank that needs either.
        drawing = sorted(self._wanted)[: None if isinstance(data, SplitFetch) else 1]
        self._left = dict.fromkeys(drawing, num_micro_batches)
        self._drawn: dict[Part, deque[Any]] = {part: deque() for part in drawing}
        self._ready: tuple[deque[Any], deque[Any]] = deque(), deque()
        self._ahead: dict[Part, deque[Any]] = {part: deque() for part in drawing}  # what peek has fetched
        self.has_batch_fn = batch_fn is not None
        self.ran_out = False

    def parts_to_draw(self, is_first_stage: bool, is_last_stage: bool) -> list[Part]:
        return [part for part in self._left if (is_first_stage, is_last_stage)[part]]

    def peek(self, index: int = 0) -> tuple[Any, Any] | None:
        """Before the step: a micro-batch's inputs and labels, with None for a part that this rank does not fetch.

        It uses nothing up. If fetching fails, it gives None, and the step raises the error in its turn.
        """
        for part, ahead in self._ahead.items():
            while len(ahead) <= index and not (ahead and isinstance(ahead[-1], BaseException)):
                try:
                    self._draw(part)
                    ahead.append(_map_tensors(torch.clone, self._split_next(part)))  # a fetch may refill its buffer
                except (Exception, KeyboardInterrupt) as error:
                    ahead.append(error)
        found = [ahead[min(index, len(ahead) - 1)] for ahead in self._ahead.values()]
        if any(isinstance(parts, BaseException) for parts in found):
            return None
        merged = {part: value for parts in found for part, value in parts.items()}
        return merged.get(Part.INPUTS), merged.get(Part.LABELS)

    def draw(self, part: Part) -> None:
        if not self._ahead[part]:
            self._draw(part)
        elif isinstance(self._ahead[part][0], BaseException):
            raise self._ahead[part].popleft()

    def _draw(self, part: Part) -> None:
        if self._drawn[part]:
            return
        try:
            if isinstance(self.data, WholeBatch):
                self._left[part] = 0
                wanted = self._wanted if self._is_paired and not self._batch_fn else None
                self._drawn[part] += _slices(self._fetch(part), self._total, wanted)
            else:
                self._left[part] -= 1
                self._drawn[part].append(self._fetch(part))
        except StopIteration:
            self.ran_out = True
            raise

    def prepare(self, part: Part) -> None:
        """Turn what was drawn into inputs and labels on the device."""
        for index, value in (self._ahead[part].popleft() if self._ahead[part] else self._split_next(part)).items():
            self._ready[index].append(_map_tensors(self._loader.copy, value))

    def _split_next(self, part: Part) -> dict[Part, Any]:
        batch = self._drawn[part].popleft()
        if self._batch_fn:
            batch = self._batch_fn(batch)
        in_one_piece = isinstance(self.data, SplitFetch) or not self._is_paired
        parts = {part: batch} if in_one_piece else _parts(batch, self._wanted)
        return {index: tuple(value) if type(value) is list else value for index, value in parts.items()}

    def take(self, part: Part) -> Any:
        return self._ready[part].popleft() if part in self._wanted else None

    def discard(self) -> None:
        for queue in (*self._drawn.values(), *self._ahead.values(), *self._ready):
            queue.clear()

    def skip_rest(self) -> None:
        """Use up a failed step's data. The input stage reads ahead of the loss stage, and they must stay in step."""
        for part, left in self._left.items():
            calls = min(left, 1) if isinstance(self.data, WholeBatch) else left
            for _ in range(0 if self.ran_out and len(self._left) == 1 else calls):
                with contextlib.suppress(Exception, KeyboardInterrupt):  # the step's first error is raised
                    self._fetch(part)

    def _fetch(self, part: Part) -> Any:
        data = self.data
        self._loader.finish()
        if isinstance(data, SplitFetch):
            if not self._is_paired:
                raise DataError(
                    "This model takes whole micro-batches. Pass an iterator or a callable, not a SplitFetch."
                )
            if self._batch_fn:
                raise DataError("set_batch_fn needs a whole micro-batch. With SplitFetch, do its work in the fetches.")
            return (data.inputs, data.labels)[part]()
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


def _parts(batch: Any, wanted: set[Part]) -> dict[Part, Any]:
    if isinstance(batch, Mapping | str) or not hasattr(batch, "__getitem__") or len(batch) <= max(wanted):
        raise DataError(f"A batch must be a pair (inputs, labels), and this one is {_outline(batch)}.")
    if len(batch) > 2:
        warn(
            f"a batch has {len(batch)} items. Only the first two, inputs and labels, are used; nest the rest in those."
        )
    return {part: batch[part] for part in wanted}


def _outline(batch: Any) -> str:
    return f"a {type(batch).__name__}" + (f" of length {len(batch)}" if hasattr(batch, "__len__") else "")


def _slices(batch: Any, count: int, wanted: set[Part] | None) -> list[Any]:
    if wanted is not None:
        parts = _parts(batch, wanted)
        batch = parts.get(Part.INPUTS), parts.get(Part.LABELS)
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


class DeviceLoader:
    """Always copies: a first layer may work in place, a slice would pin its batch, and a fetch may refill a buffer."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._stream: Any = None if device.type == "cpu" else get_accelerator().Stream()
        self._copying = False

    def copy(self, tensor: torch.Tensor) -> torch.Tensor:
        tensor = tensor.detach()
        if self._stream is None or not (tensor.is_cpu and get_accelerator().is_pinned(tensor)):
            return tensor.to(self._device, copy=True)
        # On a stream of its own, the copy does not queue behind the passes that the device has yet to run.
        computing, self._copying = get_accelerator().current_stream(), True
        with get_accelerator().stream(self._stream):
            copy = tensor.to(self._device, non_blocking=True)
        computing.wait_stream(self._stream)
        copy.record_stream(computing)
        return copy

    def finish(self) -> None:
        """Before the user's code runs again and may overwrite a source."""
        if self._copying:
            self._copying = False
            self._stream.synchronize()


def _map_tensors(function: Callable[[torch.Tensor], torch.Tensor], value: Any) -> Any:
    if isinstance(value, torch.Tensor):
        return function(value)
    if not pytree.tree_is_leaf(value):
        return pytree.tree_map(functools.partial(_map_tensors, function), value)
    if isinstance(value, Mapping):  # one that pytree does not know, such as a tokenizer's output
        return type(value)(_map_tensors(function, dict(value)))  # type: ignore[call-arg]
    return value
