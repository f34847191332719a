"""The suites for the ring's ways to move and for streaming, with tiny settings. Each stops if its losses differ."""

import gc
import json

import pytest
import torch

from benchmarks import Skipped, moving, streaming
from benchmarks.__main__ import main
from benchmarks.fine_tuning import contenders, workload
from tests.benchmarks.test_suites import as_result, assert_reported
from tests.harness import device, on_ranks, run_ranks


def ways_to_move():
    moving.QUICK = workload.Shape(layers=4, width=64, words=64, length=128)
    workload.LAYERS_PER_STAGE = 1
    contenders.MICRO_BATCHES_PER_RANK = workload.MICRO_BATCHES_PER_RANK = 1
    gc.freeze()  # so that a census has few objects to go through
    return as_result("moving", moving.run(quick=True))


@pytest.mark.slow
def test_every_way_to_move_trains_as_zero_3_does(tmp_path):
    result = run_ranks(4, ways_to_move, timeout=300)[0]
    ways = [(row["move"], row["stages"]) for row in result["rows"] if row["engine"] == "ring"]
    assert ways == 2 * [("activations", None), ("weights", None), (None, "auto"), (None, 2)]
    assert all(row["losses"][1] < row["losses"][0] and row["sent_bytes"] > 0 for row in result["rows"])
    assert [row["stages"] for row in result["rows"] if "over_better_way_quartiles" in row] == ["auto"] * 2
    assert_reported(tmp_path, {"moving": result})


@on_ranks(1, stand_in=True)
def test_copies_are_counted_by_their_direction():
    host = torch.ones(100)
    with streaming.HostCopies() as copies:
        there = host.to(device(), non_blocking=True)
        there.clone().double()
        host[:10].copy_(there[:10])
        there[:1].copy_(host[:1], non_blocking=True)
    assert (copies.uploaded, copies.downloaded, copies.blocking) == (404, 40, 40)


@on_ranks(1)
def test_streaming_says_what_it_needs_on_cpu_ranks():
    with pytest.raises(Skipped, match="--accelerator"):
        next(streaming.run(quick=True))


@pytest.mark.slow
def test_the_command_streams_on_the_stand_in_within_the_peak_of_zero_3(tmp_path):
    words = ["--suite", "streaming", "--quick", "--accelerator", "tests.benchmarks.tiny_stand_in"]
    assert main([*words, "--out", str(tmp_path)]) == 0, (tmp_path / "streaming.log").read_text()
    result = json.loads((tmp_path / "results.json").read_text())["suites"]["streaming"]
    assert "simulated" in result["setting"]["labels"] and len(result["rows"]) == 6, result["notes"]
    for offloaded, streamed, resident in (result["rows"][:3], result["rows"][3:]):
        assert streamed["peak_bytes"] <= offloaded["peak_bytes"] < resident["peak_bytes"]
        assert streamed["uploaded_bytes"] > 10 * resident["uploaded_bytes"]
        assert "ms" not in streamed and streamed["simulated_ms"] >= resident["simulated_ms"]
