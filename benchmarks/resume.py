"""Host memory while a checkpoint that all ranks wrote is loaded in another layout, and while it is exported."""

import os
import shutil
import tempfile
from collections.abc import Iterator
from typing import Any, NamedTuple

import deepspeed
import torch
import torch.distributed as dist
from deepspeed.utils import groups
from torch import nn

import zero_ext
from benchmarks import Skipped, events
from benchmarks.measure import check_losses, everyones
from benchmarks.meters import require_resident_peak, resident_peak
from benchmarks.suites import Row
from zero_ext.checkpoint.export import export

LAYERS, WIDTH, QUICK_WIDTH = 16, 1280, 640


class Layout(NamedTuple):
    """No stages means no pipeline."""

    stages: int | None
    zero: int

    def __str__(self) -> str:
        replicas = dist.get_world_size() // (self.stages or 1)
        return f"{self.stages or 1}x{replicas} ZeRO-{self.zero}{'' if self.stages else ' without a pipeline'}"


def run(quick: bool) -> Iterator[Row]:
    require_resident_peak()
    world, width = dist.get_world_size(), QUICK_WIDTH if quick else WIDTH
    if not 2 <= world <= LAYERS or world % 2:
        raise Skipped(f"It needs an even number of ranks, from 2 to {LAYERS}, and the job has {world}.")
    events.tell("notes", "Layouts are stages x replicas. A rank's own state is its weights, masters and Adam moments.")
    moves = {Layout(None, 3): [Layout(None, 3), Layout(None, 2), Layout(world, 0)], Layout(2, 1): [Layout(1, 3)]}
    folder = everyones(tempfile.mkdtemp(dir=".") if dist.get_rank() == 0 else None)[0]
    try:
        if not all(everyones(os.path.isdir(folder))):
            raise Skipped("The working directory must be on storage that all nodes share.")
        for source, targets in moves.items():
            engine = _start(source, width, seed=0)
            _step(engine)
            engine.save_checkpoint(folder)
            losses = {str(source): [_step(engine), _step(engine)]}
            engine.destroy()
            del engine
            for target in targets:
                yield _resume(folder, source, target, width, losses)
            yield _export(folder, source)
    finally:
        if dist.get_rank() == 0:
            shutil.rmtree(folder)


def _start(layout: Layout, width: int, seed: int) -> Any:
    groups.mpu = None  # DeepSpeed keeps the last pipeline's grid for the whole process
    torch.manual_seed(seed)
    if layout.stages:
        layers = [deepspeed.pipe.LayerSpec(nn.Linear, width, width) for _ in range(LAYERS)]
        model = zero_ext.PipelineModule(
            layers, layout.stages, loss_fn=nn.functional.mse_loss, partition_method="uniform"
        )
    else:
        model = nn.Sequential(*(nn.Linear(width, width) for _ in range(LAYERS)))
    buckets = dict.fromkeys(("reduce_bucket_size", "allgather_bucket_size", "stage3_prefetch_bucket_size"), width**2)
    config = {
        "train_micro_batch_size_per_gpu": 1,
        "gradient_clipping": 0.0,
        "zero_optimization": {"stage": layout.zero, **buckets},
    }
    return zero_ext.initialize(model=model, optimizer=torch.optim.Adam(model.parameters(), 1e-4), config=config)[0]


def _step(engine: Any) -> float:
    """All replicas get the same data, so that every layout gives the same losses."""
    layer = next(module for module in engine.module.modules() if isinstance(module, nn.Linear))
    ones = torch.ones(1, layer.in_features, device=engine.device)
    if isinstance(engine, deepspeed.PipelineEngine):
        return engine.train_batch(iter([(ones, ones)])).item()
    loss = nn.functional.mse_loss(engine(ones), ones)
    engine.backward(loss)
    engine.step()
    return loss.item()


def _state_bytes(engine: Any) -> int:
    optimizer = engine.basic_optimizer
    weights = (getattr(parameter, "ds_tensor", parameter) for parameter in engine.module.parameters())
    masters = getattr(engine.optimizer, "fp32_partitioned_groups_flat", optimizer.param_groups[0]["params"])
    moments = (tensor for state in optimizer.state.values() for tensor in state.values())
    storages = (tensor.untyped_storage() for tensor in (*weights, *masters, *moments))
    return sum({storage.data_ptr(): storage.nbytes() for storage in storages}.values())


def _resume(folder: str, source: Layout, target: Layout, width: int, losses: dict[str, list[float]]) -> Row:
    events.tell("progress", f"{source} as {target}")
    engine = _start(target, width, seed=1)
    before = _state_bytes(engine)
    rise, _ = resident_peak(lambda: engine.load_checkpoint(folder))
    peak, state = max(everyones((before + rise, _state_bytes(engine))), key=lambda pair: pair[0] / pair[1])
    check_losses({**losses, f"resumed as {target}": [_step(engine), _step(engine)]}, 1e-4)
    engine.destroy()
    return _row(source, f"resumed as {target}", peak, state)


def _export(folder: str, source: Layout) -> Row:
    figures = None
    if dist.get_rank() == 0:
        rise, result = resident_peak(lambda: export(folder, os.path.join(folder, "exported"), overwrite=True))
        figures = rise, result.size
    return _row(source, "exported", *everyones(figures)[0])


def _row(source: Layout, contender: str, peak: int, state: int) -> Row:
    figures = {"peak_bytes": peak, "state_bytes": state, "state_ratio": peak / state}
    return {"workload": str(source), "contender": contender, **figures}
