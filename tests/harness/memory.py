"""Counts tensor bytes. RSS is too noisy to test with."""

import gc
import time
from typing import NamedTuple

import torch
from torch.multiprocessing.reductions import StorageWeakRef
from torch.profiler import ProfilerActivity, profile

from tests.harness.ranks import device


class Storages:
    """Weak references to storages, which stay alive under views and inside autograd graphs too."""

    def __init__(self, tensors=()):
        self._sizes = []
        for tensor in tensors:
            self.watch(tensor)

    def watch(self, tensor):
        self._sizes.append((StorageWeakRef(tensor.untyped_storage()), tensor.untyped_storage().nbytes()))
        return tensor

    def live_bytes(self):
        return sum({ref: size for ref, size in self._sizes if not ref.expired()}.values())

    def settled_bytes(self, patience=1.0):
        """Live bytes once gloo's threads, which let go shortly after ``wait()`` returns, have had time to."""
        deadline = time.monotonic() + patience
        while self.live_bytes() and time.monotonic() < deadline:
            time.sleep(0.005)
        return self.live_bytes()


class Allocations(NamedTuple):
    peak: int
    left: int


def allocations(action):
    """The peak of the bytes that ``action`` allocates, and what it leaves, with the garbage collector off."""
    gc.collect()
    gc.disable()
    try:
        return _on_cpu(action) if device().type == "cpu" else _on_accelerator(action)
    finally:
        gc.enable()


def _on_accelerator(action):
    module, own = torch.get_device_module(device()), device()

    def settled():
        module.synchronize(own)
        time.sleep(0.02)  # a backend's threads let go of a collective's tensors only when they next get to run
        return module.memory_allocated(own)

    before = settled()
    module.reset_peak_memory_stats(own)
    action()
    left = settled() - before
    return Allocations(module.max_memory_allocated(own) - before, left)


def _on_cpu(action):
    with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as profiler:
        action()
    events = [event for event in profiler.profiler.kineto_results.events() if event.name() == "[memory]"]
    live = peak = 0
    for event in sorted(events, key=lambda event: event.start_ns()):
        live += event.nbytes()
        peak = max(peak, live)
    return Allocations(peak, live)
