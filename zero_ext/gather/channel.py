"""Carries short messages among the ranks of one process group, and involves no rank outside it.

Where it can, it uses host memory and a connection of its own. Then a message cannot be mistaken for a
collective that another rank has reached in the body of a block, and the host does not wait for the device.
"""

import contextlib
import threading
from collections.abc import Callable
from datetime import timedelta
from typing import Any, Protocol

import torch
import torch.distributed as dist

from zero_ext.comm import accelerator_device
from zero_ext.errors import warn
from zero_ext.gather import local_sockets
from zero_ext.gather.buckets import all_gather_flat

# On a connection of our own every rank writes to every other, which does not scale.
MAX_DIRECT_RANKS = 64
CONNECT_TIMEOUT = timedelta(seconds=60)
PATIENCE_SECONDS = 2.0


class Channel(Protocol):
    """All messages have one length. A channel keeps no reference to its group, which may be destroyed."""

    def exchange(self, group: dist.ProcessGroup, message: bytes) -> list[bytes]:
        """Every rank's message, in rank order."""

    def announce(self, group: dist.ProcessGroup, message: bytes) -> None:
        """Take part in an exchange, but neither raise nor wait long: the others may be stuck waiting for this rank."""


def connect(group: dist.ProcessGroup) -> Channel:
    """The quickest channel that works. Collective over ``group``."""
    if group.size() == 1:
        return _SocketChannel(local_sockets.Mesh({}))
    through_group = _TensorChannel(None)
    if group.size() > MAX_DIRECT_RANKS:
        return through_group

    def everyone(message: bytes) -> list[bytes]:
        return through_group.exchange(group, message)

    if (mesh := local_sockets.connect(group.rank(), everyone)) is not None:
        return _SocketChannel(mesh)
    # new_group() would need every rank of the job, or the same history of groups on each member.
    store = dist.PrefixStore("zero_ext/gather", dist.distributed_c10d._get_process_group_store(group))
    gloo, problem = None, "it failed on another rank"
    try:
        gloo = dist.ProcessGroupGloo(store, group.rank(), group.size(), CONNECT_TIMEOUT)
    except RuntimeError as error:
        problem = str(error)
    if b"n" not in everyone(b"n" if gloo is None else b"y"):
        return _TensorChannel(gloo)
    warn(
        f"gloo cannot connect the ranks of a gather ({problem}). Their checks go through {dist.get_backend(group)}. "
        "Set GLOO_SOCKET_IFNAME to an interface that all nodes share."
    )
    return through_group


class _SocketChannel:
    def __init__(self, mesh: local_sockets.Mesh) -> None:
        self._mesh = mesh
        self._device = accelerator_device()

    def exchange(self, group: dist.ProcessGroup, message: bytes) -> list[bytes]:
        self._mesh.send(message)
        received = self._mesh.receive(len(message), _timeout_of(group, self._device).total_seconds())
        return [received.get(rank, message) for rank in range(group.size())]

    def announce(self, group: dist.ProcessGroup, message: bytes) -> None:
        self._mesh.send(message)
        self._mesh.discard()


class _TensorChannel:
    """Over a gloo connection of its own or, given None, over the group's all-gather."""

    def __init__(self, gloo: Any) -> None:
        self._gloo = gloo
        self._device = accelerator_device()
        self._round = 0

    def exchange(self, group: dist.ProcessGroup, message: bytes) -> list[bytes]:
        inbox = bytearray(message * group.size())
        self._post(group, inbox)()
        return [bytes(inbox[start : start + len(message)]) for start in range(0, len(inbox), len(message))]

    def announce(self, group: dist.ProcessGroup, message: bytes) -> None:
        def quietly(finish: Callable[[], Any]) -> None:
            with contextlib.suppress(RuntimeError):
                finish()

        with contextlib.suppress(RuntimeError):
            finish = self._post(group, bytearray(message * group.size()))
            thread = threading.Thread(target=quietly, args=(finish,), daemon=True)
            thread.start()
            thread.join(PATIENCE_SECONDS)

    def _post(self, group: dist.ProcessGroup, inbox: bytearray) -> Callable[[], Any]:
        rows = torch.frombuffer(inbox, dtype=torch.uint8).view(group.size(), -1)
        return self._post_to_group(group, rows) if self._gloo is None else self._post_to_peers(group, rows)

    def _post_to_peers(self, group: dist.ProcessGroup, rows: torch.Tensor) -> Callable[[], Any]:
        tag = self._round = (self._round + 1) % 2**30
        peers = [rank for rank in range(group.size()) if rank != group.rank()]
        works = [self._gloo.recv([rows[peer]], peer, tag) for peer in peers]
        works += [self._gloo.send([rows[group.rank()]], peer, tag) for peer in peers]
        timeout = _timeout_of(group, self._device)
        return lambda: [work.wait(timeout) for work in works]

    def _post_to_group(self, group: dist.ProcessGroup, rows: torch.Tensor) -> Callable[[], Any]:
        on_device = rows.to(self._device, copy=True)
        work = all_gather_flat(on_device.view(-1), on_device[group.rank()], group=group, async_op=True)

        def finish() -> None:
            work.wait()
            with torch.inference_mode():  # may write to a tensor that was made in any mode
                rows.copy_(on_device)

        return finish


def _timeout_of(group: Any, device: torch.device) -> timedelta:
    options = getattr(group._get_backend(device), "options", None)
    return getattr(options, "_timeout", dist.default_pg_timeout)
