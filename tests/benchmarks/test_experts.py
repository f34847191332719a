"""The suite for a model with experts, with tiny settings. It stops if its contenders' losses differ."""

import gc

import pytest

from benchmarks import experts, post_training
from benchmarks.fine_tuning import contenders, workload
from tests.benchmarks.test_suites import as_result, assert_reported, named
from tests.harness import run_ranks


def suite():
    experts.QUICK = workload.Shape(layers=2, width=64, words=128, length=24)
    workload.LAYERS_PER_STAGE = 1
    post_training.COMPLETIONS = contenders.MICRO_BATCHES_PER_RANK = workload.MICRO_BATCHES_PER_RANK = 2
    post_training.NEW_TOKENS = 3
    gc.freeze()  # so that a census has few objects to go through
    return as_result("experts", experts.run(quick=True))


@pytest.mark.slow
def test_all_ways_train_alike_and_low_rank_products_take_less_memory_than_pefts_path(tmp_path):
    result = run_ranks(2, suite, timeout=400)[0]
    assert len(result["rows"]) == 10
    peaks = named(result, "peak_bytes", "LoRA on the experts, Qwen3-MoE, 1M")
    assert peaks["zero_ext ring"] < 0.8 * peaks["zero_ext ring, PEFT's path"]
    assert_reported(tmp_path, {"experts": result})
