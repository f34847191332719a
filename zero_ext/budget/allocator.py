"""The real peak of a piece of work, from the statistics of the device's allocator."""

from typing import Any

import torch
from deepspeed.accelerator import get_accelerator


def has_statistics(device: torch.device) -> bool:
    """Some accelerators have none, and the CPU's reports the whole process, which grows by pages."""
    before = _bytes("current")
    sample = torch.empty(1536, dtype=torch.uint8, device=device)
    return sample.nbytes <= _bytes("current") - before < 4096


class AllocatorPeak:
    """How far memory rises from here on. A rise of up to ``room`` bytes may be reported as 0.

    The allocator has one high-water mark, which the script may want too. It is reset only if it would hide more.
    """

    def __init__(self, room: float) -> None:
        self._before = _bytes("current")
        if _bytes("peak") - self._before > room:
            get_accelerator().reset_peak_memory_stats()
        self._mark = _bytes("peak")

    @property
    def peak(self) -> int:
        mark = _bytes("peak")
        return mark - self._before if mark > self._mark else 0


def _bytes(moment: str) -> int:
    """Not the ``active`` bytes, which depend on timing: they count freed blocks that wait for a stream, such as NCCL's.

    The allocator takes those back before it runs out of memory.
    """
    statistics: Any = get_accelerator().memory_stats() or {}
    return statistics.get(f"allocated_bytes.all.{moment}", 0)
