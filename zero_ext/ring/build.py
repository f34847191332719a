"""Turns a model into a ring: it chooses the stages, deals the layers, and places the weights."""

import dataclasses
import functools
import math
import weakref
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from deepspeed.accelerator import get_accelerator
from torch import nn

from zero_ext import comm, compat, quantized
from zero_ext.budget.measuring import budgets_of, measure_link, optimizer_cost
from zero_ext.budget.planner import ring_costs
from zero_ext.budget.planner.costs import Link, nominal_device
from zero_ext.budget.planner.ring_costs import RingJob
from zero_ext.budget.planner.search import USABLE
from zero_ext.budget.planner.state import OptimizerCost
from zero_ext.config.settings import PipelineSettings
from zero_ext.errors import ConfigError, warn
from zero_ext.pipe import stock
from zero_ext.ring import layers, residence
from zero_ext.ring.calls.choice import Chooser
from zero_ext.ring.grid import Grid
from zero_ext.ring.layers import Stack
from zero_ext.ring.library import Library
from zero_ext.ring.residence import Level, Residence, Sizes
from zero_ext.ring.ring import Ring
from zero_ext.ring.update import algorithms
from zero_ext.ring.update.gradients import Gradients, Precision
from zero_ext.ring.weights import placing, reads
from zero_ext.ring.weights.placing import Placer, Weight
from zero_ext.ring.weights.store import Store

_PURPOSE = "building the ring"
_CASTABLE = torch.float16, torch.bfloat16, torch.float32, torch.float64
_DTYPES = {"fp32": torch.float32, "fp16": torch.float16, "bf16": torch.bfloat16}
_SPARE_SHARE = 1 / 16  # of the memory that is free once the weights are placed

_links: weakref.WeakKeyDictionary[Any, Link] = weakref.WeakKeyDictionary()  # by the default group


class Built(NamedTuple):
    ring: Ring
    job: RingJob
    sizes: Sizes
    residence: Residence
    budgets: tuple[float, ...]


def build(
    model: nn.Module,
    optimizer: torch.optim.Optimizer | None,
    settings: PipelineSettings,
    parsed: Any,
    library: Library,
    take_over: Callable[[], Store | None],
) -> Built:
    """Collective. ``parsed`` is DeepSpeed's reading of the config. A model that is refused is left as it was.

    ``take_over`` ends an earlier engine of the model, and returns its weights.
    """
    world, device = comm.world(_PURPOSE), comm.accelerator_device()
    zero_stage = int(parsed.zero_optimization_stage)
    with comm.Failures(world, "Building the ring", ConfigError).together():
        stacks = layers.find_stacks(model, settings.layers)
        placing.check_weights(model, library)
        chunks = _chunks(settings, sum(len(stack.modules) for stack in stacks))
    reads.drop_retired()
    trained = {weight for group in optimizer.param_groups for weight in group["params"]} if optimizer else set()
    _check_in_model(trained, model)
    modules = [module for stack in stacks for module in stack.modules]
    units = placing.weights_by_unit(model, modules, trained, _dtypes(model, parsed))
    job = _job(units[: len(modules)], units[len(modules) :], zero_stage, library.active_share(model))
    link = _link(settings, job, device)
    grid = Grid(settings.stages if isinstance(settings.stages, int) else _stages(job, units, link, device))
    dealt = layers.deal(stacks, chunks, grid.stages)

    budgets = budgets_of(settings, grid.stages)
    accumulation = _DTYPES.get(parsed.grad_accum_dtype)
    is_metered = optimizer is not None and settings.memory_budget is not None
    cost = optimizer_cost(optimizer, device) if is_metered else OptimizerCost()
    owners = [layer.owner for layer in dealt]
    sizes = residence.sizes_of(units, owners, grid, zero_stage, cost, accumulation.itemsize if accumulation else 0)
    where = _residence(sizes, budgets[grid.stage], parsed, optimizer, world, device)
    if zero_stage == 3 and grid.replicas > 1 and any(map(quantized.is_packed, model.parameters())):
        warn(
            "quantized weights stay whole on their stage's device, so ZeRO-3 shards and offloads only the others. "
            "To divide them further, raise zero_ext.pipeline.stages."
        )

    store = Store(grid, is_zero3=zero_stage == 3)
    placer = Placer(model, library, store, optimizer is None or algorithms.is_elementwise(optimizer), take_over())
    for number, weights in enumerate(units):
        owner = owners[number] if number < len(owners) else None
        size = sum(weight.nbytes for weight in weights)
        is_on_host = functools.partial(where.is_on_host, unit_bytes=size, is_layer=owner is not None)
        placer.place(weights, owner, zero_stage == 3 and owner is not None, is_on_host)
    store.note_placement()

    settles_early = zero_stage >= 2 and settings.reduce != "step"
    gradients = Gradients(store, Precision(accumulation, parsed.communication_data_type), settles_early)
    jobs = [_job_of(stack, units, job, zero_stage, library.active_share(model)) for stack in stacks]
    ring = Ring(model, dealt, library, store, gradients, Chooser(settings.move, jobs, grid.stages, link, device))
    _limit_reuse(ring, settings, parsed, job, sizes)
    return Built(ring, job, sizes, where, budgets)


def _chunks(settings: PipelineSettings, count: int) -> tuple[int, ...]:
    """One layer a chunk leaves the ranks idle for the shortest time."""
    chunks = settings.partition or (1,) * count
    if sum(chunks) != count:
        raise ConfigError(
            f"zero_ext.pipeline.partition is {list(chunks)}, which makes {sum(chunks)} layers. The model has {count}."
        )
    if settings.partition is None and isinstance(settings.stages, int) and count < settings.stages:
        raise ConfigError(
            f"The ring has {settings.stages} ranks, and the model only {count} layers. "
            'Lower zero_ext.pipeline.stages, or set it to "auto".'
        )
    return chunks


def _check_in_model(trained: set[torch.Tensor], model: nn.Module) -> None:
    if strangers := [weight for weight in trained.difference(model.parameters()) if weight.requires_grad]:
        raise ConfigError(
            f"The optimizer has a weight of the shape {list(strangers[0].shape)} that is not in the model. Under the "
            "ring, register it in the model or in a module around it."
        )


def _dtypes(model: nn.Module, parsed: Any) -> Callable[[str, torch.Tensor], torch.dtype]:
    """What DeepSpeed casts each weight to. Only ZeRO-3 keeps some in fp32, and not with ``offload_param``."""
    dtype, pattern = stock.engine_dtype(parsed), None
    keeps = parsed.zero_optimization_stage == 3 and not stock.offloads(parsed, "param")
    if keeps and compat.has("deepspeed.runtime.keep_in_fp32:keep_in_fp32_pattern"):
        from deepspeed.runtime.keep_in_fp32 import keep_in_fp32_pattern

        pattern = keep_in_fp32_pattern(model, parsed.keep_in_fp32_modules, dtype)

    def dtype_of(name: str, weight: torch.Tensor) -> torch.dtype:
        if dtype is None or weight.dtype not in _CASTABLE or quantized.is_packed(weight):
            return weight.dtype
        return torch.float32 if pattern is not None and pattern.search(name) else dtype

    return dtype_of


def _job(own: Sequence[Sequence[Weight]], outer: Sequence[Sequence[Weight]], zero_stage: int, active: float) -> RingJob:
    weights = [weight for unit in own for weight in unit]
    outside = [weight for unit in outer for weight in unit]
    shapes = list(map(_unpacked_shape, weights))
    elements = sum(shape.numel() for shape in shapes) / len(own)
    experts = sum(shape.numel() for shape in shapes if len(shape) == 3) / len(own)
    return RingJob(
        ranks=dist.get_world_size(),
        layers=len(own),
        layer_bytes=sum(weight.nbytes for weight in weights) / len(own),
        trained_bytes=sum(weight.nbytes for weight in weights if weight.is_trained) / len(own),
        layer_weights=elements,
        active_weights=elements - experts * (1 - active),
        outer_bytes=sum(weight.nbytes for weight in outside),
        is_sharded=zero_stage == 3,
        packed_bytes=sum(weight.nbytes for weight in weights if quantized.is_packed(weight.tensor)) / len(own),
        trained_outer_bytes=sum(weight.nbytes for weight in outside if weight.is_trained),
        shards_gradients=zero_stage >= 2,
    )


def _unpacked_shape(weight: Weight) -> torch.Size:
    state = vars(weight.tensor).get("quant_state")
    return weight.shape if state is None else torch.Size(state.shape)


def _job_of(stack: Stack, units: Sequence[Sequence[Weight]], whole: RingJob, zero_stage: int, active: float) -> RingJob:
    """The outer weights count for each stack, since any may be the one whose way decides when they are reduced."""
    own = _job([units[layer.number] for layer in stack.layers], [], zero_stage, active)
    return dataclasses.replace(own, outer_bytes=whole.outer_bytes, trained_outer_bytes=whole.trained_outer_bytes)


def _link(settings: PipelineSettings, job: RingJob, device: torch.device) -> Link | None:
    """Collective. It is measured once in a job, if anything may depend on it, with no more than a layer's bytes."""
    if settings.stages != "auto" and (settings.move != "auto" or settings.stages == 1):
        return None
    if comm.world(_PURPOSE).max(torch.are_deterministic_algorithms_enabled())[0]:
        return None  # each way rounds differently, so no measured time may choose one
    if dist.group.WORLD not in _links:
        budget = settings.memory_budget or math.inf
        least = min(budget) if isinstance(budget, tuple) else budget
        _links[dist.group.WORLD] = measure_link(device, min(least / 8, job.layer_bytes))
    return _links[dist.group.WORLD]


def _stages(job: RingJob, units: Sequence[Sequence[Weight]], link: Link | None, device: torch.device) -> int:
    candidates = ring_costs.lean_stage_counts(job)
    if len(candidates) == 1 or link is None:
        return candidates[-1]
    matrices = [weight for weight in units[0] if len(_unpacked_shape(weight)) == 2] or list(units[0])
    width = max(min(_unpacked_shape(weight), default=1) for weight in matrices)
    hidden_bytes = ring_costs.USUAL_TOKENS * width * max(matrices[0].dtype.itemsize, 2)
    flops = nominal_device(device.type).flops
    return ring_costs.choose_stages(job, link, flops, hidden_bytes, ring_costs.USUAL_TOKENS)


def _residence(
    sizes: Sizes, budget: float, parsed: Any, optimizer: Any, world: comm.Group, device: torch.device
) -> Residence:
    """Collective. What the config offloads, and what the budget must."""
    if not residence.has_host(device):
        return Residence(Level.DEVICE, False)
    own = residence.least_level(sizes, budget * USABLE) if math.isfinite(budget) else Residence(Level.DEVICE, False)
    can_move = optimizer is not None and algorithms.runs_on_host(optimizer)
    asks_for_state = optimizer is not None and stock.offloads(parsed, "optimizer") and parsed.zero_enabled
    asks_for_layers = stock.offloads(parsed, "param") and parsed.zero_optimization_stage == 3
    level = max(own.level, Level.LAYERS if asks_for_layers else Level.STATE if asks_for_state else Level.DEVICE)
    where = residence.agreed(Residence(level, asks_for_state or (own.has_state_on_host and can_move)), world)
    if where.level:
        residence.check_host_memory(sizes, where, world)
    return where


def _limit_reuse(ring: Ring, settings: PipelineSettings, parsed: Any, job: RingJob, sizes: Sizes) -> None:
    """As under ZeRO-3, gathered layers stay up to the config's limits. A budget keeps none, unless those are set."""
    zero = parsed.zero_config
    is_set = bool({"max_reuse_distance", "max_live_parameters"} & zero.model_fields_set)
    elements = min(zero.max_reuse_distance, zero.max_live_parameters) * (is_set or settings.memory_budget is None)
    room = (elements / job.layer_weights - 2) * job.layer_bytes
    ring.has_reuse_limits = is_set
    if settings.memory_budget is None:  # a model that only just fits must not fail for the sake of speed
        spare = -comm.world(_PURPOSE).max(-get_accelerator().available_memory())[0] * _SPARE_SHARE
        ring.conductor.lent_room = room * is_set  # few bytes are saved by that, so it is not done unasked
        ring.conductor.has_spare_memory = sizes.in_transit <= spare
    if ring.supply.is_sharded and not stock.offloads(parsed, "param"):
        ring.own_room = math.inf if settings.reduce == "step" else room
        ring.supply.keep_own(ring.own_room)
