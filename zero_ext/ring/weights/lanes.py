"""The streams on which copies and collectives run beside the computing, and pinned host memory for them."""

import enum
import functools
import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
import torch.distributed as dist
from deepspeed.accelerator import get_accelerator

from zero_ext import comm

_OWN_PAGES = 2**25  # bytes, from which a block of host memory shares no page with another


class Lane(enum.Enum):
    WEIGHTS = enum.auto()  # the next layer arrives while this one computes
    GRADIENTS = enum.auto()  # a layer's gradient leaves behind the next layer's backward pass
    READS = enum.auto()  # another rank's read must not queue behind a collective that waits for that rank


class Transfer:
    """Work that has been started on a lane."""

    def __init__(self) -> None:
        self.works: list[dist.Work] = []
        self.event: Any = None

    def order(self) -> None:
        """What is started from here on follows the collectives so far. Under NCCL the host does not wait."""
        while self.works:
            with comm.slow_wait("an exchange of the ring's weights or gradients", ()):
                self.works.pop(0).wait()

    def wait(self) -> None:
        """What the current stream does from here on follows this work."""
        self.order()
        if self.event is not None:
            get_accelerator().current_stream().wait_event(self.event)

    def synchronize(self) -> None:
        """The host waits, so that it can read what has been copied to it."""
        self.order()
        if self.event is not None:
            self.event.synchronize()


@functools.cache
def stream_of(lane: Lane, device: torch.device) -> Any:
    return get_accelerator().Stream(device.index)


@contextmanager
def on_lane(lane: Lane, device: torch.device) -> Iterator[Transfer]:
    """It follows what the current stream has been given. Allocate before the block, and free only after ``wait``."""
    transfer = Transfer()
    if device.type == "cpu":
        yield transfer
        return
    stream = stream_of(lane, device)
    stream.wait_stream(get_accelerator().current_stream())
    with get_accelerator().stream(stream):
        yield transfer
        transfer.order()
    transfer.event = stream.record_event()


def host_tensor(size: int, dtype: torch.dtype, device: torch.device) -> torch.Tensor:
    """Pinned, for copies to and from ``device``. Torch's own pinned blocks are rounded up to a power of two."""
    if device.type != "cuda" or size * dtype.itemsize < _OWN_PAGES:
        return torch.empty(size, dtype=dtype, device="cpu", pin_memory=device.type != "cpu")
    tensor = torch.empty(size, dtype=dtype, device="cpu")
    runtime = torch.cuda.cudart()
    torch.cuda.check_error(runtime.cudaHostRegister(tensor.data_ptr(), tensor.nbytes, 0))
    weakref.finalize(tensor.untyped_storage(), runtime.cudaHostUnregister, tensor.data_ptr()).atexit = False
    return tensor
