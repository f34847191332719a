"""The suites for DPO and GRPO and for long rows, with tiny settings. Each stops if its contenders' losses differ."""

import gc

import pytest

from benchmarks import long_rows, post_training
from benchmarks.fine_tuning import contenders, workload
from tests.benchmarks.test_suites import as_result, assert_reported
from tests.harness import run_ranks


def suite():
    post_training.QUICK, workload.LAYERS_PER_STAGE = workload.Shape(layers=4, width=64, words=128, length=32), 1
    post_training.COMPLETIONS = contenders.MICRO_BATCHES_PER_RANK = workload.MICRO_BATCHES_PER_RANK = 2
    post_training.NEW_TOKENS = 3
    gc.freeze()  # so that a census has few objects to go through
    return as_result("post_training", post_training.run(quick=True))


@pytest.mark.slow
def test_the_ring_trains_as_its_peers_do_in_less_memory_than_zero_3(tmp_path):
    result = run_ranks(2, suite, timeout=300)[0]
    rings = [row for row in result["rows"] if row["engine"] == "ring"]
    assert len(result["rows"]) == 9 and [row["peak_ratio"] < 1 for row in rings] == [True] * 3
    assert rings[-1]["tokens_per_second"] and len(rings[-1]["over_scaled_quartiles"]) == 2
    assert_reported(tmp_path, {"post_training": result})


def rows_in_a_budget():
    long_rows.QUICK, long_rows.BUDGET = workload.Shape(layers=2, width=64, words=512, length=128), 3.5
    contenders.MICRO_BATCHES_PER_RANK = workload.MICRO_BATCHES_PER_RANK = workload.LAYERS_PER_STAGE = 1
    contenders._BUCKET, long_rows._TILES = 10_000, 3
    gc.freeze()
    return as_result("long_rows", long_rows.run(quick=True))


@pytest.mark.slow
def test_the_longest_rows_have_run_within_the_budget(tmp_path):
    result = run_ranks(2, rows_in_a_budget, timeout=300)[0]
    rows = result["rows"][:4]
    assert all(0.8 * row["budget"] < row["peak_bytes"] <= row["budget"] for row in rows), rows
    assert all(row["tokens_ratio"] > 1 for row in rows[1:])
    assert_reported(tmp_path, {"long_rows": result})
