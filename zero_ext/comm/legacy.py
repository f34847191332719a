"""The gloo groups that the pipeline uses until it has moved to ``comm.group``."""

import os
import socket
import weakref
import zlib
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist

from zero_ext.comm.backend import accelerator_device, job_timeout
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
