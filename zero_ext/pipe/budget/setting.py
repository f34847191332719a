"""What the planner must know about a job besides its layers: its config, and what its engine holds."""

import contextlib
from typing import Any

import torch
from deepspeed.accelerator import get_accelerator

from zero_ext import quantized
from zero_ext.budget.measuring import bytes_on, optimizer_cost, weights_of
from zero_ext.budget.planner.state import OptimizerCost, Training, Weights
from zero_ext.config.settings import PipelineSettings
from zero_ext.patching import overridden
from zero_ext.pipe import stock
from zero_ext.pipe.optim.gradients import tied_across_ranks
from zero_ext.pipe.protocol import SteppingEngine

_BYTES = {"fp32": 4, "fp16": 2, "bf16": 2}


def training_of(parsed: Any, model: torch.nn.Module, optimizer: OptimizerCost, device: torch.device) -> Training:
    """``parsed`` is DeepSpeed's reading of the config, for a stage's replicas."""
    zero, stage, on_host = parsed.zero_config, int(parsed.zero_optimization_stage), device.type == "cpu"
    own_bytes = max((p.element_size() for p in model.parameters() if p.requires_grad), default=4)
    weight_bytes = 2 if stock.engine_dtype(parsed) else own_bytes
    offloads_optimizer = stock.offloads(parsed, "optimizer") and not on_host
    is_contiguous = zero.contiguous_gradients or (stage < 3 and offloads_optimizer)
    return Training(
        zero_stage=stage,
        replicas=parsed.world_size,
        weight_bytes=weight_bytes,
        gradient_bytes=_BYTES.get(parsed.grad_accum_dtype, weight_bytes),
        bf16=parsed.bfloat16_config.enabled,
        optimizer=optimizer,
        bucket=int(zero.reduce_bucket_size),
        buckets=is_contiguous * (2 if stage < 3 and zero.overlap_comm else 1),
        offloads_optimizer=offloads_optimizer,
        offloads_weights=stock.offloads(parsed, "param") and not on_host,
        on_host=on_host,
    )


def state_of(engine: SteppingEngine) -> tuple[Weights, Training]:
    """This rank's, as its engine has them."""
    module, zero_stage = engine.module, engine.zero_optimization_stage()
    parameters = [*module.parameters(), *filter(quantized.is_packed, quantized.tensors_of(engine.pipelined.model))]
    units = [unit for stage in engine.stages for unit in stage.units()]
    in_units = {parameter for unit in units for parameter in unit}
    # What is in no unit is gathered, and waits to be reduced, beside them.
    loose = max(weights_of(p for p in stage.parameters() if p not in in_units).unit_bytes for stage in engine.stages)
    unit_bytes = max((weights_of(unit).unit_bytes for unit in units), default=0)

    tied = [weight for weight, _ in tied_across_ranks(engine)] if zero_stage > 1 else []
    weights = weights_of(parameters)._replace(
        unit_bytes=unit_bytes, loose_bytes=loose + weights_of(tied).unit_bytes, at_rest=_bytes_at_rest(engine)
    )
    updates = optimizer_cost(engine.basic_optimizer, engine.device)
    return weights, training_of(engine._config, module, updates, engine.device)


def _bytes_at_rest(engine: SteppingEngine, others: Any = ()) -> int:
    """Counted, because DeepSpeed's releases and settings differ in what they copy, share and offload."""
    module = engine.module
    found = [*module.parameters(), *module.buffers(), *(getattr(p, "ds_tensor", None) for p in module.parameters())]
    found += quantized.tensors_of(engine.pipelined.model)
    if engine.optimizer is not engine.basic_optimizer:
        held = {name: value for name, value in vars(engine.optimizer).items() if name != "state"}
        found += [held, [vars(bucket) for bucket in held.get("ipg_buckets", {}).values()]]
    # ZeRO-3 leaves small weights gathered, from the first update on.
    to_come = weights_of(p for p in module.parameters() if getattr(p, "ds_persist", False) and not p.numel()).unit_bytes
    return to_come + bytes_on(engine.device, [found, others])


def resident_bytes(engine: SteppingEngine, others: Any = ()) -> int:
    """Of the weights, of as much of the optimizer's state as there is by now, and of the tensors in ``others``."""
    return _bytes_at_rest(engine, [others, *getattr(engine.basic_optimizer, "state", {}).values()])


def flattening_on_host(settings: PipelineSettings) -> contextlib.AbstractContextManager[None]:
    """While an engine is built. ZeRO-1 and 2 would hold the weights twice on a device that seems to have the room."""
    if settings.memory_budget is None:
        return contextlib.nullcontext()
    return overridden(get_accelerator(), available_memory=lambda *_: 0)


def limit_weights_kept_whole(engine: SteppingEngine) -> int:
    """ZeRO-3 keeps up to a billion elements gathered between passes. Unless the user set that, the budget does."""
    if engine._sharded is None or (weights := engine._sharded.weights) is None:
        return 0
    if not {"max_reuse_distance", "max_live_parameters"} & engine._config.zero_config.model_fields_set:
        weights.reuse_limit = 0  # keeping them is what reduce "step" is for
    return weights.reuse_limit
