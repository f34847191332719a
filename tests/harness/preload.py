"""Imported once by the fork server, so that a rank starts with every slow import done."""

import contextlib
import gc
import importlib
import logging
import sys
from unittest import mock

import deepspeed
import pytest  # noqa: F401

from zero_ext import compat

SLOW_IMPORTS = (
    "torch._dynamo",
    "torch.profiler",
    "torch.fx.experimental.symbolic_shapes",
    "deepspeed.runtime.zero.muon.muon_optimizer",
    "deepspeed.moe.layer",
    "zero_ext.activation.parts",
    "zero_ext.memory.hook",
    "torch.utils.serialization",
    "encodings.idna",
)
# Of optional libraries, and of some DeepSpeed releases only.
SLOW_IF_PRESENT = (
    "peft",
    "transformers.trainer",
    "transformers.models.llama.modeling_llama",
    "zero_ext.hf.split",
    "hypothesis.strategies",
    "deepspeed.module_inject.auto_ep_config",
    "deepspeed.module_inject.auto_ep_layer",
    "deepspeed.runtime.quantization.config",
)


def waiting_for_each_gather(gather_all):
    """Of the gathers that end a ZeRO-3 step, 0.18 waits only for the last. Gloo may finish them in any order."""
    post = deepspeed.comm.all_gather_into_tensor

    def post_and_wait(*args, **kwargs):
        (work := post(*args, **kwargs)).wait()
        return work

    return mock.patch.object(deepspeed.comm, "all_gather_into_tensor", post_and_wait)(gather_all)


for name in SLOW_IMPORTS:
    importlib.import_module(name)
for name in SLOW_IF_PRESENT:
    with contextlib.suppress(ModuleNotFoundError):
        importlib.import_module(name)
# Without the kernels package, bitsandbytes does not ask the hub for a kernel as it is imported.
kernels, sys.modules["kernels"] = sys.modules.get("kernels"), None
with contextlib.suppress(ModuleNotFoundError):
    importlib.import_module("peft.tuners.lora.bnb")
sys.modules.update(kernels=kernels) if kernels else sys.modules.pop("kernels")
for part in compat.NAMES:  # reads and remembers DeepSpeed's source
    for name in compat.names_of(part) if part not in (compat.OPTIONAL, "trl") else ():
        compat.has(name)

deepspeed.utils.logger.setLevel(logging.ERROR)
if deepspeed.get_accelerator().device_name() == "cpu":
    deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False  # spares a long compile
    # A mock: torch computes in fp16 on any CPU, but DeepSpeed's probe asks for hardware support.
    type(deepspeed.get_accelerator()).is_fp16_supported = lambda self: True
    if deepspeed.__version__.startswith("0.18."):
        # A mock: its activation checkpoints make a device stream that they never use, which fails on CPU.
        type(deepspeed.get_accelerator()).Stream = staticmethod(lambda **_: None)
        Init = deepspeed.zero.Init
        Init._allgather_params_coalesced = waiting_for_each_gather(Init._allgather_params_coalesced)

gc.freeze()  # DeepSpeed collects garbage many times while it builds an engine
