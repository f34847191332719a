"""What each ZeRO stage saves and costs under a pipeline of two stages. The other ranks are its replicas."""

import functools
from collections.abc import Iterator
from typing import Any

import torch
import torch.distributed as dist

from benchmarks import Skipped, events
from benchmarks.measure import bytes_sent, check_losses, on_gpu, take_turns, worst
from benchmarks.meters import metered, reset_peak, settle
from benchmarks.pipeline import compare
from benchmarks.pipeline.contenders import Contender, Step, build_engine, build_with_fsdp
from benchmarks.pipeline.workloads import Workload, equal_layers
from benchmarks.suites import Row

STAGES = 2
# Width and sequence length.
SIZE, SIZE_ON_GPU, QUICK_SIZE = (192, 16), (1024, 256), (128, 16)
PRECISIONS = {"fp32": (torch.float32, compare.TOLERANCE), "bf16": (torch.bfloat16, 1e-2)}
# The engine, the ZeRO stage and pipeline.reduce. Stock refuses ZeRO-2 and ZeRO-3 under a pipeline.
FIELD = {
    "zero_ext ZeRO-0": ("zero_ext", 0, None),
    "zero_ext ZeRO-1": ("zero_ext", 1, None),
    "zero_ext ZeRO-2": ("zero_ext", 2, "micro_batch"),
    "zero_ext ZeRO-2, reduce step": ("zero_ext", 2, "step"),
    "zero_ext ZeRO-3": ("zero_ext", 3, "micro_batch"),
    "zero_ext ZeRO-3, reduce step": ("zero_ext", 3, "step"),
    "stock ZeRO-0": ("stock", 0, None),
    "stock ZeRO-1": ("stock", 1, None),
    "torch with FSDP2": ("torch", None, "step"),
}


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
    for name, (engine, stage, reduce) in FIELD.items():
        events.tell("progress", f"{workload.name}, bytes of {name}")
        steps[name], figures = _build_and_meter(workload, count, engine, stage, reduce)
        heading = {"workload": workload.name, "contender": name, "engine": engine, "zero_stage": stage}
        rows[name] = {**heading, "reduce": reduce, **figures}
    check_losses({name: row["losses"] for name, row in rows.items()}, tolerance)
    seconds, unsharded = take_turns(steps, rounds, workload.name), next(iter(rows.values()))
    for name, row in rows.items():
        ratios = {f"{kind}_ratio": row[f"{kind}_bytes"] / unsharded[f"{kind}_bytes"] for kind in ("state", "peak")}
        if row["engine"] == "zero_ext" and row["reduce"] and not on_gpu():  # NVLink has no counter here
            longer, usual = (bytes_sent(functools.partial(steps[name], length)) for length in (4 * count, count))
            ratios["traffic_ratio"] = longer / usual
        yield {**row, "micro_batches": count, **ratios, **compare.timing(name, seconds)}


def _build(workload: Workload, count: int, kind: str, stage: int | None, reduce: str | None) -> tuple[Step, Any]:
    if kind == "torch":
        return build_with_fsdp(workload, count, STAGES)
    # DeepSpeed's default bucket holds 500 million elements, which is meant for a far larger model.
    bucket = sum(parameter.numel() for parameter in workload.layers[0].parameters()) // 4
    sharding = {"stage": stage, "reduce_bucket_size": bucket, "allgather_bucket_size": bucket // 2 * 2}
    sharding.update(stage3_prefetch_bucket_size=bucket, stage3_param_persistence_threshold=bucket // 64)
    config: dict[str, Any] = {"zero_optimization": sharding, "bf16": {"enabled": workload.name == "bf16"}}
    engine = build_engine(Contender(kind, "1f1b", reduce=reduce), workload, count, STAGES, torch.optim.Adam, **config)

    def step(length: int = count) -> torch.Tensor:
        data = iter(workload.micro_batches(length, first=engine.grid.data_parallel_id))
        return engine.train_batch(data) if length == count else engine.train_batch(data, num_micro_batches=length)

    return step, engine.optimizer


def _build_and_meter(workload: Workload, count: int, *contender: Any) -> tuple[Step, Row]:
    """The state is all that is alive as the optimizer's step begins: every gradient is there, and no activation."""
    states, losses = [], []
    with metered() as meter:
        step, optimizer = _build(workload, count, *contender)
        update = optimizer.step

        @functools.wraps(update)
        def observed_update(*args: Any, **kwargs: Any) -> Any:
            settle()
            states.append(meter.live)
            return update(*args, **kwargs)

        optimizer.step = observed_update
        for _ in range(compare.CHECKED_STEPS):
            reset_peak(meter)
            losses.append(compare.loss_of(step))
        optimizer.step = update
        figures = states[-1], meter.peak
    state, peak = worst(figures)
    return step, {"losses": worst(losses), "state_bytes": state, "peak_bytes": peak}
