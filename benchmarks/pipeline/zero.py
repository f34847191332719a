"""What each ZeRO stage saves and costs under a pipeline of two stages. The other ranks are its replicas."""

import functools
from collections.abc import Iterator
from typing import Any

import torch
import torch.distributed as dist

from benchmarks import Skipped, events
from benchmarks.measure import check_losses, on_gpu, take_turns, worst
from benchmarks.meters import metered, reset_peak, settle
from benchmarks.pipeline import compare
from benchmarks.pipeline.contenders import Contender, Step, build_engine
from benchmarks.pipeline.workloads import Workload, equal_layers
from benchmarks.suites import Row

STAGES = 2
# Width and sequence length.
SIZE, SIZE_ON_GPU, QUICK_SIZE = (192, 16), (1024, 256), (128, 16)
PRECISIONS = {"fp32": (torch.float32, compare.TOLERANCE), "bf16": (torch.bfloat16, 1e-2)}
# Stock refuses ZeRO-2 and ZeRO-3 under a pipeline.
FIELD = (*(("zero_ext", stage) for stage in range(4)), ("stock", 0), ("stock", 1))


def run(quick: bool, rounds: int | None = None, micro_batches: int | None = None) -> Iterator[Row]:
    world = dist.get_world_size()
    if world < 2 * STAGES or world % STAGES:
        raise Skipped(f"Two stages with replicas need an even number of ranks, 4 or more, and the job has {world}.")
    size = SIZE_ON_GPU if on_gpu() else QUICK_SIZE if quick else SIZE
    for precision in ["fp32"] if quick else PRECISIONS:
        dtype, tolerance = PRECISIONS[precision]
        if precision == "bf16":
            events.tell("notes", "In bf16, DeepSpeed's pipeline optimizer shards its state even under ZeRO-0.")
        workload = equal_layers(precision, *size, ranks=STAGES)
        data = [(inputs.to(dtype), labels) for inputs, labels in workload.batches]
        workload = workload._replace(batches=data, learning_rate=1e-3)
        yield from _compare(workload, micro_batches or 4, rounds or (3 if quick else 11), tolerance)


def _compare(workload: Workload, count: int, rounds: int, tolerance: float) -> Iterator[Row]:
    rows, steps = {}, {}
    for engine, stage in FIELD:
        name = f"{engine} ZeRO-{stage}"
        events.tell("progress", f"{workload.name}, bytes of {name}")
        steps[name], figures = _build_and_meter(workload, count, engine, stage)
        rows[name] = {"workload": workload.name, "contender": name, "engine": engine, "zero_stage": stage, **figures}
    check_losses({name: row["losses"] for name, row in rows.items()}, tolerance)
    seconds, unsharded = take_turns(steps, rounds, workload.name), next(iter(rows.values()))
    for name, row in rows.items():
        ratios = {f"{kind}_ratio": row[f"{kind}_bytes"] / unsharded[f"{kind}_bytes"] for kind in ("state", "peak")}
        yield {**row, "micro_batches": count, **ratios, **compare.timing(name, seconds)}


def _build_and_meter(workload: Workload, count: int, kind: str, stage: int) -> tuple[Step, Row]:
    """The state is all that is alive as the optimizer's step begins: every gradient is there, and no activation."""
    # DeepSpeed's default bucket holds 500 million elements, which is meant for a far larger model.
    bucket = sum(parameter.numel() for parameter in workload.layers[0].parameters()) // 4
    sharding = {"stage": stage, "reduce_bucket_size": bucket, "allgather_bucket_size": bucket // 2 * 2}
    sharding.update(stage3_prefetch_bucket_size=bucket, stage3_param_persistence_threshold=bucket // 64)
    config: dict[str, Any] = {"zero_optimization": sharding, "bf16": {"enabled": workload.name == "bf16"}}
    states, losses = [], []
    with metered() as meter:
        engine = build_engine(Contender(kind, "1f1b"), workload, count, STAGES, torch.optim.Adam, **config)
        data = workload.micro_batches(count, first=engine.grid.data_parallel_id)
        update = engine.optimizer.step

        @functools.wraps(update)
        def observed_update(*args: Any, **kwargs: Any) -> Any:
            settle()
            states.append(meter.live)
            return update(*args, **kwargs)

        def step() -> torch.Tensor:
            return engine.train_batch(iter(data))

        engine.optimizer.step = observed_update
        for _ in range(compare.CHECKED_STEPS):
            reset_peak(meter)
            losses.append(compare.loss_of(step))
        engine.optimizer.step = update
        figures = states[-1], meter.peak
    state, peak = worst(figures)
    return step, {"losses": worst(losses), "state_bytes": state, "peak_bytes": peak}
