"""Finds the largest of each of a few integers over all ranks, without making a step wait for its peers.

A rank posts its numbers at the end of one step and reads the result at the end of the next.
"""

from collections.abc import Mapping, Sequence

from zero_ext import comm

_ABSENT = -1


class BackgroundVote:
    """All ranks must post and read at the same steps."""

    def __init__(self, names: Sequence[str], purpose: str) -> None:
        self._names = names
        self._group = comm.world(purpose)
        self._pending: comm.PendingMax | None = None

    def post(self, numbers: Mapping[str, int]) -> None:
        self._pending = self._group.start_max(*(numbers.get(name, _ABSENT) for name in self._names))

    def read(self) -> dict[str, int] | None:
        """The largest number under each name that any rank posted, or None if nothing is posted."""
        pending, self._pending = self._pending, None
        if pending is None:
            return None
        return {name: number for name, number in zip(self._names, pending.result(), strict=True) if number != _ABSENT}
