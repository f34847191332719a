"""Finds the largest of each of a few integers over all ranks, without making a step wait for its peers.

A rank posts its numbers at the end of one step and reads the result at the end of the next. The
buffer is made once and is not torch's, so a step allocates no tensor for it.
"""

import array
import atexit
import contextlib
import weakref
from collections.abc import Mapping, Sequence
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from zero_ext import comm

ABSENT = -1

_ballots: "weakref.WeakSet[Ballot]" = weakref.WeakSet()


class Ballot:
    """Making one is collective. After that, all ranks must post and read at the same steps."""

    def __init__(self, names: Sequence[str]) -> None:
        self._names = names
        self._numbers = array.array("q", [ABSENT] * len(names))
        self._on_host = torch.frombuffer(self._numbers, dtype=torch.int64)
        self._channel = comm.channel("memory") if dist.get_world_size() > 1 else None
        self._sent = self._on_host.to(self._channel.device) if self._channel else self._on_host
        self._work: Any = None
        self.posted = False
        _ballots.add(self)

    def post(self, numbers: Mapping[str, int]) -> None:
        for index, name in enumerate(self._names):
            self._numbers[index] = numbers.get(name, ABSENT)
        if self._channel:
            if not self._channel.on_host:
                self._sent.copy_(self._on_host)
            self._work = dist.all_reduce(self._sent, dist.ReduceOp.MAX, self._channel.group, async_op=True)
            # Torch's profiler writes to freed memory when a collective ends after the profile that saw it start.
            if torch.autograd._profiler_enabled():
                self._work.wait()
        self.posted = True

    def read(self) -> dict[str, int]:
        """The largest number under each name that any rank posted."""
        self.posted = False
        if self._channel:
            work, self._work = self._work, None
            work.wait()
            if not self._channel.on_host:
                self._on_host.copy_(self._sent)
        return {name: number for name, number in zip(self._names, self._numbers, strict=True) if number != ABSENT}

    def settle(self) -> None:
        if self._work is not None and self._channel and self._channel.on_host:
            with contextlib.suppress(RuntimeError):  # a peer is gone, and nobody needs the result
                self._work.wait(timedelta(seconds=5))


@atexit.register
def _settle_all() -> None:
    """The last step's vote is never read. gloo's thread must not finish it while Python shuts down."""
    for ballot in list(_ballots):
        ballot.settle()
