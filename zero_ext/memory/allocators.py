"""The three caches that a training process has, behind one interface. Reading them never waits for the device."""

import ctypes
import functools
from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from deepspeed.accelerator import get_accelerator

from zero_ext.memory.host import Headroom, HostMemory, anonymous_bytes, resident_bytes

NAMES = ("device", "pinned", "heap")
FIGURE_NAMES = ("process_bytes", *(f"{name}_{kind}_bytes" for name in NAMES for kind in ("live", "cached")))


class Usage(NamedTuple):
    live: int
    cached: int
    """Bytes that the allocator has taken from the system and that nothing uses."""
    releasable: int
    """The part of ``cached`` that a clear would give back."""


class Allocator(ABC):
    name: str

    @abstractmethod
    def usage(self) -> Usage: ...

    @abstractmethod
    def headroom(self) -> Headroom:
        """What is left in the memory that this allocator draws from."""

    @abstractmethod
    def clear(self) -> None: ...

    def retries(self) -> int:
        """How often an allocation has failed, so that the allocator flushed its cache and tried again."""
        return 0


class DeviceCache(Allocator):
    name = "device"

    def __init__(self, accelerator: Any, device_module: Any) -> None:
        self._accelerator = accelerator
        self._device_module = device_module

    def usage(self) -> Usage:
        statistics = self._statistics()
        allocated, active, split, reserved = (
            statistics.get(f"{kind}_bytes.all.current", 0)
            for kind in ("allocated", "active", "inactive_split", "reserved")
        )
        live = max(allocated, active)  # a freed tensor stays active while a stream, such as NCCL's, may use it
        return Usage(live, max(reserved - live, 0), max(reserved - live - split, 0))

    def headroom(self) -> Headroom:
        # Without NVML, DeepSpeed's available_memory() counts neither the cache nor other processes.
        if hasattr(self._device_module, "mem_get_info"):
            return Headroom(*self._device_module.mem_get_info())
        return Headroom(self._accelerator.available_memory(), self._accelerator.total_memory())

    def clear(self) -> None:
        self._accelerator.empty_cache()

    def retries(self) -> int:
        return self._statistics().get("num_alloc_retries", 0)

    def _statistics(self) -> Mapping[str, int]:
        return self._accelerator.memory_stats() or {}


class PinnedCache(Allocator):
    """Page-locked host memory, as data loaders and offloading use it."""

    name = "pinned"

    def __init__(self, device_module: Any, host: HostMemory) -> None:
        self._device_module = device_module
        self._host = host
        self._kept_by_last_clear = 0

    def usage(self) -> Usage:
        statistics = self._device_module.host_memory_stats()
        owned = statistics.get("allocated_bytes.current", 0)
        # Before 2.13, torch goes on counting freed blocks as active. Only a clear then tells what is in use.
        counts_frees = torch.__version__ >= "2.13"  # compares as a version
        live = min(statistics.get("active_bytes.current", owned) if counts_frees else self._kept_by_last_clear, owned)
        return Usage(live, owned - live, owned - live)

    def headroom(self) -> Headroom:
        return self._host.headroom()

    def clear(self) -> None:
        # Older releases of torch have only the private name.
        (getattr(torch.accelerator, "empty_host_cache", None) or torch._C._host_emptyCache)()
        self._kept_by_last_clear = self._device_module.host_memory_stats().get("allocated_bytes.current", 0)


_MALLINFO_FIELDS = "arena ordblks smblks hblks hblkhd usmblks fsmblks uordblks fordblks keepcost"


class _Mallinfo(ctypes.Structure):
    _fields_ = tuple((name, ctypes.c_size_t) for name in _MALLINFO_FIELDS.split())


class HostHeap(Allocator):
    """glibc's malloc, from which CPU tensors come."""

    name = "heap"

    def __init__(self, glibc: ctypes.CDLL, host: HostMemory) -> None:
        self._glibc = glibc
        self._host = host
        self._overhead_when_clear: int | None = None

    def usage(self) -> Usage:
        live, free = self._live_and_free()
        if self._overhead_when_clear is not None:
            # malloc goes on counting pages as free after it has returned them. What it still holds shows
            # in how far resident memory exceeds live memory, compared with just after the last clear.
            free = min(free, max(anonymous_bytes() - live - self._overhead_when_clear, 0))
        return Usage(live, free, free)

    def headroom(self) -> Headroom:
        return self._host.headroom()

    def clear(self) -> None:
        self._glibc.malloc_trim(0)
        self._overhead_when_clear = anonymous_bytes() - self._live_and_free()[0]

    def _live_and_free(self) -> tuple[int, int]:
        if not hasattr(self._glibc, "mallinfo2"):
            # Before glibc 2.33 the counters wrap at 4 GiB. Any resident byte may then be free, until a clear tells.
            return 0, anonymous_bytes()
        info = self._glibc.mallinfo2()
        return info.uordblks + info.hblkhd, info.fordblks


def _glibc_in_use() -> ctypes.CDLL | None:
    """None on another C library, or when a preloaded allocator such as jemalloc has replaced malloc."""
    try:
        glibc, process = ctypes.CDLL("libc.so.6"), ctypes.CDLL(None)
    except (OSError, TypeError):
        return None
    addresses = {ctypes.cast(library.malloc, ctypes.c_void_p).value for library in (glibc, process)}
    if len(addresses) > 1 or not hasattr(glibc, "malloc_trim"):
        return None
    if hasattr(glibc, "mallinfo2"):
        glibc.mallinfo2.restype = _Mallinfo
    return glibc


@functools.cache
def present() -> tuple[Allocator, ...]:
    """This process's allocators. The first is the one that the model's tensors come from."""
    accelerator, host = get_accelerator(), HostMemory()
    found: list[Allocator] = []
    if accelerator.device_name() != "cpu":
        device_module = getattr(torch, accelerator.device_name(), None)
        found.append(DeviceCache(accelerator, device_module))
        if hasattr(device_module, "host_memory_stats"):
            found.append(PinnedCache(device_module, host))
    if (glibc := _glibc_in_use()) is not None:
        found.append(HostHeap(glibc, host))
    return tuple(found)


def figures(allocators: tuple[Allocator, ...]) -> dict[str, int]:
    """Live, cached and process memory right now, by the names that statistics, monitors and files all use."""
    found = {"process_bytes": resident_bytes()}
    for allocator in allocators:
        usage = allocator.usage()
        found[f"{allocator.name}_live_bytes"] = usage.live
        found[f"{allocator.name}_cached_bytes"] = usage.cached
    return found
