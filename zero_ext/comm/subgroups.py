"""DeepSpeed's process groups get the job's time-out, and each pipeline takes over those of the one before it.

Every group has its own threads, sockets and, under NCCL, device memory. Destroying those of a dead engine would need
all ranks at once, but ranks collect garbage at different times, and a module can outlive its engine.
"""

import contextlib
import functools
import weakref
from collections import Counter
from collections.abc import Callable, Iterable
from typing import Any

import torch.distributed as dist
from deepspeed.comm.torch import TorchBackend
from deepspeed.runtime.pipe.module import PipelineModule

from zero_ext.comm.backend import group_timeout, job_timeout, process_groups
from zero_ext.comm.job import world
from zero_ext.patching import Patches, overridden

# For each default group. A pipeline has several groups of the same ranks, whose traffic must not mix: hence the number.
_made: weakref.WeakKeyDictionary[Any, dict[tuple[tuple[int, ...], int], Any]] = weakref.WeakKeyDictionary()


def manage(patches: Patches) -> None:
    """All ranks must call this between the same two constructions of a group."""
    patches.wrap(TorchBackend, "new_group", _with_job_timeout)
    patches.wrap(PipelineModule, "__init__", _with_earlier_groups)


def extend_default_timeouts() -> None:
    """For the groups that were made before the plugin started, such as those of a script's pipeline module."""
    defaults = {dist.default_pg_timeout, dist.constants.default_pg_nccl_timeout} - {job_timeout()}
    for group in process_groups():
        if group_timeout(group) in defaults:
            with contextlib.suppress(RuntimeError):  # some vendors' backends cannot change it
                group.set_timeout(job_timeout())


def _with_job_timeout(stock: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    with overridden(dist, new_group=functools.partial(dist.new_group, timeout=job_timeout())):
        return stock(*args, **kwargs)


def _with_earlier_groups(stock: Callable[..., None], /, *args: Any, **kwargs: Any) -> None:
    if not dist.is_initialized():
        return stock(*args, **kwargs)
    made, new_group, asked = _made.setdefault(dist.group.WORLD, {}), TorchBackend.new_group, Counter[tuple[int, ...]]()
    # Only its members can tell that the script has destroyed a group.
    destroyed = {group for group in made.values() if isinstance(group, dist.ProcessGroup)} - set(process_groups())
    if made and world("the construction of a pipeline module").max(len(destroyed))[0]:
        made.clear()

    def earlier_or_new(backend: TorchBackend, ranks: Iterable[int]) -> Any:
        asked[members := tuple(ranks or range(dist.get_world_size()))] += 1
        if (key := (members, asked[members])) not in made:
            made[key] = new_group(backend, list(members))
        return made[key]

    with overridden(TorchBackend, new_group=earlier_or_new):
        stock(*args, **kwargs)
