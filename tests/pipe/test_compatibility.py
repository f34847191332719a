"""Every cell of the manual's table of what works with what."""

import deepspeed
import pytest

import zero_ext
from tests.harness import ROOT, on_ranks
from tests.pipe import test_tensor_and_expert_parallel as parallel
from tests.pipe.trial import ALL_SCHEDULES, PRECISIONS, Trial, adam, require_exact_stock

PAGE = (ROOT / "docs" / "compatibility.md").read_text()
ROWS = [line.strip("| ").split(" | ") for line in PAGE.splitlines() if line.count("|") == 6][2:]
TABLE = {feature.strip("`"): cells for feature, *cells in ROWS}


def offload(device):
    return {"zero_optimization": {"offload_optimizer": {"device": device}}}


OPTIONS = {
    **{schedule: {"schedule": schedule, "optimizer": adam} for schedule in ALL_SCHEDULES},
    "reduce: step": {"reduce": "step", "optimizer": adam},
    "bf16": {"precision": "bf16"},
    "fp16": {"precision": "fp16"},
    "torch_autocast": {"precision": "autocast"},
    "activation checkpointing": {"activation_checkpoint_interval": 1},
    "optimizer offload to CPU": {"config": offload("cpu"), "optimizer": adam},
    "offload to NVMe": {"config": offload("nvme")},
    "features of stock's executor": {"config": {"compile": {"deepcompile": True}}, "clip": 0.0},
}


def train(feature, zero):
    if feature == "tensor parallelism":
        engine, reference = parallel.sliced_engine("1f1b", zero)
        for step in range(2):
            parallel.train_sliced(engine, reference, step)
    elif feature.startswith("MoE"):
        routed, extra, tolerance = ([2], PRECISIONS["bf16"], 0.03) if "bf16" in feature else ([1, 2], {}, 1e-4)
        engine, reference, _ = parallel.expert_engine("1f1b", zero, 2, routed, **extra)
        parallel.train_routed(engine, reference, tolerance)
    else:
        trial = Trial(**{"ranks": 2, "zero": zero, "tied": True, "clip": 0.5, **OPTIONS[feature]})
        trial.run()
        engine = trial.engine
    return engine


@pytest.mark.slow
@pytest.mark.parametrize("feature", TABLE)
@on_ranks(4)
def test_a_row(feature):
    for zero, cell in enumerate(TABLE[feature]):
        if cell == "refused":
            with pytest.raises(zero_ext.ZeroExtError, match="ZeRO|bf16"):
                train(feature, zero)
        elif cell == "stock":
            require_exact_stock()
            with pytest.warns(zero_ext.ZeroExtWarning, match="own executor"):
                assert type(train(feature, zero)) is deepspeed.PipelineEngine
        elif cell != "-":
            assert cell == "yes" and isinstance(train(feature, zero), zero_ext.PipelineEngine)
