"""Peak and held bytes on three kinds of model, and whether the peak follows the number of micro-batches."""

from collections.abc import Iterator, Sequence

import torch.distributed as dist

from benchmarks.pipeline import compare, workloads
from benchmarks.pipeline.contenders import STOCK, TORCH, ours, runnable
from benchmarks.suites import Row

MODELS = (workloads.large_vocabulary, workloads.large_activations, workloads.large_inputs)
LENGTH, QUICK_LENGTH = 128, 32
QUICK_SCHEDULES = ("1f1b", "dualpipev")


def run(quick: bool, micro_batches: int | None = None, schedules: Sequence[str] | None = None) -> Iterator[Row]:
    count = micro_batches or 4 * dist.get_world_size()
    length = QUICK_LENGTH if quick else LENGTH
    schedules = schedules or (QUICK_SCHEDULES if quick else None)
    for model in MODELS:
        workload = model(length)
        field = runnable([*STOCK, *TORCH, *ours(overlap=False)], workload, count, schedules)
        yield from compare.memory(workload, field, count)

    workload = workloads.equal_layers("equal layers", 32, length)
    field = runnable(ours(overlap=False) + (() if quick else ours(overlap=True)), workload, count, schedules)
    for few, many in zip(*(compare.memory(workload, field, each) for each in (count, 10 * count)), strict=True):
        yield {**few, "tenfold_ratio": many["peak_bytes"] / few["peak_bytes"]}
