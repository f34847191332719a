"""What the planner must know about a job besides its layers: the config, the optimizer and the network."""

import contextlib
import math
import time
from collections.abc import Iterable, Mapping
from typing import TYPE_CHECKING, Any

import torch
import torch.distributed as dist
from deepspeed.accelerator import get_accelerator

from zero_ext import quantized
from zero_ext.budget.meter import ByteMeter
from zero_ext.budget.planner.costs import Link
from zero_ext.budget.planner.state import OptimizerCost, Training, Weights
from zero_ext.config.settings import PipelineSettings
from zero_ext.errors import ConfigError
from zero_ext.patching import overridden
from zero_ext.pipe import stock
from zero_ext.pipe.optim.gradients import tied_across_ranks
from zero_ext.tensors import bytes_by_storage, tensors_in

if TYPE_CHECKING:
    from zero_ext.pipe.engine import PipelineEngine

_BYTES = {"fp32": 4, "fp16": 2, "bf16": 2}


def budgets_of(settings: PipelineSettings, ranks: int) -> tuple[float, ...]:
    budget = settings.memory_budget
    if not isinstance(budget, tuple):
        return (budget or math.inf,) * ranks
    if len(budget) != ranks:
        raise ConfigError(
            f"zero_ext.pipeline.memory_budget has {len(budget)} sizes, and a pipeline has {ranks} ranks. "
            "Give one size for each, or one for all."
        )
    return budget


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


def elements_of(parameter: torch.Tensor) -> int:
    return getattr(parameter, "ds_numel", parameter.numel())


def weights_of(parameters: Iterable[torch.Tensor], width: int | None = None) -> Weights:
    """As one unit. ``width`` is the bytes of an element once the engine has cast the floating-point ones."""
    parameters = list(dict.fromkeys(parameters))
    packed = sum(t.nbytes for p in parameters if quantized.is_packed(p) for t in (p, *quantized.scales_of(p)))
    parameters = [p for p in parameters if not quantized.is_packed(p)]
    sizes = [elements_of(p) * (width if width and p.is_floating_point() else p.element_size()) for p in parameters]
    trainable = [elements_of(p) for p in parameters if p.requires_grad]
    frozen = sum(size for p, size in zip(parameters, sizes, strict=True) if not p.requires_grad)
    return Weights(sum(trainable), frozen, max(trainable, default=0), sum(sizes), packed_bytes=packed)


def state_of(engine: "PipelineEngine") -> tuple[Weights, Training]:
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


def _bytes_at_rest(engine: "PipelineEngine", others: Any = ()) -> int:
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


def resident_bytes(engine: "PipelineEngine", others: Any = ()) -> int:
    """Of the weights, of as much of the optimizer's state as there is by now, and of the tensors in ``others``."""
    return _bytes_at_rest(engine, [others, *getattr(engine.basic_optimizer, "state", {}).values()])


def bytes_on(device: torch.device, value: Any) -> int:
    return sum(bytes_by_storage([tensor for tensor in tensors_in(value) if tensor.device.type == device.type]).values())


def flattening_on_host(settings: PipelineSettings) -> contextlib.AbstractContextManager[None]:
    """While an engine is built. ZeRO-1 and 2 would hold the weights twice on a device that seems to have the room."""
    if settings.memory_budget is None:
        return contextlib.nullcontext()
    return overridden(get_accelerator(), available_memory=lambda *_: 0)


def limit_weights_kept_whole(engine: "PipelineEngine") -> int:
    """ZeRO-3 keeps up to a billion elements gathered between passes. Unless the user set that, the budget does."""
    if engine._sharded is None or (weights := engine._sharded.weights) is None:
        return 0
    if not {"max_reuse_distance", "max_live_parameters"} & engine._config.zero_config.model_fields_set:
        weights.reuse_limit = 0  # keeping them is what reduce "step" is for
    return weights.reuse_limit


def optimizer_cost(optimizer: Any, device: torch.device) -> OptimizerCost:
    """Torch's own optimizers are tried on scratch weights. Others may keep state elsewhere, and count as Adam."""
    if type(optimizer).__module__.startswith("torch.optim."):
        with contextlib.suppress(RuntimeError, TypeError, ValueError):  # one that needs a closure or sparse gradients
            return OptimizerCost(
                *map(max, zip(*(_tried(optimizer, g, device) for g in optimizer.param_groups), strict=True))
            )
    fused = any(word in type(optimizer).__name__ for word in ("Fused", "CPU"))
    return OptimizerCost() if fused else OptimizerCost(temporaries_per_tensor=3.0)


def _tried(optimizer: Any, group: Mapping[str, Any], device: torch.device) -> OptimizerCost:
    def steps_on(count: int) -> tuple[float, float]:
        weights = [torch.nn.Parameter(torch.ones(64, 64, device=device)) for _ in range(count)]
        for weight in weights:
            weight.grad = torch.ones_like(weight)
        options = {key: value for key, value in group.items() if key != "param_names"}
        twin, size = type(optimizer)([{**options, "params": weights}]), weights[0].nbytes
        with ByteMeter() as meter:
            twin.step()
            twin.step()
        return meter.live / size, (meter.peak - meter.live) / size

    (_, few), (state, many) = steps_on(2), steps_on(4)
    for_all = max(many - few, 0) / 2
    return OptimizerCost(round(state / 4, 2), round(for_all, 2), round(max(few - 2 * for_all, 0), 2))


def measure_link(device: torch.device, room: float) -> Link:
    """Collective over the job. A ring is as slow as its slowest link, so one all-reduce finds that."""
    if (world := dist.get_world_size()) == 1:
        return Link()

    def seconds(tensor: torch.Tensor) -> float:
        start = time.perf_counter()
        dist.all_reduce(tensor)
        tensor[0].item()
        return time.perf_counter() - start

    size = min(2**19 if device.type == "cpu" else 2**24, int(room))
    small, large = torch.zeros(1, device=device), torch.zeros(size // 4 + 1, device=device)
    times = torch.tensor([min(seconds(tensor) for _ in range(4)) for tensor in (small, large)], device=device)
    dist.all_reduce(times, dist.ReduceOp.MAX)
    (short, long), hops = times.tolist(), 2 * (world - 1)
    return Link(large.nbytes * hops / world / max(long - short, long / 10), short / hops)
