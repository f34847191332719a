"""A rank's peak of tensor bytes, as the allocator saw it."""

import gc

from benchmarks.meters import Footprint, allocator_peak, live_tensor_bytes


class PeakMeter:
    """Counts all that was made after it."""

    def __init__(self, with_collectives=False):
        """The profiler also sees the scratch space of kernels, but misses what gloo frees after a collective."""
        gc.freeze()  # so that a census has few objects to go through
        self._before, self._footprint = live_tensor_bytes(), Footprint() if with_collectives else None

    def peak_of(self, action):
        if self._footprint:
            return self._footprint.peak_of(action)
        return live_tensor_bytes() - self._before + allocator_peak(action)
