"""A rank's tensor bytes as the allocator saw them."""

import gc
import itertools

import torch
from torch.profiler import ProfilerActivity, profile


def live_bytes():
    gc.collect()
    tensors = [item for item in gc.get_objects() if issubclass(type(item), torch.Tensor)]
    with torch._C.DisableTorchFunction():
        tensors = [tensor for tensor in tensors if not tensor.is_meta]
        tensors += [tensor.grad for tensor in tensors if tensor.is_leaf and tensor.grad is not None]
        return sum({t.untyped_storage().data_ptr(): t.untyped_storage().nbytes() for t in tensors}.values())


def peak_of(action, baseline):
    """With everything that was alive before, less ``baseline``."""
    before = live_bytes() - baseline
    with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as profiler:
        action()
    events = [event for event in profiler.profiler.kineto_results.events() if event.name() == "[memory]"]
    events.sort(key=lambda event: event.start_ns())
    return max(itertools.accumulate((event.nbytes() for event in events), initial=before))
