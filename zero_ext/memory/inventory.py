"""What an engine holds, and how to make it let go of the ZeRO-3 parameters that it has cached."""

import sys
from collections import Counter
from collections.abc import Iterable, Iterator
from typing import Any

import torch
from deepspeed.runtime import utils

from zero_ext import quantized
from zero_ext.engine_view import Engine
from zero_ext.memory.lifetime import offload_of
from zero_ext.tensors import StorageKey, bytes_by_storage

_STOCK_GATHER_DEPTH = "_ds_z3_gathered_param_context_depth"


def held_bytes(engine: Engine) -> dict[str, Counter[str]]:
    """For each kind of state, its bytes by device type. A storage counts once, under the first kind that has it."""
    kinds = engine.held_tensors() if hasattr(type(engine), "held_tensors") else _found_in(engine)
    counted: set[StorageKey] = set()
    held = {kind: Counter[str]() for kind in kinds}
    for kind, values in kinds.items():
        for tensor in _tensors(values):
            new = {key: size for key, size in bytes_by_storage(tensor).items() if key not in counted}
            counted.update(new)
            held[kind] += Counter({tensor.device.type: sum(new.values())})
    return held


def _found_in(engine: Engine) -> dict[str, list[Any]]:
    """For an engine with one of DeepSpeed's optimizers."""
    parameters = list(engine.module.parameters())
    # The optimizers differ in everything but this: the names of their gradient buffers say what they are.
    attributes = vars(engine.optimizer) if engine.optimizer is not None else {}
    buffers = [value for name, value in attributes.items() if "grad" in name or "ipg" in name]
    basic = attributes.get("optimizer", engine.optimizer)
    masters = [group["params"] for group in getattr(basic, "param_groups", ())]
    packed = quantized.tensors_of(engine.pipelined.model if hasattr(engine, "pipelined") else engine.module)
    return {
        "parameters": [*(getattr(parameter, "ds_tensor", parameter) for parameter in parameters), packed],
        "gathered_parameters": [parameter for parameter in parameters if hasattr(parameter, "ds_tensor")],
        "gradients": [[tensor.grad for tensor in _tensors([parameters, masters]) if tensor.is_leaf], buffers],
        "optimizer_state": [getattr(basic, "state", {}), list(attributes.values())],
    }


def _tensors(values: Iterable[Any], depth: int = 5) -> Iterator[torch.Tensor]:
    for value in values:
        if isinstance(value, torch.Tensor):
            yield value
        elif depth and isinstance(value, dict | list | tuple):
            yield from _tensors(value.values() if isinstance(value, dict) else value, depth - 1)
        elif depth and type(value).__name__.startswith("IPGBucket"):
            yield from _tensors(vars(value).values(), depth - 1)


def graph_count() -> int:
    """The number of forward passes whose graphs are alive, plus a constant. Each holds one object of this class."""
    return sys.getrefcount(utils.OutputBackwardHookManager)


def inside_stock_gather(engine: Engine) -> bool:
    """Our own blocks keep their parameters through a release. Stock's would lose them, and any write to them."""
    return any(getattr(parameter, _STOCK_GATHER_DEPTH, 0) for parameter in engine.module.parameters())


def release_cached_parameters(engine: Engine) -> None:
    """Local to the rank. The next forward or backward pass fetches what it needs again."""
    if (offload := offload_of(engine)) is not None:
        offload.partition_all_parameters()
    elif hasattr(type(engine), "held_tensors"):
        engine.empty_partition_cache()
