"""Notices writes by checksum. Version counters miss the usual kind, which goes through ``.data``."""

import functools
from collections.abc import Iterable, Sequence

import torch

from zero_ext.gather import buckets
from zero_ext.gather.holds import Hold

_LANES = 61  # a prime, so that rows which change places land in other lanes
_WORD = 8


def checksum(flat: torch.Tensor) -> torch.Tensor:
    """One integer, on the tensor's device, that depends on its bits and on their order."""
    raw = flat.view(torch.uint8)
    weights = _weights(flat.device)
    split = 0 if raw.storage_offset() % _WORD else len(raw) - len(raw) % (_LANES * _WORD)
    rest = raw[split:].long()
    if len(rest) > len(weights):  # a view that starts in the middle of a word
        return checksum(flat.clone())
    if split:
        lanes = raw[:split].view(torch.int64).view(-1, _LANES).sum(0)
        # Weighing bytes, not words, keeps changes to the words' top bits from cancelling out.
        rest = torch.cat([lanes.view(torch.uint8), rest])
    return (rest * weights[: len(rest)]).sum()


@functools.cache
def _weights(device: torch.device) -> torch.Tensor:
    with torch.inference_mode(False):
        generator = torch.Generator().manual_seed(0)
        return torch.randint(2**40, (2 * _LANES * _WORD,), generator=generator, device="cpu").to(device)


class Tripwire:
    """Watches the working copies of some parameters. Small ones share a checksum."""

    def __init__(self, holds: Sequence[Hold], scratch_limit: int) -> None:
        self._limit = scratch_limit
        self._sums: dict[tuple[Hold, ...], torch.Tensor] = {}
        self._tripped = False
        self.watch(holds)

    def watch(self, holds: Sequence[Hold]) -> None:
        for bucket in buckets.buckets_of([hold.flat for hold in holds], self._limit):
            members = tuple(holds[index] for index in bucket)
            self._sums[members] = _joint_checksum(members)

    def skip(self, holds: Iterable[Hold], forgive: bool) -> list[Hold]:
        """Stop watching ``holds``. Returns those that were watched."""
        wanted = set(holds)
        affected = [members for members in self._sums if not wanted.isdisjoint(members)]
        changed = self._changed(affected)
        self._tripped |= changed and not forgive
        watched = [hold for members in affected for hold in members]
        self.watch([hold for hold in watched if hold not in wanted])
        return [hold for hold in watched if hold in wanted]

    def finish(self) -> bool:
        """Whether anything was written while it was watched."""
        return self._changed(list(self._sums)) or self._tripped

    def _changed(self, affected: list[tuple[Hold, ...]]) -> bool:
        before = [self._sums.pop(members) for members in affected]
        now = [_joint_checksum(members) for members in affected]
        return bool(affected) and not torch.equal(torch.stack(before), torch.stack(now))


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


def _joint_checksum(holds: tuple[Hold, ...]) -> torch.Tensor:
    return checksum(holds[0].flat if len(holds) == 1 else torch.cat([hold.flat for hold in holds]))
