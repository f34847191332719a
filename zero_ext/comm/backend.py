"""The device and the time-outs of the job's own process groups."""

import functools
import os
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from deepspeed.accelerator import get_accelerator


def accelerator_device() -> torch.device:
    return torch.device(get_accelerator().current_device_name())


def select_device(args: Any) -> None:
    """What DeepSpeed's engine does as it starts, for the work that comes before it. ``args`` is ``initialize``'s."""
    local_rank = os.getenv("LOCAL_RANK") or os.getenv("OMPI_COMM_WORLD_LOCAL_RANK") or -1
    if (index := getattr(args, "device_rank", int(local_rank))) >= 0:
        get_accelerator().set_device(index)


def process_groups() -> list[Any]:
    return list(dist.distributed_c10d._world.pg_map)


def group_timeout(process_group: Any) -> timedelta:
    options = getattr(process_group._get_backend(process_group._device_types[0]), "options", None)
    return getattr(options, "_timeout", dist.default_pg_timeout)


def job_timeout() -> timedelta:
    """The time-out of the default group. Torch gives a new group its own default in place of this."""
    return group_timeout(dist.group.WORLD)


@functools.cache
def wait_seconds() -> float:
    """``job_timeout`` for the waits of every step. Whoever makes or changes the default group clears the cache."""
    return job_timeout().total_seconds()


def set_job_timeout(seconds: float) -> None:
    """Give the side channel, and every process group that now exists, this time-out."""
    for group in process_groups():
        group.set_timeout(timedelta(seconds=seconds))
    wait_seconds.cache_clear()


def wait_for_transfer(work: Any, on_host: bool) -> None:
    """Gloo's sends and receives keep the time-out that their group was made with, unless each wait is given one.

    NCCL's follow their group's, and to give them one would make the host wait for the device.
    """
    if on_host:
        work.wait(timedelta(seconds=wait_seconds()))
    else:
        work.wait()
