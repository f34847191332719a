"""What any engine measures for its budget: weights, the optimizer, the network, and the inputs of a call."""

import contextlib
import math
import time
import zlib
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
import torch.distributed as dist

from zero_ext import quantized
from zero_ext.budget.meter import ByteMeter
from zero_ext.budget.planner.costs import Link
from zero_ext.budget.planner.sizes import Size
from zero_ext.budget.planner.state import OptimizerCost, Weights
from zero_ext.config.settings import PipelineSettings
from zero_ext.errors import ConfigError
from zero_ext.tensors import bytes_by_storage, is_dense, tensors_in

_KEPT_LOGITS = ("logits_to_keep", "num_logits_to_keep")
_NOT_SIZES = ("num_items_in_batch", *_KEPT_LOGITS)
_TOKEN_IDS = ("input_ids", "decoder_input_ids", "labels", "shift_labels")  # their values decide no memory
_LARGEST_COUNT = 2**48  # so that sums over the ranks fit into 64 bits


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


def bytes_on(device: torch.device, value: Any) -> int:
    there = [tensor for tensor in tensors_in(value) if tensor.device.type == device.type]
    return sum(bytes_by_storage(there).values())


def _elements_of(parameter: torch.Tensor) -> int:
    return getattr(parameter, "ds_numel", parameter.numel())


def weights_of(parameters: Iterable[torch.Tensor], width: int | None = None) -> Weights:
    """As one unit. ``width`` is the bytes of an element once the engine has cast the floating-point ones."""
    parameters = list(dict.fromkeys(parameters))
    packed = sum(t.nbytes for p in parameters if quantized.is_packed(p) for t in (p, *quantized.scales_of(p)))
    parameters = [p for p in parameters if not quantized.is_packed(p)]
    sizes = [_elements_of(p) * (width if width and p.is_floating_point() else p.element_size()) for p in parameters]
    trainable = [_elements_of(p) for p in parameters if p.requires_grad]
    frozen = sum(size for p, size in zip(parameters, sizes, strict=True) if not p.requires_grad)
    return Weights(sum(trainable), frozen, max(trainable, default=0), sum(sizes), packed_bytes=packed)


def optimizer_cost(optimizer: Any, device: torch.device) -> OptimizerCost:
    """Torch's own optimizers are tried on scratch weights. Others may keep state elsewhere, and count as Adam."""
    if type(optimizer).__module__.startswith("torch.optim."):
        with contextlib.suppress(RuntimeError, TypeError, ValueError):  # one that needs a closure or sparse gradients
            of_groups = [_tried(optimizer, group, device) for group in optimizer.param_groups]
            return OptimizerCost(*map(max, zip(*of_groups, strict=True)))
    is_fused = any(word in type(optimizer).__name__ for word in ("Fused", "CPU"))
    return OptimizerCost() if is_fused else OptimizerCost(temporaries_per_tensor=3.0)


def _tried(optimizer: torch.optim.Optimizer, group: Mapping[str, Any], device: torch.device) -> OptimizerCost:
    def steps_on(count: int) -> tuple[float, float]:
        """The state and the temporaries, in multiples of one weight."""
        weights = [torch.nn.Parameter(torch.ones(64, 64, device=device)) for _ in range(count)]
        for weight in weights:
            weight.grad = torch.ones_like(weight)
        options = {key: value for key, value in group.items() if key != "param_names"}
        twin = type(optimizer)([{**options, "params": weights}])  # type: ignore[call-arg]
        with ByteMeter() as meter:
            twin.step()
            twin.step()
        return meter.live / weights[0].nbytes, (meter.peak - meter.live) / weights[0].nbytes

    _, few = steps_on(2)
    state, many = steps_on(4)
    for_all = max(many - few, 0) / 2
    return OptimizerCost(round(state / 4, 2), round(for_all, 2), round(max(few - 2 * for_all, 0), 2))


def measure_link(device: torch.device, room: float) -> Link:
    """Collective over the job. A ring is as slow as its slowest link, so one all-reduce finds that."""
    world = dist.get_world_size()
    if world == 1:
        return Link()

    def seconds(tensor: torch.Tensor) -> float:
        start = time.perf_counter()
        dist.all_reduce(tensor)
        tensor[0].item()
        return time.perf_counter() - start

    size = int(min(2**19 if device.type == "cpu" else 2**24, room))
    small = torch.zeros(1, device=device)
    large = torch.zeros(size // 4 + 1, device=device)
    times = torch.tensor([min(seconds(tensor) for _ in range(4)) for tensor in (small, large)], device=device)
    dist.all_reduce(times, dist.ReduceOp.MAX)
    short, long = times.tolist()
    hops = 2 * (world - 1)
    return Link(large.nbytes * hops / world / max(long - short, long / 10), short / hops)


class _Values(NamedTuple):
    """What a tensor's values say about the kernels that a model will take."""

    ones: int = 0  # if it is a mask
    counts_up: bool = False  # as positions do, unless a row is packed from several sequences


def size_of_inputs(inputs: Any) -> Size:
    """It waits for the device once if a tensor there may be a mask or positions, and otherwise not at all."""
    arguments = _by_name(inputs)
    named = [(name, tensor) for name, value in arguments for tensor in tensors_in(value)]
    tensors = [tensor for _, tensor in named]
    values = _read_values([tensor for name, tensor in named if name not in _TOKEN_IDS])

    traits = set()
    for name, tensor in named:
        found = values.get(tensor, _Values())
        traits.add((name, tensor.dim(), str(tensor.dtype), found.ones == tensor.numel(), found.counts_up))
    kept = [_kept_logits(value, tensors) for name, value in arguments if name in _KEPT_LOGITS]
    counts = [max(value, 1) for name, value in arguments if type(value) is int and name not in _NOT_SIZES]
    return Size(
        integers=sum(tensor.numel() for tensor in tensors if not tensor.is_floating_point()),
        floats=sum(tensor.numel() for tensor in tensors if tensor.is_floating_point()),
        length=max((size for tensor in tensors for size in tensor.shape[1:]), default=1),
        unmasked=sum(found.ones for found in values.values()),
        kept_logits=sum(kept),
        counts=min(math.prod(counts), _LARGEST_COUNT) if counts else 0,
        # A call that does not say how many logits it keeps may keep them all.
        kind=1 + zlib.crc32(repr((sorted(traits), bool(kept))).encode()),
    )


def _by_name(inputs: Any) -> list[tuple[str, Any]]:
    if isinstance(inputs, Mapping):
        return [(str(name), value) for name, value in inputs.items()]
    return [("", value) for value in (inputs if isinstance(inputs, tuple | list) else [inputs])]


def _kept_logits(asked: object, tensors: Sequence[torch.Tensor]) -> int:
    """``asked`` is the positions, or how many of the last ones, where 0 means all."""
    batches = [tensor for tensor in tensors if tensor.dim() >= 2]
    of_tokens = [tensor for tensor in batches if not tensor.is_floating_point()] or batches
    rows = max((tensor.shape[0] for tensor in of_tokens), default=1)
    if isinstance(asked, torch.Tensor) and asked.dim():
        return rows * asked.numel()
    if isinstance(asked, int) and asked > 0:
        return min(rows * asked, _LARGEST_COUNT)
    return rows * max((tensor.shape[1] for tensor in of_tokens), default=1)


def _read_values(tensors: Sequence[torch.Tensor]) -> dict[torch.Tensor, _Values]:
    by_device: dict[torch.device, dict[torch.Tensor, torch.Tensor]] = {}
    for tensor in tensors:
        if is_dense(tensor) and (_may_be_mask(tensor) or _may_be_positions(tensor)):
            by_device.setdefault(tensor.device, {})[tensor] = _summary(tensor.detach())
    found = {}
    for summaries in by_device.values():
        rows = torch.stack(list(summaries.values())).tolist()
        for tensor, (ones, counts_up) in zip(summaries, rows, strict=True):
            found[tensor] = _Values(ones, bool(counts_up))
    return found


def _summary(tensor: torch.Tensor) -> torch.Tensor:
    """The figures of ``_Values``, still on the device."""
    ones = counts_up = tensor.new_zeros((), dtype=torch.int64)
    if _may_be_mask(tensor):
        is_one = tensor == 1
        ones = is_one.sum() * (is_one | (tensor == 0)).all()
    if _may_be_positions(tensor):
        counts_up = (tensor.diff() == 1).all().long()
    return torch.stack([ones, counts_up])


def _may_be_mask(tensor: torch.Tensor) -> bool:
    return tensor.dim() == 2


def _may_be_positions(tensor: torch.Tensor) -> bool:
    return tensor.dim() in (2, 3) and tensor.dtype in (torch.int32, torch.int64)
