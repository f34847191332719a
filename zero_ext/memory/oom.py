"""Says what is held when memory runs out."""

import re
from collections import Counter
from collections.abc import Iterable

import torch
import torch.distributed as dist

from zero_ext import holdings
from zero_ext.config.sizes import format_bytes
from zero_ext.engine_view import Engine
from zero_ext.errors import ZeroExtError
from zero_ext.memory import allocators, inventory
from zero_ext.memory.host import resident_bytes

# Only the device allocator has an error class. The host allocator, the driver, cuBLAS and NCCL have only words.
_WORDS = re.compile(r"out of memory|can't allocate memory|not enough memory|ALLOC_FAILED|bad_alloc", re.IGNORECASE)
_REPORTED = "_zero_ext_reported"


def is_new_out_of_memory(error: BaseException) -> bool:
    """True once for each such error, however many handlers it passes through."""
    if isinstance(error, ZeroExtError):  # news of a peer's failure, or a wrapper around one already seen
        return False
    is_out_of_memory = isinstance(error, torch.OutOfMemoryError | MemoryError) or (
        isinstance(error, RuntimeError) and _WORDS.search(str(error))
    )
    if not is_out_of_memory or _REPORTED in vars(error):
        return False
    vars(error)[_REPORTED] = True
    return True


def describe(engines: Iterable[Engine]) -> str:
    totals: dict[str, Counter[str]] = {}
    for engine in engines:
        for kind, sizes in inventory.held_bytes(engine).items():
            totals.setdefault(kind.replace("_", " "), Counter()).update(sizes)
    lines = [f"rank {dist.get_rank()} ran out of memory. It holds:"]
    for kind, sizes in totals.items():
        places = ", ".join(f"{format_bytes(size)} on {device}" for device, size in sizes.most_common())
        lines.append(f"  {kind}: {places or 'none'}")
    for title, items in holdings.describe().items():
        lines += [f"  {title}:{'' if items else ' none'}", *(f"    {item}" for item in items)]
    for allocator in allocators.present():
        live, cached, releasable = map(format_bytes, allocator.usage())
        free, total = map(format_bytes, allocator.headroom())
        lines.append(
            f"  {allocator.name} cache: {cached}, of which {releasable} is releasable; "
            f"{live} live; {free} of {total} free"
        )
    lines.append(f"  process: {format_bytes(resident_bytes())} resident")
    return "\n".join(lines)
