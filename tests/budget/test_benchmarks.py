"""The fine-tuning and chunked-loss suites, with tiny settings."""

from benchmarks import chunked_loss, fine_tuning
from tests.benchmarks.test_suites import as_result, assert_reported
from tests.harness import run_ranks


def both_suites():
    fine_tuning.QUICK, fine_tuning.BUDGETS = fine_tuning.Shape(layers=6, width=64, words=256, length=32), (0.5, 2.0)
    return {
        "fine_tuning": as_result("fine_tuning", fine_tuning.run(quick=True)),
        "chunked_loss": as_result("chunked_loss", chunked_loss.run(quick=True, rounds=2)),
    }


def test_every_contender_trains_alike_and_a_budget_that_is_too_small_is_left_out(tmp_path):
    suites = run_ranks(2, both_suites)[0]
    rows = suites["fine_tuning"]["rows"]
    assert [row["engine"] for row in rows] == ["stock"] * 3 + ["fsdp"] + ["zero_ext"] * 2
    assert rows[-1]["peak_bytes"] < rows[-1]["budget"]
    assert suites["chunked_loss"]["rows"][1]["peak_ratio"] < 0.5
    assert_reported(tmp_path, suites)
