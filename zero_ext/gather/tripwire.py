"""Notices writes by checksum. Version counters miss the usual kind, which goes through ``.data``."""

import ctypes
import zlib
from collections.abc import Iterable, Sequence
from typing import Any

import torch

from zero_ext.gather import buckets
from zero_ext.gather.holds import Hold

_DEVICE_LANES = 31  # a prime, so that rows which change places land in other lanes
_HOST_LANES = 16 * _DEVICE_LANES  # whole vectors
_WORD = 8
_FOLD_FROM_BYTES = 2**16  # on the host, a smaller tensor is quicker to read than to fold


def checksum(flat: torch.Tensor) -> int:
    """Depends on a contiguous tensor's bits and on their order."""
    parts = [flat] if flat.is_cpu and flat.nbytes < _FOLD_FROM_BYTES else [part.cpu() for part in _folded(flat)]
    return zlib.crc32(b"".join([ctypes.string_at(part.data_ptr(), part.nbytes) for part in parts]))


def _folded(flat: torch.Tensor) -> list[torch.Tensor]:
    """As bytes: the sums of the words in each lane, and what is left over. One pass, at the speed of memory."""
    raw = flat.view(torch.uint8)
    if raw.storage_offset() % _WORD:
        raw = raw.clone()
    lanes = _HOST_LANES if flat.is_cpu else _DEVICE_LANES
    split = raw.numel() - raw.numel() % (lanes * _WORD)
    if not split:
        return [raw]
    return [raw[:split].view(torch.int64).view(-1, lanes).sum(0).view(torch.uint8), raw[split:]]


class Tripwire:
    """Watches the working copies of some parameters. Small ones share a digest."""

    def __init__(self, holds: Sequence[Hold], scratch_limit: int) -> None:
        self._limit = scratch_limit
        self._digests: dict[tuple[Hold, ...], Any] = {}
        self._tripped = False
        self.watch(holds)

    def watch(self, holds: Sequence[Hold]) -> None:
        for bucket in buckets.buckets_of([hold.flat for hold in holds], self._limit):
            members = tuple(holds[index] for index in bucket)
            self._digests[members] = _digest(members)

    def skip(self, holds: Iterable[Hold], forgive: bool) -> list[Hold]:
        """Stop watching ``holds``. Returns those that were watched."""
        wanted = set(holds)
        affected = [members for members in self._digests if not wanted.isdisjoint(members)]
        changed = self._changed(affected)
        self._tripped |= changed and not forgive
        watched = [hold for members in affected for hold in members]
        self.watch([hold for hold in watched if hold not in wanted])
        return [hold for hold in watched if hold in wanted]

    def finish(self) -> bool:
        """Whether anything was written while it was watched."""
        return self._changed(list(self._digests)) or self._tripped

    def _changed(self, affected: list[tuple[Hold, ...]]) -> bool:
        # Adding up first makes the host wait for a device only once.
        return bool(sum(_differ(self._digests.pop(members), _digest(members)) for members in affected))


class Pause:
    """From now until ``end``, no open block takes a change to ``holds`` for an undeclared write.

    ``forgive`` extends that to changes that were already made.
    """

    def __init__(self, holds: Sequence[Hold], forgive: bool = False) -> None:
        tripwires = {block.tripwire for hold in holds for block in hold.blocks}
        self._paused = [(tripwire, tripwire.skip(holds, forgive)) for tripwire in tripwires if tripwire is not None]

    def end(self) -> None:
        for tripwire, holds in self._paused:
            tripwire.watch(holds)


def _digest(holds: tuple[Hold, ...]) -> int | torch.Tensor:
    """On a device it stays there, so that the host need not wait."""
    flat = holds[0].flat if len(holds) == 1 else torch.cat([hold.flat for hold in holds])
    return checksum(flat) if flat.is_cpu else torch.cat(_folded(flat))


def _differ(before: Any, now: Any) -> Any:
    return before != now if isinstance(before, int) else (before != now).any()
