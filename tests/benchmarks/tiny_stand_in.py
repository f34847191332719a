"""For ``--accelerator``: the stand-in, and the smallest model whose layers still outweigh a step's activations."""

import tests.harness.stand_in.device  # noqa: F401
from benchmarks import streaming
from benchmarks.fine_tuning import contenders, workload

streaming.QUICK = workload.Shape(layers=12, width=128, words=64, length=8)
contenders.MICRO_BATCHES_PER_RANK = workload.MICRO_BATCHES_PER_RANK = 1
