"""Each schedule's peak on a deep pipeline. The layers are narrow, so that activations are nearly all of it."""

from collections.abc import Sequence

import torch.distributed as dist

from benchmarks.pipeline import compare
from benchmarks.pipeline.contenders import ours, runnable
from benchmarks.pipeline.workloads import equal_layers
from benchmarks.suites import Row

WIDTH, LENGTH = 32, 256


def run(quick: bool, micro_batches: int | None = None, schedules: Sequence[str] | None = None) -> list[Row]:
    count = micro_batches or 2 * dist.get_world_size()
    workload = equal_layers("equal layers", WIDTH, LENGTH)
    field = runnable(ours(overlap=False), workload, count, schedules or (["v_half"] if quick else None))
    return compare.memory(workload, field, count)
