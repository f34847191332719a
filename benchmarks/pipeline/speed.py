"""Step time on large layers, where bubbles and transfers count, and on tiny ones, where the engine's own work does."""

import os
from collections.abc import Iterator, Sequence

import torch.distributed as dist

from benchmarks.measure import everyones, on_gpu
from benchmarks.pipeline import compare
from benchmarks.pipeline.contenders import BASELINE, STOCK, TORCH, Contender, ours, runnable
from benchmarks.pipeline.workloads import equal_layers
from benchmarks.suites import Row

# Width and sequence length.
LARGE, LARGE_ON_GPU, QUICK, TINY = (384, 128), (1536, 512), (192, 64), (16, 4)
PLAIN = Contender("zero_ext", "1f1b")


def run(
    quick: bool, rounds: int | None = None, micro_batches: int | None = None, schedules: Sequence[str] | None = None
) -> Iterator[Row]:
    several_nodes = len(set(everyones(os.getenv("CROSS_RANK")))) > 1
    count = micro_batches or max(2 * dist.get_world_size(), 8 if several_nodes else 4)
    rounds = rounds or (3 if quick else 15)

    workload = equal_layers("large layers", *(LARGE_ON_GPU if on_gpu() else QUICK if quick else LARGE))
    field = runnable([*STOCK, *TORCH, PLAIN, *ours(overlap=True)], workload, count, schedules)
    yield from compare.speed(workload, field, count, rounds, with_limit=True)

    workload = equal_layers("tiny layers", *TINY)
    field = runnable([BASELINE, TORCH[0], PLAIN, PLAIN._replace(overlap=True)], workload, count, schedules)
    if len(field) > 1:
        yield from compare.speed(workload, field, count, 8 * rounds, with_limit=True)
