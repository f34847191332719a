"""The DPO and GRPO suite, with tiny settings. It stops by itself if the contenders' losses differ."""

import gc

from benchmarks import post_training
from benchmarks.fine_tuning import contenders, workload
from tests.benchmarks.test_suites import as_result, assert_reported
from tests.harness import run_ranks


def suite():
    post_training.QUICK = workload.Shape(layers=6, width=64, words=256, length=32)
    post_training.COMPLETIONS = contenders.MICRO_BATCHES_PER_RANK = workload.MICRO_BATCHES_PER_RANK = 2
    post_training.NEW_TOKENS = 3
    gc.freeze()  # so that a census has few objects to go through
    return as_result("post_training", post_training.run(quick=True))


def test_the_ring_trains_as_its_peers_do_in_less_memory_than_zero_3(tmp_path):
    result = run_ranks(2, suite, timeout=300)[0]
    rings = [row for row in result["rows"] if row["engine"] == "ring"]
    assert len(result["rows"]) == 8 and [row["peak_ratio"] < 1 for row in rings] == [True, True]
    assert rings[1]["tokens_per_second"] and len(result["targets"]) >= 6
    assert_reported(tmp_path, {"post_training": result})
