"""Builds a training step on stock DeepSpeed, on ``torch.distributed.pipelining`` or on zero_ext."""

import copy
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import deepspeed
import torch
import torch.distributed as dist
from deepspeed.pipe import LayerSpec
from deepspeed.runtime.utils import partition_uniform
from torch import Tensor, nn
from torch.distributed import pipelining
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

import zero_ext
from benchmarks import Skipped, events
from benchmarks.pipeline.workloads import Workload
from zero_ext.comm import accelerator_device
from zero_ext.plan.schedules import SCHEDULES, check_fit, placement_for

# Gives the mean loss, or None on a rank that does not learn it.
Step = Callable[[], Tensor | None]

_TORCH_CLASSES = {
    "1f1b": "Schedule1F1B",
    "interleaved": "ScheduleInterleaved1F1B",
    "dualpipev": "ScheduleDualPipeV",
    "zbv": "ScheduleZBVZeroBubble",
}


class Contender(NamedTuple):
    engine: str
    schedule: str
    overlap: bool = False
    reduce: str | None = None

    @property
    def name(self) -> str:
        return f"{self.engine} {self.schedule}{', overlap' * self.overlap}"

    def fields(self) -> dict[str, Any]:
        return {"contender": self.name, **self._asdict()}


BASELINE = Contender("stock", "1f1b")
STOCK = (BASELINE, Contender("stock", "dualpipev"))
TORCH = tuple(Contender("torch", schedule) for schedule in _TORCH_CLASSES)


def ours(overlap: bool) -> tuple[Contender, ...]:
    return tuple(Contender("zero_ext", schedule, overlap) for schedule in SCHEDULES)


def runnable(
    field: Iterable[Contender], workload: Workload, count: int, wanted: Sequence[str] | None
) -> list[Contender]:
    """The first contender, to which the others are compared, and those of the rest that are wanted and can run."""
    if dist.get_world_size() < 2:
        raise Skipped("A pipeline needs 2 ranks or more.")
    first, *rest = field
    if obstacle := _obstacle(first, workload, count):
        raise Skipped(obstacle)
    chosen = [first]
    for contender in (contender for contender in rest if not wanted or contender.schedule in wanted):
        if obstacle := _obstacle(contender, workload, count):
            events.tell("notes", f"{workload.name}: {contender.name} is left out. {obstacle}")
        else:
            chosen.append(contender)
    return chosen


def _obstacle(contender: Contender, workload: Workload, count: int) -> str | None:
    placement = placement_for(contender.schedule, dist.get_world_size())
    if len(workload.layers) < placement.stages:
        return f"The model's {len(workload.layers)} layers are too few for {placement.stages} stages."
    if contender.engine == "torch":
        if not hasattr(pipelining, _TORCH_CLASSES[contender.schedule]):
            return f"torch {torch.__version__} lacks the schedule."
        if count < placement.ranks:
            return "It needs a micro-batch for each rank."
    elif placement.v_shaped and not hasattr(deepspeed.pipe, "DualPipeVModule"):
        return f"DeepSpeed {deepspeed.__version__} has no DualPipeVModule."
    try:
        check_fit(contender.schedule, placement, count)
    except zero_ext.ConfigError as error:
        return str(error).partition(". ")[0] + "."
    return None


def build(contender: Contender, workload: Workload, count: int, loads_data: bool) -> Step:
    """With ``loads_data``, each step makes its tensors anew, as a data loader does, so that a meter counts them."""
    data = workload.micro_batches(count)
    if contender.engine == "torch":
        return _torch_step(contender.schedule, workload, data, loads_data)
    engine = build_engine(contender, workload, count, dist.get_world_size())
    if loads_data:
        return lambda: engine.train_batch((inputs.clone(), labels.clone()) for inputs, labels in data)
    return lambda: engine.train_batch(iter(data))


class _CopyOf(LayerSpec):
    """Only the rank that holds the layer makes the copy."""

    def __init__(self, layer: nn.Module) -> None:
        super().__init__(type(layer))
        self._layer = layer

    def build(self, log: bool = False) -> nn.Module:
        return copy.deepcopy(self._layer)


def build_engine(
    contender: Contender,
    workload: Workload,
    count: int,
    ranks: int,
    optimizer: type[torch.optim.Optimizer] = torch.optim.SGD,
    **config: Any,
) -> Any:
    """``ranks`` are those of one pipeline. A larger job has replicas of it."""
    placement = placement_for(contender.schedule, ranks)
    layers = [_CopyOf(layer) for layer in workload.layers]
    options = {"num_stages": ranks, "loss_fn": workload.loss_fn, "partition_method": "uniform"}
    if placement.v_shaped:
        module = deepspeed.pipe.DualPipeVModule(layers, **options)
    elif placement.stages_per_rank > 1:
        module = zero_ext.PipelineModule(layers, stages_per_rank=placement.stages_per_rank, **options)
    else:
        module = deepspeed.PipelineModule(layers, **options)
    config.update(
        train_micro_batch_size_per_gpu=len(workload.batches[0][0]),
        gradient_accumulation_steps=count,
        gradient_clipping=0.0,  # the three would each clip by another norm
    )
    package: Any = deepspeed
    if contender.engine == "zero_ext":
        package = zero_ext
        config["zero_ext"] = {
            "pipeline": {"schedule": contender.schedule, "overlap": contender.overlap, "reduce": contender.reduce}
        }
    updates = optimizer(module.parameters(), lr=workload.learning_rate)
    return package.initialize(model=module, optimizer=updates, config=config)[0]


def _copy_of_stage(workload: Workload, stage: int, stages: int) -> nn.Module:
    bounds = partition_uniform(len(workload.layers), stages)
    return copy.deepcopy(nn.Sequential(*workload.layers[bounds[stage] : bounds[stage + 1]])).to(accelerator_device())


def _torch_step(name: str, workload: Workload, data: list[tuple[Tensor, Tensor]], loads_data: bool) -> Step:
    placement = placement_for(name, dist.get_world_size())
    total = placement.stages
    modules = {stage: _copy_of_stage(workload, stage, total) for stage in placement.stages_of(dist.get_rank())}
    stages = [pipelining.PipelineStage(module, stage, total, accelerator_device()) for stage, module in modules.items()]
    kind = getattr(pipelining, _TORCH_CLASSES[name])
    schedule = kind(stages if len(stages) > 1 else stages[0], len(data), loss_fn=workload.loss_fn)
    optimizer = torch.optim.SGD([p for module in modules.values() for p in module.parameters()], workload.learning_rate)

    def whole_batch() -> tuple[list[Tensor], Tensor | None]:
        """Torch takes no stream of micro-batches."""
        inputs, labels = zip(*data, strict=True)
        return [torch.cat(inputs)] if 0 in modules else [], torch.cat(labels) if total - 1 in modules else None

    ready = None if loads_data else whole_batch()

    def step() -> Tensor | None:
        losses: list[Tensor] = []
        inputs, labels = ready or whole_batch()
        schedule.step(*inputs, target=labels, losses=losses, return_outputs=False)
        optimizer.step()
        optimizer.zero_grad()
        return torch.stack(losses).detach().mean() if losses else None

    return step


def build_with_fsdp(workload: Workload, count: int, ranks: int) -> tuple[Step, torch.optim.Optimizer]:
    """Torch's 1F1B with Adam, each stage sharded over its replicas by FSDP2. The ranks lie as DeepSpeed's do."""
    device = accelerator_device()
    mesh = init_device_mesh(device.type, (ranks, dist.get_world_size() // ranks), mesh_dim_names=("stage", "replica"))
    index, replica = mesh.get_coordinate()
    module = _copy_of_stage(workload, index, ranks)
    precision = MixedPrecisionPolicy(param_dtype=workload.batches[0][0].dtype)
    for part in (*module.children(), module):
        fully_shard(part, mesh=mesh["replica"], mp_policy=precision)
    stage = pipelining.PipelineStage(module, index, ranks, device, group=mesh.get_group("stage"))
    schedule = pipelining.Schedule1F1B(stage, count, loss_fn=workload.loss_fn)
    optimizer = torch.optim.Adam(module.parameters(), workload.learning_rate)
    inputs, labels = map(torch.cat, zip(*workload.micro_batches(count, first=replica), strict=True))

    def step() -> Tensor | None:
        losses: list[Tensor] = []
        given = [inputs] if stage.is_first else []
        schedule.step(*given, target=labels if stage.is_last else None, losses=losses, return_outputs=False)
        optimizer.step()
        optimizer.zero_grad()
        if not losses:
            return None
        dist.all_reduce(loss := torch.stack(losses).detach().mean(), group=mesh.get_group("replica"))
        return loss / mesh["replica"].size()

    return step, optimizer


def build_limit(workload: Workload, count: int) -> Step:
    """A rank's share of equal layers over all micro-batches, with nothing to wait for and nothing to send."""
    module = _copy_of_stage(workload, dist.get_rank(), dist.get_world_size())
    optimizer = torch.optim.SGD(module.parameters(), workload.learning_rate)
    data = workload.micro_batches(count)

    def step() -> None:
        for inputs, labels in data:
            (workload.loss_fn(module(inputs), labels) / count).backward()
        optimizer.step()
        optimizer.zero_grad()

    return step
