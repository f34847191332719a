"""The fine-tuning and chunked-loss suites, with tiny settings."""

import gc

import pytest

from benchmarks import chunked_loss, fine_tuning
from benchmarks.fine_tuning import contenders, workload
from tests.benchmarks.test_suites import as_result, assert_reported
from tests.harness import run_ranks


def both_suites():
    fine_tuning.QUICK, fine_tuning.BUDGETS = fine_tuning.Shape(layers=6, width=64, words=256, length=32), (0.5, 2.0)
    contenders.MICRO_BATCHES_PER_RANK = workload.MICRO_BATCHES_PER_RANK = 2
    gc.freeze()  # so that a census has few objects to go through
    return {
        "fine_tuning": as_result("fine_tuning", fine_tuning.run(quick=True)),
        "chunked_loss": as_result("chunked_loss", chunked_loss.run(quick=True, rounds=2)),
    }


@pytest.mark.slow
def test_every_contender_trains_alike_and_a_budget_that_is_too_small_is_left_out(tmp_path):
    suites = run_ranks(2, both_suites, timeout=300)[0]
    rows = suites["fine_tuning"]["rows"]
    peaks = {row["contender"]: row["peak_bytes"] for row in rows}
    assert list(peaks)[:-3] == [peer.name for peer in fine_tuning.PEERS] and len(peaks) == 10
    assert peaks["stock ZeRO-3, scaled"] < peaks["stock ZeRO-3"] and peaks["FSDP2, checkpointing"] < peaks["FSDP2"]
    state = rows[-1]["budget"] / 2  # a rank's even share of the weights, their gradients and Adam's moments
    assert all(0.9 * state < peak < 4 * state for peak in peaks.values()), peaks
    assert peaks["zero_ext ring"] < peaks["stock ZeRO-3"]
    assert rows[-1]["peak_bytes"] < rows[-1]["budget"]
    assert suites["chunked_loss"]["rows"][1]["peak_ratio"] < 0.5
    assert_reported(tmp_path, suites)
