"""Imported once by the fork server, so that a rank starts with every slow import done."""

import contextlib
import gc
import importlib
import sys

import pytest  # noqa: F401

import tests.harness.cpu_ranks  # noqa: F401
from zero_ext import compat, patching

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
    "zero_ext.hf.replay.build",
    "hypothesis.strategies",
    "deepspeed.module_inject.auto_ep_config",
    "deepspeed.module_inject.auto_ep_layer",
    "deepspeed.runtime.quantization.config",
)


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

# Searching a package for DeepSpeed's names makes each rank copy its pages. Of those loaded, only these have any.
USERS_OF_DEEPSPEED = {"deepspeed", "transformers", "peft", "accelerate", "trl", "tests", "__main__", "__mp_main__"}
patching._NEVER_REBOUND |= {name.partition(".")[0] for name in sys.modules} - USERS_OF_DEEPSPEED
gc.freeze()  # DeepSpeed collects garbage many times while it builds an engine
