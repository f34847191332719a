"""What the ring refuses in a config, before it has changed the model. Every other key works as under ZeRO."""

from collections.abc import Mapping
from typing import Any

import torch.distributed as dist
from deepspeed.moe.layer import MoE
from deepspeed.pipe import PipelineModule
from torch import nn

from zero_ext.config.settings import PipelineSettings, Settings
from zero_ext.errors import ConfigError

_SWITCHES = (
    *("compile.deepcompile", "expert_parallel.enabled", "autotuning.enabled", "hybrid_engine.enabled", "amp.enabled"),
    *("eigenvalue.enabled", "compression_training", "quantize_training.enabled", "quantization.enabled"),
    *("data_efficiency.data_routing.random_ltd.enabled", "flops_profiler.enabled", "checkpoint.load_universal"),
    *("fp16.fp16_master_weights_and_grads", "bf16.bf16_master_weights_and_grads", "bf16.bf16_optimizer_states"),
    *(f"zero_optimization.{key}" for key in ("zenflow", "reflow", "offload_optimizer.super_offload")),
    *(f"zero_optimization.zero_quantized_{key}" for key in ("weights", "nontrainable_weights", "gradients")),
)
_SIZES = (
    *("tensor_parallel.autotp_size", "sequence_parallel_size"),
    *("zero_optimization.zero_hpz_partition_size", "zero_optimization.mics_shard_size"),
)
_REMEDY = "Remove that key, or zero_ext.pipeline.stages."


def check(arguments: Mapping[str, Any], settings: Settings, config: Mapping[str, Any]) -> None:
    _check_keys(config)
    _check_pipeline(settings.pipeline, config)
    if not settings.gather.enabled:
        raise ConfigError("The ring needs zero_ext's GatheredParameters. Remove zero_ext.gather.enabled: false.")
    if arguments.get("mpu") is not None or arguments.get("mesh_param") is not None:
        raise ConfigError("zero_ext.pipeline.stages places the ranks itself, and takes no mpu or mesh_param.")
    model = arguments["model"]
    if not isinstance(model, nn.Module) or isinstance(model, PipelineModule):
        raise ConfigError(
            f"zero_ext.pipeline.stages splits a plain module, and the model is a {type(model).__name__}. "
            "A PipelineModule is cut by its own num_stages, so remove the key."
        )
    if experts := [name for name, module in model.named_modules() if isinstance(module, MoE)]:
        raise ConfigError(f"{experts[0]} is one of DeepSpeed's MoE layers, which places its experts itself. {_REMEDY}")


def _setting(config: Mapping[str, Any], path: str) -> object:
    found: object = config
    for key in path.split("."):
        found = found.get(key) if isinstance(found, Mapping) else None
    return found


def _check_keys(config: Mapping[str, Any]) -> None:
    refused = [path for path in _SWITCHES if _setting(config, path)]
    refused += [path for path in _SIZES if type(size := _setting(config, path)) is int and size > 1]
    if refused:
        raise ConfigError(f"{refused[0]} does not work under the ring. {_REMEDY}")
    for what in ("optimizer", "param"):
        if _setting(config, path := f"zero_optimization.offload_{what}.device") == "nvme":
            raise ConfigError(
                f'The ring cannot offload to NVMe. Set {path} to "cpu", or remove zero_ext.pipeline.stages.'
            )
    if _setting(config, path := "zero_optimization.offload_optimizer.ratio") not in (None, 1):
        raise ConfigError(f"The ring offloads all of the optimizer or none, and {path} asks for a part. {_REMEDY}")
    if str(_setting(config, "optimizer.type")).lower().startswith(("onebit", "zeroone")):
        raise ConfigError(
            f"optimizer.type: a 1-bit optimizer runs its own collectives, and so not the ring's. {_REMEDY}"
        )


def _check_pipeline(settings: PipelineSettings, config: Mapping[str, Any]) -> None:
    ranks, stages = dist.get_world_size(), settings.stages
    if isinstance(stages, int) and ranks % stages:
        raise ConfigError(
            f"zero_ext.pipeline.stages is {stages}, which does not divide the job's {ranks} ranks. "
            'Choose a number that does, or "auto".'
        )
    if settings.overlap:
        raise ConfigError("zero_ext.pipeline.overlap has no effect under the ring schedule. Remove it.")
    if settings.reduce and stages == ranks:
        raise ConfigError("zero_ext.pipeline.reduce has no effect on a ring with a single replica. Remove it.")
    zero_stage = _setting(config, "zero_optimization.stage") or 0
    if settings.reduce == "micro_batch" and zero_stage in (0, 1):
        raise ConfigError(f"pipeline.reduce micro_batch needs ZeRO-2 or ZeRO-3. ZeRO-{zero_stage} reduces once a step.")
    if stages == "auto" and (settings.partition or isinstance(settings.memory_budget, tuple)):
        raise ConfigError(
            'zero_ext.pipeline.partition, and a list as memory_budget, need a number of stages, not "auto".'
        )
