"""A side channel for the few integers that ranks must agree on.

Reading a vote or a shape from a device tensor makes the host wait for the device, so this traffic
goes over gloo from host memory. Where gloo cannot connect, it falls back to the job's own backend.
"""

import os
import socket
import weakref
import zlib
from dataclasses import dataclass
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from deepspeed.accelerator import get_accelerator

from zero_ext.errors import warn


@dataclass(frozen=True)
class Channel:
    """A process group, and the device on which its tensors must live."""

    group: Any
    device: torch.device

    @property
    def on_host(self) -> bool:
        return self.device.type == "cpu"

    def split(self, rank_lists: list[list[int]]) -> "Channel":
        """This rank's share of the channel, cut into groups. Collective over all ranks."""
        backend = "gloo" if self.on_host else None
        group, _ = dist.new_subgroups_by_enumeration(rank_lists, timeout=job_timeout(), backend=backend)
        return Channel(group, self.device)


_channels: "weakref.WeakKeyDictionary[Any, dict[str, Channel]]" = weakref.WeakKeyDictionary()
_timeouts: "weakref.WeakKeyDictionary[Any, timedelta]" = weakref.WeakKeyDictionary()


def accelerator_device() -> torch.device:
    return torch.device(get_accelerator().current_device_name())


def job_timeout() -> timedelta:
    """The time-out of the default group. Torch gives a new group its own default in place of this."""
    world: Any = dist.group.WORLD
    if world not in _timeouts:  # every wait for a transfer asks
        options = getattr(world._get_backend(accelerator_device()), "options", None)
        _timeouts[world] = getattr(options, "_timeout", dist.default_pg_timeout)
    return _timeouts[world]


def set_job_timeout(seconds: float) -> None:
    """Give every process group that now exists this time-out."""
    for group in list(dist.distributed_c10d._world.pg_map):
        group.set_timeout(timedelta(seconds=seconds))
    _timeouts.clear()


def wait_for_transfer(work: Any, on_host: bool) -> None:
    """Gloo's sends and receives keep the time-out that their group was made with, unless each wait is given one.

    NCCL's follow their group's, and to give them one would make the host wait for the device.
    """
    if on_host:
        work.wait(job_timeout())
    else:
        work.wait()


def channel(purpose: str) -> Channel:
    """The job's channel for ``purpose``. The first call for a purpose is collective over all ranks."""
    known = _channels.setdefault(dist.group.WORLD, {})
    if purpose not in known:
        known[purpose] = _connect()
    return known[purpose]


def nodes_of_ranks(side: Channel) -> list[int]:
    """For each rank of the job, a number that it shares with the other ranks of its node. Collective."""
    # Containers on several machines can have one host name, so the launcher's number counts too.
    name = f"{socket.gethostname()} {os.getenv('CROSS_RANK') or os.getenv('GROUP_RANK')}"
    nodes = torch.zeros(dist.get_world_size(), dtype=torch.int64, device=side.device)
    nodes[dist.get_rank()] = zlib.crc32(name.encode())
    dist.all_reduce(nodes, group=side.group)
    return nodes.tolist()


def _connect() -> Channel:
    device = accelerator_device()
    group, problem = None, "it failed on another rank"
    try:
        group = dist.new_group(backend="gloo", timeout=job_timeout())
    except RuntimeError as error:
        if device.type == "cpu":
            raise
        problem = str(error)
    if device.type != "cpu":
        connected = torch.tensor(int(group is not None), device=device)
        dist.all_reduce(connected, dist.ReduceOp.MIN)
        if not connected.item():
            warn(
                f"gloo cannot connect the ranks ({problem}). Shapes and votes go through {dist.get_backend()}, "
                "which makes the host wait for the device. Set GLOO_SOCKET_IFNAME to an interface that all nodes share."
            )
            return Channel(dist.new_group(timeout=job_timeout()), device)
    return Channel(group, torch.device("cpu"))
