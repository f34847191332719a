"""DeepSpeed's own pipeline engines, and what it takes to build on them."""

import inspect
import types
from typing import Any

import deepspeed
import torch
import torch.distributed as dist
from deepspeed.runtime.engine import DeepSpeedEngine
from deepspeed.runtime.pipe.engine import PipelineEngine

from zero_ext import compat
from zero_ext.comm import accelerator_device
from zero_ext.engine_view import StockPipelineEngine

HAS_DUALPIPEV = compat.has("deepspeed.runtime.pipe.dualpipev:DualPipeVEngine")
DualPipeVEngine: Any = deepspeed.runtime.pipe.dualpipev.DualPipeVEngine if HAS_DUALPIPEV else PipelineEngine


class WithAnyZeroStage(DeepSpeedEngine):
    """Runs between the base constructor and the pipeline's, whose next question is its refusal of ZeRO-2 and 3."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)

        def answer_once() -> int:
            del self.zero_optimization_stage
            return 0

        self.zero_optimization_stage = answer_once


def meet_as_stock_would(module: Any) -> list[int]:
    """Wait for the model's other ranks, in the collective that a stock engine starts with, and return them."""
    group = module.mpu().get_model_parallel_group()
    dist.all_reduce(torch.zeros(2, dtype=torch.int64, device=accelerator_device()), group=group)
    return dist.get_process_group_ranks(group)


def construct(engine: StockPipelineEngine, *args: Any, **kwargs: Any) -> None:
    """By name, since DualPipeVEngine's constructor refuses setups that only its own executor cannot run."""
    PipelineEngine.__init__(engine, *args, **kwargs)


def remove_idle_forward_hooks(engine: StockPipelineEngine) -> None:
    """DeepSpeed hooks the model for a few features. Where none is on, the hooks only cost each pass a layer's time."""
    has_work = (
        engine.wall_clock_breakdown()
        or engine.memory_breakdown()
        or engine.flops_profiler_enabled()
        or engine.random_ltd_enabled()
        or engine.zero_optimization_partition_weights()
        or engine.fp16_auto_cast()
        or engine.config.get("compression_training")
        or compat.installed() > compat.NEWEST  # which may have features that are not listed here
    )
    if not has_work and all(_is_deepspeeds(engine, name) for name in ("_forward_prologue", "_forward_epilogue")):
        _remove_forward_hooks(engine)


def _is_deepspeeds(engine: StockPipelineEngine, method: str) -> bool:
    code = getattr(getattr(engine, method), "__code__", None)
    return code is not None and code.co_filename == inspect.getfile(DeepSpeedEngine)


def _remove_forward_hooks(engine: StockPipelineEngine) -> None:
    for name in ("module_forward_pre_hook", "module_forward_post_hook"):
        if hook := vars(engine).get(name):
            hook.remove()


def engine_dtype(parsed: Any) -> torch.dtype | None:
    """What an engine with this ``DeepSpeedConfig`` casts the weights to."""
    if parsed.float16_config.enabled:
        return torch.float16
    return torch.bfloat16 if parsed.bfloat16_config.enabled else None


def offloads(parsed: Any, what: str) -> bool:
    """``what`` is ``param`` or ``optimizer``."""
    return getattr(getattr(parsed.zero_config, f"offload_{what}"), "device", "none") != "none"


def computes_in_fp16(engine: StockPipelineEngine) -> bool:
    return engine.fp16_enabled() or (engine.torch_autocast_enabled() and engine.torch_autocast_dtype() is torch.float16)


def stop_timers(engine: StockPipelineEngine) -> None:
    """After a failure. A timer that still runs would refuse to start again."""
    for timer in engine.timers.get_timers().values():
        if timer.started_:
            timer.stop()


def break_cycles(engine: StockPipelineEngine) -> None:
    for name, value in list(vars(engine).items()):
        if isinstance(value, types.FunctionType) and any(_holds(cell, engine) for cell in value.__closure__ or ()):
            delattr(engine, name)
    _remove_forward_hooks(engine)  # older releases leave these
    if timer := vars(engine).get("batch_timer"):
        timer.logging = None
    optimizer: Any = vars(engine).get("optimizer")
    if checker := getattr(optimizer, "overflow_checker", None):
        checker.deepspeed = optimizer.deepspeed = None
    if hasattr(optimizer, "unregister_grad_acc_post_hooks"):
        optimizer.unregister_grad_acc_post_hooks()
    engine.data_iterator = engine.batch_fn = None


def _holds(cell: Any, engine: StockPipelineEngine) -> bool:
    return cell.cell_contents is engine
