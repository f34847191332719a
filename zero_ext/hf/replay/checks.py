"""What every way of splitting a model checks, while the model is still whole."""

import copy
from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager
from types import SimpleNamespace
from typing import Any

import torch
import torch.distributed as dist
import transformers
from deepspeed.runtime.config import DeepSpeedConfig

from zero_ext import comm, quantized
from zero_ext.config.settings import PipelineSettings
from zero_ext.errors import ConfigError, warn
from zero_ext.hf import quantizing
from zero_ext.hf.pieces import base_of, within
from zero_ext.hf.replay import absent, earlier
from zero_ext.hf.replay.anatomy import SplitError
from zero_ext.pipe import support
from zero_ext.pipe.stock import offloads
from zero_ext.plan.schedules import Placement


def together() -> AbstractContextManager[None]:
    return comm.Failures(comm.world("splitting the model"), "Splitting the model").together()


def check_arguments(arguments: Mapping[str, Any], settings: PipelineSettings) -> None:
    model = arguments["model"]
    if within(model) is not model:
        raise ConfigError(
            f"The model is a {type(model).__name__} around a Transformers model, which only the ring splits. "
            'Set "schedule": "ring" in zero_ext.pipeline, or pass the Transformers model itself.'
        )
    if not isinstance(base_of(within(model)), transformers.PreTrainedModel):
        raise ConfigError(
            f"zero_ext.pipeline.stages splits a Transformers model or a PEFT wrapper of one, and the model is a "
            f"{type(model).__name__}. Pass that model itself, or build a PipelineModule and remove the key."
        )
    _check_quantization(model)
    if dist.get_world_size() % settings.stage_count:
        raise ConfigError(
            f"zero_ext.pipeline.stages is {settings.stages}, which does not divide the job's "
            f"{dist.get_world_size()} ranks. Choose a number that does."
        )
    if arguments.get("mpu") is not None or arguments.get("mesh_param") is not None:
        raise ConfigError("zero_ext.pipeline.stages places the ranks itself, and takes no mpu or mesh_param.")
    if not earlier.was_split(model) and any(isinstance(p, absent.AbsentParameter) for p in model.parameters()):
        raise ConfigError(
            "This model holds one that has already been split. Save that, load it again, and wrap it then."
        )


def _check_quantization(model: Any) -> None:
    if quantizer := getattr(base_of(within(model)), "hf_quantizer", None):
        quantizing.check_method(quantizer.quantization_config)
    for name, module in model.named_modules():
        if not quantized.is_supported(module):
            raise ConfigError(
                f"{name} is a quantized {type(module).__name__}, or one that trains. zero_ext.pipeline.stages takes "
                "only frozen Linear4bit and Linear8bitLt layers, and the experts of zero_ext.hf.from_pretrained."
            )


def parse(config: Mapping[str, Any], replicas: int) -> Any:
    return DeepSpeedConfig(copy.deepcopy(dict(config)), SimpleNamespace(get_data_parallel_world_size=lambda: replicas))


def autocast_dtype(parsed: Any, device: torch.device) -> torch.dtype | None:
    if not parsed.torch_autocast_enabled:
        return None
    return parsed.torch_autocast_dtype or torch.get_autocast_dtype(device.type)


def check_setup(model: Any, config: Any, parsed: Any, settings: PipelineSettings, placement: Placement) -> None:
    """What the engine would refuse later, when the model has already lost the other ranks' weights."""
    schedule, zero_stage = support.schedule_for(placement, settings), int(parsed.zero_optimization_stage)
    support.left_to_stock(config, zero_stage, schedule, stock_can_run_module=False)
    support.check_setup(placement, config, parsed, schedule, experts=False, uneven_experts=False)
    support.reduce_mode(schedule, zero_stage, settings.reduce)
    if zero_stage == 3 and (parsed.world_size > 1 or offloads(parsed, "param")) and quantized.layers_of(model):
        warn(
            "quantized weights stay whole on their stage's device, so ZeRO-3 shards and offloads only the others. "
            "To divide them further, raise zero_ext.pipeline.stages."
        )


@contextmanager
def explained(model: Any) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        failed = f"A trial forward pass on plain text failed with {type(error).__name__}: {error}"
        raise SplitError(
            f"{type(model).__name__} cannot be split exactly. {error if isinstance(error, SplitError) else failed}\n"
            "Remove zero_ext.pipeline.stages to train it with ZeRO alone."
        ) from error
