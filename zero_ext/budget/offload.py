"""Keeps the inputs of recomputed layers in pinned host memory. The copies run on a stream beside the computing."""

import functools
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from deepspeed.accelerator import get_accelerator
from torch.autograd.graph import saved_tensors_hooks

from zero_ext.errors import ZeroExtError


def is_movable(first_input: torch.Tensor) -> bool:
    """A layer's other inputs, such as masks and rotary tables, are mostly shared with other layers."""
    return not first_input.is_cpu and first_input.layout is torch.strided and first_input.is_contiguous()


class Offload:
    """For the layers of one micro-batch. When the backward pass takes an input, the one before starts to come back."""

    def __init__(self) -> None:
        self._last: Callable[[], _Parked | None] = lambda: None
        self.moved_bytes = 0

    @contextmanager
    def around_layer(self) -> Iterator[None]:
        """The layer must save nothing but its inputs under these hooks."""
        is_first = iter([True])

        def pack(tensor: torch.Tensor) -> Callable[[], torch.Tensor]:
            if not (next(is_first, False) and is_movable(tensor)):
                return functools.partial(_unchanged, tensor.detach(), tensor._version)
            parked = _Parked(tensor, self._last)
            self._last, self.moved_bytes = weakref.ref(parked), self.moved_bytes + tensor.nbytes
            return parked.take

        try:
            with saved_tensors_hooks(pack, lambda take: take()):
                yield
        finally:  # the input may be freed or overwritten from here on
            get_accelerator().current_stream().wait_stream(_stream(get_accelerator().current_device()))


class _Parked:
    def __init__(self, tensor: torch.Tensor, earlier: Callable[[], "_Parked | None"]) -> None:
        self._device, self._earlier = tensor.device, earlier
        self._on_host = torch.empty(tensor.shape, dtype=tensor.dtype, device="cpu", pin_memory=True)
        self._on_device: torch.Tensor | None = None
        self._copy(self._on_host, tensor)

    def take(self) -> torch.Tensor:
        self._fetch()
        get_accelerator().current_stream().wait_event(self._copied)
        if (earlier := self._earlier()) is not None:
            earlier._fetch()
        tensor, self._on_device = self._on_device, None
        assert tensor is not None
        return tensor

    def _fetch(self) -> None:
        if self._on_device is None:
            self._on_device = torch.empty_like(self._on_host, device=self._device, pin_memory=False)
            self._on_device.record_stream(_stream(self._device.index))  # a failed step may free it in mid-copy
            self._copy(self._on_device, self._on_host)

    def _copy(self, target: torch.Tensor, source: torch.Tensor) -> None:
        stream = _stream(self._device.index)
        stream.wait_stream(get_accelerator().current_stream())
        with get_accelerator().stream(stream), torch.no_grad():
            target.copy_(source, non_blocking=True)
        self._copied = stream.record_event()


@functools.cache
def _stream(index: int) -> Any:
    return get_accelerator().Stream(index)


def _unchanged(tensor: torch.Tensor, version: int) -> torch.Tensor:
    """Autograd does not check this for a tensor that a hook has saved."""
    if tensor._version != version:
        raise ZeroExtError("An input of a recomputed layer was changed in place later. Change a copy of it instead.")
    return tensor
