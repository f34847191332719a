"""Imported once by the fork server, so that a rank starts with every slow import done."""

import gc
import importlib
import importlib.util
import logging

import deepspeed
import pytest  # noqa: F401

SLOW_IMPORTS = (
    "torch._dynamo",
    "torch.profiler",
    "torch.fx.experimental.symbolic_shapes",
    "deepspeed.runtime.zero.muon.muon_optimizer",
    "deepspeed.moe.layer",
    "zero_ext.activation.parts",
)
for name in SLOW_IMPORTS:
    importlib.import_module(name)
if importlib.util.find_spec("peft"):  # which imports most of Transformers
    importlib.import_module("peft")

deepspeed.utils.logger.setLevel(logging.ERROR)
if deepspeed.get_accelerator().device_name() == "cpu":
    deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False  # spares a long compile
    # A mock: torch computes in fp16 on any CPU, but DeepSpeed's probe asks for hardware support.
    type(deepspeed.get_accelerator()).is_fp16_supported = lambda self: True
    if deepspeed.__version__.startswith("0.18."):
        # A mock: its activation checkpoints make a device stream that they never use, which fails on CPU.
        type(deepspeed.get_accelerator()).Stream = staticmethod(lambda **_: None)

gc.freeze()  # DeepSpeed collects garbage many times while it builds an engine
