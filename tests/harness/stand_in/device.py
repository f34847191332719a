"""Importing this makes the stand-in torch's and DeepSpeed's accelerator. It cannot be undone."""

import contextlib
import functools
import importlib.util
import os
import time
import types

import torch
import torch.distributed as dist
from torch.utils._pytree import tree_map_only

from tests.harness.stand_in import library

CAPACITY = 2**34

torch.ops.load_library(library())
ops, generator = torch.ops.stand_in, torch.Generator()
ops.use(generator)


def _nothing(*_, **__):
    return None


def _index(device=None):
    index = device if device is None or isinstance(device, int) else torch.device(device).index
    return ops.current() if index is None else index


@contextlib.contextmanager
def _selected(device):
    before = ops.current()
    ops.select(_index(device))
    try:
        yield
    finally:
        ops.select(before)


class Stream:
    __init__ = wait_stream = wait_event = synchronize = _nothing

    def record_event(self, event=None):
        return Event()


class Event:
    __init__ = wait = synchronize = _nothing
    at = 0.0

    def record(self, stream=None):
        self.at = time.perf_counter()

    def query(self):
        return True

    def elapsed_time(self, end):
        return 1000 * (end.at - self.at)


def _live(device=None):
    return ops.live(_index(device))


def _peak(device=None):
    return ops.peak(_index(device))


def _reserved(device=None):
    """As with a cache that never fragments: the most that was live since it was last emptied."""
    return ops.reserved(_index(device))


def _reset_peak(device=None):
    ops.reset_peak(_index(device))


def _statistics(device=None):
    """With CUDA's keys. A kernel's own workspace is not counted."""
    figures = {"current": _live(device), "peak": _peak(device)}
    kinds = ("allocated", "active", "requested")
    used = {f"{kind}_bytes.all.{when}": figure for kind in kinds for when, figure in figures.items()}
    return used | {f"reserved_bytes.all.{when}": _reserved(device) for when in figures}


# Both torch's module for a device and DeepSpeed's accelerator have these.
SHARED = {
    **dict.fromkeys(("memory_reserved", "memory_cached", "max_memory_reserved", "max_memory_cached"), _reserved),
    **dict.fromkeys(("reset_peak_memory_stats", "reset_max_memory_allocated", "reset_max_memory_cached"), _reset_peak),
    **dict.fromkeys(("manual_seed", "manual_seed_all"), generator.manual_seed),
    **dict.fromkeys(("is_available", "is_bf16_supported", "is_fp16_supported"), lambda: True),
    **dict.fromkeys(("current_stream", "default_stream"), lambda device=None: Stream()),
    "memory_allocated": _live,
    "max_memory_allocated": _peak,
    "memory_stats": _statistics,
    "empty_cache": lambda: ops.empty_cache(_index()),
    "synchronize": _nothing,
    "current_device": _index,
    "set_device": lambda device: ops.select(_index(device)),
    "_initialized": True,  # or torch's checkpoint would not replay this generator
    "get_rng_state": lambda device=None: generator.get_state(),
    "set_rng_state": lambda state, device=None: generator.set_state(state),
    "Stream": Stream,
    "Event": Event,
}


def _dropout(values, p, train):
    mask = torch.empty_like(values, dtype=torch.bool).bernoulli_(1 - p)
    return values * mask / (1 - p), mask


def _histogram(values, *args, **kwargs):
    """Unlike the CPU's, CUDA's takes integers."""
    return torch.histc(ops.host(values).double(), *args, **kwargs).to(values)


def _may_assign_data(one, other):
    """As between the CPU and CUDA."""
    with torch._C.DisableTorchFunction():
        return {one.device.type, other.device.type} <= {"cpu", "fake"}


def _give_to_torch():
    module = types.ModuleType("fake")
    vars(module).update(
        SHARED,
        is_initialized=lambda: True,
        _is_in_bad_fork=lambda: False,
        device_count=lambda: 8,
        device=_selected,
        mem_get_info=lambda device=None: (CAPACITY - _reserved(device), CAPACITY),
        get_amp_supported_dtype=lambda: [torch.float16, torch.bfloat16],
    )
    torch.utils.rename_privateuse1_backend("fake")
    torch._register_device_module("fake", module)
    torch.utils.generate_methods_for_privateuse1_backend(for_storage=True)
    torch.Tensor.record_stream = _nothing
    torch._C._accelerator_isAllocatorInitialized = lambda: False
    torch.library.impl("aten::native_dropout", "PrivateUse1")(_dropout)
    torch.library.impl("aten::histc", "PrivateUse1")(_histogram)
    torch.library.impl("aten::_has_compatible_shallow_copy_type", "PrivateUse1")(_may_assign_data)


def _as_nccl_would(stock):
    def on_host(tensor):
        if tensor.device != (mine := torch.device("fake", int(os.environ["LOCAL_RANK"]))):
            raise RuntimeError(f"NCCL would refuse this tensor on {tensor.device}: the rank's device is {mine}")
        if not tensor.is_contiguous():
            raise RuntimeError("NCCL would refuse this tensor: it is not contiguous")
        return ops.host(tensor.detach())

    return lambda group, *args, **kwargs: stock(group, *tree_map_only(torch.Tensor, on_host, args), **kwargs)


def _give_to_gloo():
    group = dist.ProcessGroup
    for name in dir(group):
        if name.lstrip("_").startswith(("all", "broadcast", "reduce", "gather", "scatter", "send", "recv")):
            setattr(group, name, _as_nccl_would(getattr(group, name)))
    backend, barrier = group._get_backend, group.barrier
    group._get_backend = lambda self, device: backend(self, torch.device("cpu"))
    group.barrier = lambda self, opts=None: barrier(self, dist.BarrierOptions())
    dist.distributed_c10d._get_object_coll_device = lambda group=None: torch.device("fake", _index())


def _typed_tensor(kind, *arguments):
    return getattr(torch, kind)(*arguments).to("fake")


def _give_to_deepspeed():
    from deepspeed.accelerator import get_accelerator

    kinds = [f"{kind}Tensor" for kind in ("BFloat16", "Byte", "Double", "Float", "Half", "Int", "Long")]
    functions = {
        **SHARED,
        **{kind: functools.partial(_typed_tensor, kind) for kind in kinds},
        "is_synchronized_device": lambda: False,
        "device_name": lambda index=None: "fake" if index is None else f"fake:{index}",
        "device": lambda index=None: torch.device("fake", index),
        "current_device_name": lambda: f"fake:{_index()}",
        "on_accelerator": lambda tensor: tensor.device.type == "fake",
        "total_memory": lambda device=None: CAPACITY,
        "available_memory": lambda device=None: CAPACITY - _live(device),
    }
    accelerator = get_accelerator()  # changed in place, since DeepSpeed's modules may have kept it
    methods = {name: staticmethod(function) for name, function in functions.items()}
    accelerator.__class__, accelerator._name = type("StandIn", (type(accelerator),), methods), "fake"


def _give_to_trainers():
    """Accelerate then takes the path that it takes on GPUs, where ``TrainingArguments`` selects the device."""
    import peft
    import transformers.training_args
    from accelerate.state import DistributedType, PartialState
    from transformers.integrations import hub_kernels

    def set_device(state):
        state.device = torch.device("fake", state.local_process_index)
        ops.select(state.device.index)

    PartialState._prepare_backend = lambda *_, **__: ("gloo", DistributedType.MULTI_GPU)
    PartialState.set_device = set_device
    transformers.training_args.is_torch_bf16_gpu_available = lambda: True
    peft.peft_model.infer_device = lambda: "cpu"  # safetensors knows only real devices
    if stock := getattr(hub_kernels, "_kernels_kernelize", None):  # the hub has no kernels for this device
        hub_kernels._kernels_kernelize = lambda model, device=None, **kwargs: stock(model, device="cpu", **kwargs)


_give_to_torch()
_give_to_gloo()
_give_to_deepspeed()
if importlib.util.find_spec("peft"):
    _give_to_trainers()
