"""A rank's peak of tensor bytes, as the allocator saw it."""

import gc

from benchmarks.meters import allocator_peak, live_tensor_bytes, storage_peak


class PeakMeter:
    """Counts all that was made after it."""

    def __init__(self, with_collectives=False):
        """The profiler also sees the scratch space of kernels, but misses what gloo frees after a collective."""
        self._peak_of = storage_peak if with_collectives else allocator_peak
        gc.freeze()  # so that a census has few objects to go through
        self._before = live_tensor_bytes()

    def peak_of(self, action):
        return live_tensor_bytes() - self._before + self._peak_of(action)
