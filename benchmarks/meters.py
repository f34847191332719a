"""Counts the tensor bytes that a piece of work allocates."""

import ctypes
import gc
import itertools
import re
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed.tensor import DTensor
from torch.profiler import ProfilerActivity, profile

from benchmarks import Skipped
from benchmarks.measure import on_gpu
from zero_ext.budget.meter import ByteMeter
from zero_ext.tensors import bytes_by_storage


def active_gpu_bytes(which: str = "current") -> int:
    """Unlike ``memory_allocated``, this counts the freed tensors that a stream, such as NCCL's, may still use."""
    if which == "current":
        torch.empty(1, device="cuda")  # only an allocation makes the allocator look at what the streams have passed
    return torch.cuda.memory_stats()[f"active_bytes.all.{which}"]


class HostMeter(ByteMeter):
    """Also counts the shards within the DTensors that FSDP2 computes with."""

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if any(issubclass(kind, DTensor) for kind in types):
            return NotImplemented  # torch then unwraps them, and comes back with the shards
        return super().__torch_dispatch__(func, types, args, kwargs)


class GpuMeter:
    """The allocator's own counters, behind the interface of ``ByteMeter``."""

    def __init__(self) -> None:
        self._before = active_gpu_bytes()
        torch.cuda.reset_peak_memory_stats()

    @property
    def live(self) -> int:
        return active_gpu_bytes() - self._before

    @property
    def peak(self) -> int:
        return active_gpu_bytes("peak") - self._before


@contextmanager
def metered() -> Iterator[ByteMeter | GpuMeter]:
    """Tensors that only the garbage collector would free count as live."""
    gc.collect()
    gc.disable()
    try:
        if on_gpu():
            yield GpuMeter()
        else:
            with HostMeter() as meter:
                yield meter
    finally:
        gc.enable()


def reset_peak(meter: ByteMeter | GpuMeter) -> None:
    if isinstance(meter, GpuMeter):
        torch.cuda.reset_peak_memory_stats()
    else:
        meter.peak = meter.live


def settle() -> None:
    """A backend's threads let go of a tensor a little after its transfer has ended."""
    dist.barrier()
    time.sleep(0.2 if on_gpu() else 0.02)


def live_tensor_bytes() -> int:
    """Of all this rank's tensors. Those that wrap others, as FSDP's do, or that lie on the meta device have none."""
    gc.collect()
    settle()
    return active_gpu_bytes() if on_gpu() else sum(bytes_by_storage(_live_tensors()).values())


def _live_tensors() -> list[torch.Tensor]:
    tensors = [each for each in gc.get_objects() if issubclass(type(each), torch.Tensor)]
    with torch._C.DisableTorchFunction():
        return tensors + [tensor.grad for tensor in tensors if tensor.is_leaf and tensor.grad is not None]


class Footprint:
    """Counts every tensor that is made after it, but slows only the work that it is asked to measure."""

    def __init__(self) -> None:
        gc.collect()
        settle()
        self._earlier: Any = active_gpu_bytes() if on_gpu() else bytes_by_storage(_live_tensors())

    def peak_of(self, action: Callable[[], Any]) -> int:
        """What is there when ``action`` starts is followed too, as it is freed or resized."""
        gc.collect()
        settle()
        if on_gpu():
            torch.cuda.reset_peak_memory_stats()
            action()
            return active_gpu_bytes("peak") - self._earlier
        meter = HostMeter()
        meter.count([each for each in _live_tensors() if not bytes_by_storage(each).keys() <= self._earlier.keys()])
        with meter:
            action()
        return meter.peak


def allocator_peak(action: Callable[[], Any]) -> int:
    """Unlike the meters, this sees the scratch space of kernels, but not what gloo frees on its own threads."""
    if on_gpu():
        meter = GpuMeter()
        action()
        return meter.peak
    with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as profiler:
        action()
    events = sorted(profiler.profiler.kineto_results.events(), key=lambda event: event.start_ns())
    return max(itertools.accumulate((event.nbytes() for event in events if event.name() == "[memory]"), initial=0))


def require_resident_peak() -> None:
    if sys.platform != "linux":
        raise Skipped("It reads the peak of resident memory from Linux's /proc.")


def resident_peak(action: Callable[[], Any]) -> tuple[int, Any]:
    """How far the process's resident memory rises, mapped files included, and the action's result."""
    gc.collect()
    ctypes.CDLL(None).malloc_trim(0)  # or the action could reuse freed memory unseen
    Path("/proc/self/clear_refs").write_text("5")  # resets the high-water mark
    before, result = _high_water_mark(), action()
    return _high_water_mark() - before, result


def _high_water_mark() -> int:
    return 1024 * int(re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[0])
