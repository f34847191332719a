"""Carries short messages among the ranks of one process group, and involves no rank outside it.

Messages go from host memory over a gloo connection of their own. So they cannot be mistaken for a
collective that another rank has reached in the body of a block, and the host does not wait for the device.
"""

import contextlib
import threading
from collections.abc import Callable
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from zero_ext.control import accelerator_device
from zero_ext.errors import warn

MESSAGE_BYTES = 256
# Every rank writes to every other, which is quickest for a few ranks. A larger group uses its own all-gather.
MAX_DIRECT_RANKS = 16
CONNECT_TIMEOUT = timedelta(seconds=60)
PATIENCE_SECONDS = 2.0

# Torch 2.13 renamed it.
all_gather_flat = getattr(dist, "all_gather_single", None) or dist.all_gather_into_tensor


class Channel:
    """Making one is collective over ``group``. It keeps no reference to the group, which may be destroyed."""

    def __init__(self, group: dist.ProcessGroup) -> None:
        self._rank, self._size = group.rank(), group.size()
        self._device = accelerator_device()
        self._gloo = self._connect(group) if 1 < self._size <= MAX_DIRECT_RANKS else None
        self._round = 0

    def exchange(self, group: dist.ProcessGroup, message: bytes) -> list[bytes]:
        """Every rank's message, in rank order."""
        return self._post(group, message)()

    def announce(self, group: dist.ProcessGroup, message: bytes) -> None:
        """Take part in an exchange, but wait only briefly: the other ranks may be stuck waiting for this one."""

        def finish(receive: Callable[[], Any]) -> None:
            with contextlib.suppress(RuntimeError):
                receive()

        with contextlib.suppress(RuntimeError):  # the caller has an error of its own to raise
            thread = threading.Thread(target=finish, args=(self._post(group, message),), daemon=True)
            thread.start()
            thread.join(PATIENCE_SECONDS)

    def _post(self, group: dist.ProcessGroup, message: bytes) -> Callable[[], list[bytes]]:
        if self._size == 1:
            return lambda: [message]
        inbox = bytearray(message * self._size)
        slots = torch.frombuffer(inbox, dtype=torch.uint8)
        finish = self._post_to_group(group, slots) if self._gloo is None else self._post_directly(group, slots)

        def receive() -> list[bytes]:
            finish()
            return [bytes(inbox[start : start + MESSAGE_BYTES]) for start in range(0, len(inbox), MESSAGE_BYTES)]

        return receive

    def _post_directly(self, group: dist.ProcessGroup, slots: torch.Tensor) -> Callable[[], Any]:
        gloo: Any = self._gloo
        tag = self._round = (self._round + 1) % 2**30
        rows = slots.view(self._size, -1).unbind()
        peers = [rank for rank in range(self._size) if rank != self._rank]
        works = [gloo.recv([rows[peer]], peer, tag) for peer in peers]
        works += [gloo.send([rows[self._rank]], peer, tag) for peer in peers]
        timeout = self._timeout_of(group)
        return lambda: [work.wait(timeout) for work in works]

    def _post_to_group(self, group: dist.ProcessGroup, slots: torch.Tensor) -> Callable[[], Any]:
        on_device = slots.to(self._device, copy=True)
        work = all_gather_flat(on_device, on_device.view(self._size, -1)[self._rank], group=group, async_op=True)

        def finish() -> None:
            work.wait()
            with torch.inference_mode():  # lets any thread write to a tensor that was made in any mode
                slots.copy_(on_device)

        return finish

    def _timeout_of(self, group: Any) -> timedelta:
        options = getattr(group._get_backend(self._device), "options", None)
        return getattr(options, "_timeout", dist.default_pg_timeout)

    def _connect(self, group: dist.ProcessGroup) -> Any:
        # new_group() would need every rank of the job, or the same history of groups on each member.
        store = dist.PrefixStore("zero_ext/gather", dist.distributed_c10d._get_process_group_store(group))
        self._all_say(group, True)  # from here on nobody is late, so a short time-out means a real fault
        gloo, problem = None, "it failed on another rank"
        try:
            gloo = dist.ProcessGroupGloo(store, self._rank, self._size, CONNECT_TIMEOUT)
        except RuntimeError as error:
            problem = str(error)
        if self._all_say(group, gloo is not None):
            return gloo
        warn(
            f"gloo cannot connect the ranks of a gather ({problem}). Their checks go through {dist.get_backend(group)}"
            ". Set GLOO_SOCKET_IFNAME to an interface that all nodes share."
        )
        return None

    def _all_say(self, group: dist.ProcessGroup, yes: bool) -> bool:
        vote = torch.tensor(int(yes), device=self._device)
        dist.all_reduce(vote, dist.ReduceOp.MIN, group=group)
        return bool(vote.item())
