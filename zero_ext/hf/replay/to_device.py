"""Brings a rank's weights to its device, where they never lie in a wider type or, under ZeRO-3, all at once."""

import gc
import re
from collections.abc import Container, Mapping
from typing import Any

import torch
from torch import nn

from zero_ext import quantized
from zero_ext.comm import accelerator_device
from zero_ext.hf import loading
from zero_ext.hf.deferred import Deferred
from zero_ext.hf.pieces import base_of, within
from zero_ext.hf.replay import absent, checks
from zero_ext.pipe.stock import engine_dtype

_CASTABLE = torch.float16, torch.bfloat16, torch.float32, torch.float64


def home_of(parsed: Any, device: torch.device) -> torch.device:
    """Where weights wait for the engine. ZeRO-3 takes them from the host one at a time."""
    return torch.device("cpu") if parsed.zero_optimization_stage == 3 else device


def keep_only(model: nn.Module, mine: Mapping[Any, str], tied: Container[Any], parsed: Any) -> None:
    """Collective. What is ``tied`` across ranks goes to the device in any case, to be broadcast."""
    device, dtype = accelerator_device(), engine_dtype(parsed)
    if device.type != "cpu":
        gc.collect()  # a copy whose modules refer to themselves would keep its scratch buffer
    listed = getattr(parsed, "keep_in_fp32_modules", None)
    in_fp32 = [pattern.replace("*", ".*") for pattern in listed] if isinstance(listed, list | tuple) else []
    groups: dict[tuple[torch.device, torch.dtype | None], list[str]] = {}
    for tensor, name in mine.items():
        home, cast = device, None
        if isinstance(tensor, nn.Parameter) and not quantized.is_packed(tensor):
            if tensor.dtype in _CASTABLE and not any(re.search(pattern, name) for pattern in in_fp32):
                cast = dtype
            if tensor not in tied:  # a subclass may have its own way of moving, which the engine will take
                is_plain = type(tensor) is nn.Parameter or isinstance(tensor, Deferred)
                home = home_of(parsed, device) if is_plain else tensor.device
        groups.setdefault((home, cast), []).append(name)
    with checks.together():
        for (home, cast), group in groups.items():
            loading.materialize(model, group, home, cast)
    absent.give_up_others(model, mine, dtype)
    # On train() and eval(), Transformers picks kernels for this device, or else for the first parameter's.
    base_of(within(model))._kernels_device = device
