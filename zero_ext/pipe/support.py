"""What the executor runs, what is left to stock's executor, and what is refused."""

import functools
from typing import Any

from zero_ext import compat
from zero_ext.config.settings import PipelineSettings
from zero_ext.errors import ConfigError
from zero_ext.pipe.optim import zero_init
from zero_ext.plan import schedules
from zero_ext.plan.schedules import Placement

# Features that hook into stock's executor, or into the parts of the engine that ours leaves out.
STOCK_ONLY = (
    "compile.deepcompile",
    "zero_optimization.zenflow",
    "zero_optimization.reflow",
    "tensor_parallel.autotp_size",
    "expert_parallel.enabled",
    "autotuning.enabled",
    "curriculum_learning.enabled",
    "progressive_layer_drop.enabled",
    "eigenvalue.enabled",
    "amp.enabled",
)
# These build process groups or run checks over all ranks, across stages.
NOT_WITH_SHARDED_STAGES = (
    "zero_optimization.zero_quantized_weights",
    "zero_optimization.zero_quantized_nontrainable_weights",
    "zero_optimization.zero_quantized_gradients",
    "zero_optimization.enable_sanity_checks",
    "zero_optimization.pipeline_loading_checkpoint",
    "zero_optimization.offload_optimizer.super_offload",
)
GROUP_SIZES = ("zero_optimization.zero_hpz_partition_size", "zero_optimization.mics_shard_size")
OFFLOADS = ("zero_optimization.offload_optimizer.device", "zero_optimization.offload_param.device")
_OFF = '"pipeline": {"enabled": false}'


def _setting(config: Any, path: str) -> Any:
    return functools.reduce(
        lambda keys, key: keys.get(key) if isinstance(keys, dict) else None, path.split("."), config
    )


def _is_on(config: Any, path: str) -> bool:
    return _setting(config, path) not in (None, False, 0)


def schedule_for(placement: Placement, settings: PipelineSettings) -> str:
    return settings.schedule or schedules.schedules_for(placement)[0]


def reduce_mode(schedule: str, zero_stage: int, asked: str | None) -> str:
    """When gradients are reduced. By default, ZeRO-2 and ZeRO-3 keep as little whole as they can."""
    needs_whole_stage = zero_stage == 3 and schedules.SCHEDULES[schedule].needs_split_backward
    if asked == "micro_batch" and zero_stage < 2:
        raise ConfigError(f"pipeline.reduce micro_batch needs ZeRO-2 or ZeRO-3. ZeRO-{zero_stage} reduces once a step.")
    if asked == "micro_batch" and needs_whole_stage:
        raise ConfigError(
            f"The schedule {schedule} splits the backward pass, but with pipeline.reduce micro_batch ZeRO-3 releases a "
            'layer\'s weights after its first part. Set zero_ext.pipeline.reduce to "step", or choose another schedule.'
        )
    return asked or ("step" if needs_whole_stage or zero_stage < 2 else "micro_batch")


def left_to_stock(config: Any, zero_stage: int, schedule: str, stock_can_run_module: bool) -> str | None:
    """The setting that needs stock's executor, if any. Refuses a job that needs both executors."""
    feature = next((path for path in STOCK_ONLY if _is_on(config, path)), None)
    if feature and not stock_can_run_module:
        raise ConfigError(f"{feature} needs DeepSpeed's own pipeline executor, which cannot split a model.")
    if feature and (zero_stage > 1 or not schedules.SCHEDULES[schedule].in_stock):
        wanted = f"ZeRO-{zero_stage}" if zero_stage > 1 else f"the schedule {schedule}"
        raise ConfigError(f"{feature} needs DeepSpeed's own pipeline executor, which cannot run {wanted}. Drop one.")
    return feature


def check_setup(
    placement: Placement, config: Any, parsed: Any, schedule: str, experts: bool, uneven_experts: bool
) -> None:
    """``parsed`` is DeepSpeed's reading of ``config``. Every rank comes to the same verdict."""
    stage = int(parsed.zero_optimization_stage)
    compat.require("pipeline engine", _OFF)
    compat.require("checkpointing", _OFF)
    if stage > 1:
        compat.require(f"pipeline with ZeRO-{stage}", _OFF)
    schedules.check_fit(schedule, placement, parsed.gradient_accumulation_steps)
    if stage > 1:
        refused = [path for path in NOT_WITH_SHARDED_STAGES if _is_on(config, path)]
        refused += [path for path in GROUP_SIZES if (_setting(config, path) or 0) > 1]
        refused += [f"{path} nvme" for path in OFFLOADS if _setting(config, path) == "nvme"]
        if refused:
            raise ConfigError(f"A pipeline with ZeRO-{stage} does not support {', '.join(refused)}. Remove it.")
    if experts and stage == 3:
        raise ConfigError("DeepSpeed's MoE layer does not work with ZeRO-3. Use ZeRO-2 or lower.")
    wide_sums = _setting(config, "data_types.grad_accum_dtype") == "fp32"
    if uneven_experts and parsed.bfloat16_config.enabled and (stage == 0 or (stage == 1 and wide_sums)):
        raise ConfigError(
            "DeepSpeed's bf16 optimizer needs the same kinds of MoE layer on every rank of a pipeline. "
            "Use ZeRO-2, or ZeRO-1 without data_types.grad_accum_dtype."
        )


def check_layers(module: Any) -> None:
    """Of this rank alone. Other ranks' layers may have no such problem."""
    if zero_init.sharded_beyond_stage(module):
        raise ConfigError(
            "A layer was built under zero.Init before the pipeline module, so it is sharded across stages. "
            "Give the module LayerSpec objects, and build the module itself under zero.Init."
        )
