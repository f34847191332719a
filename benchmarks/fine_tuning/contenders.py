"""The same optimizer step, with every target weighed alike, on each engine."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import deepspeed
import torch
import torch.distributed as dist
from deepspeed.utils import groups
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

import zero_ext
from benchmarks import Skipped
from benchmarks.fine_tuning.workload import MICRO_BATCHES_PER_RANK, Batch, Workload, targets_in
from zero_ext.comm import accelerator_device
from zero_ext.patching import overridden

Step = Callable[[list[Batch]], float]  # of the whole job's micro-batches; gives their loss

_CLIPPING = 1.0
_BUCKET = 1_000_000  # DeepSpeed's default holds 500 million elements, which is meant for a far larger model
# ZeRO-3's default limits, in elements. They keep the whole of a small model gathered, as they could not a large one.
_ZERO_3_LIMITS = {
    "stage3_max_live_parameters": 1e9,
    "stage3_max_reuse_distance": 1e9,
    "stage3_prefetch_bucket_size": 5e7,
    "stage3_param_persistence_threshold": 1e5,
}
_LARGE_MODEL = 8e9
# A pipeline engine leaves its grid in a global, which engines without a pipeline would take for their own.
_without_grid = overridden(groups, mpu=None)
engines: list[Any] = []  # that have been built, for a suite that destroys each before it builds the next


class Contender(NamedTuple):
    engine: str
    zero_stage: int | None = None
    checkpointing: bool = False
    scaled: bool = False  # ZeRO-3 gathers the same share of the model as it would of a large one
    budget: int | None = None
    tiled: bool = False  # with DeepSpeed's own tiles
    offload: bool = False  # of ZeRO-3's parameters and optimizer, to the host
    bf16: bool = False
    lora: bool = False
    move: str | None = None
    stages: int | str | None = None  # of a ring, in place of the workload's

    @property
    def name(self) -> str:
        budget = f", {round(self.budget / 1e6, 1):g} MB" if self.budget else ""
        if self.engine == "ring":
            stages = f", stages {self.stages}" if self.stages else ""
            return "zero_ext ring" + stages + (f", {self.move} move" if self.move else "") + budget
        if self.engine == "zero_ext":
            return "zero_ext pipeline" + budget
        engine = f"stock ZeRO-{self.zero_stage}" if self.zero_stage else "FSDP2"
        traits = [trait for trait in ("scaled", "checkpointing", "tiled", "offload") if getattr(self, trait)]
        return ", ".join([engine, *traits])

    def fields(self) -> dict[str, Any]:
        return {"contender": self.name, **self._asdict()}


class Learner(NamedTuple):
    """What a data-parallel script drives. ``backward`` adds a loss's gradients, and ``update`` ends the step."""

    model: Any
    backward: Callable[[torch.Tensor], None]
    update: Callable[[], None]


def build(contender: Contender, workload: Workload, prepare: Callable[[Any], None] = lambda model: None) -> Step:
    prepare(model := workload.model().train())
    if contender.checkpointing:
        model.gradient_checkpointing_enable()
    if contender.lora:
        import peft

        model = peft.get_peft_model(model, peft.LoraConfig(r=8, target_modules="all-linear"))
    if contender.engine == "zero_ext":
        return _pipeline(model, workload, contender.budget)
    return functools.partial(_data_parallel, learner(contender, workload, model))


def learner(contender: Contender, workload: Workload, model: Any, rate: float = 1e-3) -> Learner:
    if contender.engine == "fsdp":
        optimizer = _optimizer(_fully_sharded(model), rate)

        def update() -> None:
            torch.nn.utils.clip_grad_norm_(model.parameters(), _CLIPPING)
            optimizer.step()
            optimizer.zero_grad()

        return Learner(model, torch.Tensor.backward, update)
    engines.append(engine := _engine(contender, workload, model, _optimizer(model, rate)))

    @_without_grid
    def backward(loss: torch.Tensor) -> None:
        engine.backward(loss * MICRO_BATCHES_PER_RANK)  # the engine takes their mean
        engine.step()

    return Learner(engine, backward, lambda: None)


def frozen(contender: Contender, workload: Workload, model: Any) -> Any:
    """A reference model. ZeRO-1 shards nothing of it."""
    if contender.engine == "fsdp":
        return _fully_sharded(model.requires_grad_(False), reshard_after_forward=True)
    return model.to(accelerator_device()) if contender.zero_stage == 1 else _engine(contender, workload, model, None)


def destroy_engines() -> None:
    while engines:
        engines.pop().destroy()


def _optimizer(model: Any, rate: float = 1e-3) -> torch.optim.Optimizer:
    trained = [weight for weight in model.parameters() if weight.requires_grad]
    return torch.optim.AdamW(trained, lr=rate, fused=accelerator_device().type in ("cpu", "cuda"))


def _config(micro_batches: int, zero_stage: int) -> dict[str, Any]:
    return {
        "train_micro_batch_size_per_gpu": 1,
        "gradient_accumulation_steps": micro_batches,
        "gradient_clipping": _CLIPPING,
        "zero_optimization": {"stage": zero_stage, "reduce_bucket_size": _BUCKET, "allgather_bucket_size": _BUCKET},
    }


def _pipeline(model: Any, workload: Workload, budget: int | None) -> Step:
    from zero_ext.hf.budget import expect_batch

    replicas, length = dist.get_world_size() // workload.stages, workload.shape.length
    config = _config(MICRO_BATCHES_PER_RANK * workload.stages, zero_stage=int(replicas > 1))
    config["zero_ext"] = {"pipeline": {"stages": workload.stages, "memory_budget": budget}}
    expect_batch(model, length, length, targets=0.5)  # as the Trainer learns from its dataset
    engine = zero_ext.initialize(model=model, optimizer=_optimizer(model), config=config)[0]
    engines.append(engine)
    return lambda batches: engine.train_batch(iter(batches[engine.grid.data_parallel_id :: replicas])).item()


@_without_grid
def _engine(contender: Contender, workload: Workload, model: Any, optimizer: Any) -> Any:
    config = _config(MICRO_BATCHES_PER_RANK, contender.zero_stage or 1)
    config["bf16"] = {"enabled": contender.bf16}
    if contender.scaled:
        share = min(workload.weights / _LARGE_MODEL, 1)
        config["zero_optimization"] |= {key: round(limit * share) for key, limit in _ZERO_3_LIMITS.items()}
    if contender.offload:
        host = {"device": "cpu", "pin_memory": accelerator_device().type == "cuda"}
        config["zero_optimization"] |= {"offload_param": host, "offload_optimizer": host}
        config["zero_force_ds_cpu_optimizer"] = False
    if contender.engine == "stock":
        return deepspeed.initialize(model=model, optimizer=optimizer, config=config)[0]
    pipeline = {"stages": contender.stages or workload.stages, "schedule": "ring", "memory_budget": contender.budget}
    if contender.move:
        pipeline["move"] = contender.move
    config["zero_ext"] = {"pipeline": pipeline}
    return zero_ext.initialize(model=model, optimizer=optimizer, config=config)[0]


def _fully_sharded(model: Any, **options: Any) -> Any:
    try:
        mesh = init_device_mesh(accelerator_device().type, (dist.get_world_size(),))
        for module in (*model.model.layers, model):
            fully_shard(module, mesh=mesh, **options)
    except (RuntimeError, NotImplementedError) as error:
        raise Skipped(f"It does not run here: {error}") from None
    return model


def _data_parallel(learner: Learner, batches: list[Batch]) -> float:
    world, device, targets = dist.get_world_size(), accelerator_device(), targets_in(batches)
    total = torch.zeros((), device=device)
    for batch in batches[dist.get_rank() :: world]:
        loss = learner.model(**{key: value.to(device) for key, value in batch.items()}, num_items_in_batch=targets).loss
        learner.backward(loss * world)  # gradients are averaged over the ranks
        total += loss.detach()
    learner.update()
    dist.all_reduce(total)
    return total.item()
