"""Finds out that some ranks skip a call which all must make, and tells them from ranks that are only slow."""

import contextlib
import math
from collections.abc import Sequence

import torch.distributed as dist

from zero_ext.comm.backend import wait_seconds
from zero_ext.comm.groups import CommError, Group
from zero_ext.comm.links import Link, Transport
from zero_ext.comm.slow_ranks import LOOK_SECONDS, Entry, Watchdog

_PATIENCE_SECONDS = 2.5 * LOOK_SECONDS


class RollCall(Group):
    """A barrier that gives up when no rank can go on: each one waits, and some wait in another place."""

    def __init__(self, call: str, transport: Transport, watchdog: Watchdog, store: dist.Store) -> None:
        super().__init__(range(dist.get_world_size()), dist.get_rank(), call, transport, watchdog.waits)
        self._name = f"roll call/{call}"
        self._watchdog, self._store = watchdog, store

    def take(self) -> None:
        # The ranks that skipped a call did not count it. The next one is numbered past all that it left unread.
        if self._store.check([self._name]):  # it writes nothing, as the store may be a file on a full disk
            self._count = max(self._count, int(self._store.get(self._name)))
        try:
            self.max()
        except CommError:
            with contextlib.suppress(RuntimeError):  # the store may have died with its rank
                self._store.set(self._name, str(self._count))
            raise

    def _receive(self, link: Link, peer: int, timeout: float | None) -> bytes:
        earlier: Sequence[Entry | None] = [None]
        for _ in range(math.ceil(wait_seconds() / _PATIENCE_SECONDS)):
            try:
                return link.receive(_PATIENCE_SECONDS)
            except TimeoutError:
                entry = self._watchdog.entries([peer])[0]
            except OSError as error:
                raise self._lost(peer, error, 0) from None
            # A peer that is in this call waits for another, and passes on what it learns.
            elsewhere = entry is not None and not entry.place.startswith(f"{self.purpose} at ")
            later = self._watchdog.entries(self.ranks) if elsewhere else [None]
            if entry is not None and all(map(_stands_still, earlier, later)):
                raise CommError(f"rank {peer} has gone past it, and waits in {entry.place}.")
            earlier = later
        raise self._lost(peer, TimeoutError(), wait_seconds())


def _stands_still(earlier: Entry | None, later: Entry | None) -> bool:
    """An entry that was not written again may be left over from a wait that has ended."""
    return bool(earlier and later and earlier.identity == later.identity and earlier.written != later.written)
