"""A user can see where a step's time goes."""

import csv
import time
from pathlib import Path

import pytest
import torch.distributed as dist
from torch.profiler import profile

import zero_ext
from tests.harness import on_ranks
from tests.pipe.trial import Trial


@on_ranks(8)
def test_the_slow_stage_of_eight_stands_out():
    monitor = {"csv_monitor": {"enabled": True, "output_path": "monitor", "job_name": "job"}}
    trial = Trial(count=2, config=monitor)
    trial.step()
    trial.layers[11].register_forward_hook(lambda *_: time.sleep(0.5))
    trial.step()
    stats = zero_ext.pipeline_stats(trial.engine)
    assert [(row["stage"], row["rank"], row["layers"]) for row in stats] == [
        (s, s, [2 * s, 2 * s + 1]) for s in range(8)
    ]
    assert max(stats, key=lambda row: row["busy_seconds"])["stage"] == 5 and stats[5]["busy_seconds"] >= 1
    assert all(row["waiting_seconds"] > row["busy_seconds"] for row in stats if row["stage"] != 5)
    assert all(row["transfer_seconds"] > 0 and row["peak_bytes"] > 0 for row in stats)
    if dist.get_rank() == 0:
        files = {path.stem: list(csv.reader(path.read_text().splitlines())) for path in Path("monitor").rglob("Pipe*")}
        written = {name.removeprefix("Pipeline_"): float(rows[-1][1]) for name, rows in files.items()}
        assert written.pop("grad_norm") == pytest.approx(trial.reference_norm.item(), rel=1e-3)
        assert len(written) == 8 and max(written, key=written.get) == "busy_share_stage_5"
    with pytest.raises(zero_ext.ZeroExtError, match="not a PipelineModule"):
        zero_ext.pipeline_stats(trial.engine.module)


@on_ranks(2)
def test_profiler_ranges_name_the_stage_and_the_micro_batch():
    stage = dist.get_rank()
    for reduce, which in [("step", ""), ("micro_batch", ", micro-batch 3")]:
        trial = Trial(zero=3, reduce=reduce)
        with profile() as profiler:
            trial.engine.train_batch(iter(trial.data()[0]))
        expected = [f"{what} (stage {stage}, micro-batch 3)" for what in ("forward pass", "backward pass", "transfer")]
        expected += [f"{what} (stage {stage}{which})" for what in ("gather", "reduction")]
        assert {f"zero_ext::{name}" for name in expected} <= {event.name for event in profiler.events()}
