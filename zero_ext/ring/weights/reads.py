"""Lets one rank alone read what another stores. A thread of the holder answers, whatever its script is doing."""

import itertools
import struct
import threading
import weakref
from contextlib import nullcontext
from typing import Any

import torch
from deepspeed.accelerator import get_accelerator

from zero_ext import comm
from zero_ext.errors import ZeroExtError
from zero_ext.ring.grid import Grid
from zero_ext.ring.weights.lanes import Lane, stream_of
from zero_ext.tensors import host_memory

_SERVICE = "a read of another rank's weight"
_REQUEST = struct.Struct("<qq?qqq")  # the shelf, its version, whether a cached tensor is meant, its number, the range
_PART_BYTES = 2**26
_FOUND, _GONE = b"+", b"-"

_numbers = itertools.count()
_contents: dict[int, "_Contents"] = {}


class _Contents:
    """``version`` counts the collectives that the holder has come to, and the updates that it has finished."""

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self.flats: list[torch.Tensor | None] = []
        self.cached: dict[int, torch.Tensor] = {}
        self.version = 0
        self.changed = threading.Condition()
        self.written: Any = None  # an event that follows the last write on the device
        self.is_retired = False
        self.patience = comm.job_timeout().total_seconds()  # a read may come after destroy_process_group


class Shelf:
    """Collective. What this rank offers of one model: its flats, and the tensors that it keeps for others' caches.

    Below ZeRO-3, one rank may still save a model that the others have let go. With ``outlives_model``, their weights
    then stay in host memory until the next collective.
    """

    def __init__(self, grid: Grid, outlives_model: bool) -> None:
        self._number = comm.world(_SERVICE).max(next(_numbers))[0]
        self._rank = grid.rank
        self._own = _contents[self._number] = _Contents(grid.device)
        self.flats = self._own.flats
        self.cached = self._own.cached
        self._service = comm.service(_SERVICE, _answer)
        retires = outlives_model and grid.stages > 1
        weakref.finalize(self, _retire if retires else _contents.pop, self._number).atexit = False

    def advance(self) -> None:
        """All ranks call this alike. A read that follows it waits until the holder has called it too."""
        own = self._own
        if own.device.type != "cpu":
            own.written = get_accelerator().current_stream().record_event()
        with own.changed:
            own.version += 1
            own.changed.notify_all()

    def fetch_flat(self, holder: int, number: int, start: int, size: int, dtype: torch.dtype) -> torch.Tensor:
        return self._fetch(holder, False, number, start, size, dtype)

    def fetch_cached(self, holder: int, number: int, size: int, dtype: torch.dtype) -> torch.Tensor:
        return self._fetch(holder, True, number, 0, size, dtype)

    def _fetch(self, holder: int, is_cached: bool, number: int, start: int, size: int, dtype: torch.dtype) -> Any:
        parts = torch.empty(size, dtype=dtype, device="cpu")
        step = _PART_BYTES // dtype.itemsize
        for offset in range(0, size, step):
            part = parts[offset : offset + step]
            request = _REQUEST.pack(self._number, self._own.version, is_cached, number, start + offset, len(part))
            answer = _answer(request) if holder == self._rank else self._service.ask(request, holder)
            if answer[:1] != _FOUND:
                raise ZeroExtError(f"Rank {self._rank} reads a tensor that rank {holder} has freed. {answer.decode()}")
            memoryview(host_memory(part)).cast("B")[:] = memoryview(answer)[1:]
        return parts


def drop_retired() -> None:
    """After a collective, which shows that no rank is still at an earlier point of the script."""
    for number in [number for number, contents in list(_contents.items()) if contents.is_retired]:
        del _contents[number]


def _retire(number: int) -> None:
    contents = _contents[number]
    contents.flats[:] = [None if flat is None else flat.cpu() for flat in contents.flats]
    contents.cached.clear()
    contents.is_retired = True


def _answer(request: bytes) -> bytes:
    shelf, version, is_cached, number, start, size = _REQUEST.unpack(request)
    if (contents := _contents.get(shelf)) is None:
        return _GONE + b" Keep the model on all ranks for as long as one of them reads it."
    with contents.changed:
        if not contents.changed.wait_for(lambda: contents.version >= version, contents.patience):
            return _GONE + b" That rank has not come to the same step."
    tensor = contents.cached.get(number) if is_cached else contents.flats[number]
    if tensor is None:
        return _GONE + b" A call has failed, or the model has been given to a newer engine."
    stream = None if tensor.is_cpu else stream_of(Lane.READS, contents.device)
    with nullcontext() if stream is None else get_accelerator().stream(stream):
        if stream is not None and contents.written is not None:
            stream.wait_event(contents.written)
        part = tensor.detach().reshape(-1)[start : start + size].cpu()
    return _FOUND + bytes(host_memory(part))
