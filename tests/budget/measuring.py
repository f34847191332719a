"""A rank's peak of tensor bytes, as the allocator saw it."""

import gc

from benchmarks.meters import allocator_peak, live_tensor_bytes


class PeakMeter:
    """Counts all that was made after it."""

    def __init__(self):
        gc.freeze()  # so that a census has few objects to go through
        self._before = live_tensor_bytes()

    def peak_of(self, action):
        return live_tensor_bytes() - self._before + allocator_peak(action)
