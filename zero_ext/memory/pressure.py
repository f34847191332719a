"""When a cache is worth clearing, and when clearing has stopped helping. No communication happens here."""

from zero_ext.memory.allocators import Allocator

LOW_SHARE = 0.1
"""Free memory is low below this share of the total."""
WORTHWHILE_BYTES = 32 * 2**20
WORTHWHILE_SHARE = 0.1
"""A clear must give back at least that many bytes, and this share of what is free."""

FUTILE_CLEARS = 3
LONGEST_PAUSE = 1024


class Gauge:
    """Reads the pressure on one allocator of this rank."""

    def __init__(self, allocator: Allocator) -> None:
        self.allocator = allocator
        self._retries = allocator.retries()

    def under_pressure(self) -> bool:
        before, self._retries = self._retries, self.allocator.retries()
        if self._retries > before:
            return True
        free, total = self.allocator.headroom()
        if free >= LOW_SHARE * total:
            return False
        return self.allocator.usage().releasable >= max(WORTHWHILE_BYTES, WORTHWHILE_SHARE * free)


class BackOff:
    """Spaces out clears that do not end the pressure. Every rank feeds it the same votes, so all agree."""

    def __init__(self) -> None:
        self._clears_in_a_row = 0
        self._resume_at = 0

    @property
    def backing_off(self) -> bool:
        return self._clears_in_a_row >= FUTILE_CLEARS

    def paused(self, step: int) -> bool:
        return step < self._resume_at

    def calm(self) -> None:
        self._clears_in_a_row = 0

    def cleared(self, step: int) -> None:
        # A cache looks calm just after a clear. Only a step's work shows whether the clear helped.
        self._clears_in_a_row += 1
        doublings = min(self._clears_in_a_row - FUTILE_CLEARS, LONGEST_PAUSE.bit_length())
        self._resume_at = step + (min(4 << doublings, LONGEST_PAUSE) if self.backing_off else 1)
