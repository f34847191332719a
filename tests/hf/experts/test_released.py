"""QLoRA checkpoints whose experts were stored in 16 bits still resume."""

import json
from pathlib import Path

import pytest
import torch.distributed as dist

import zero_ext
from tests.harness import on_ranks
from tests.hf.experts.released import job
from tests.hf.pretrained import stored

FOLDER = Path(job.__file__).parent
LOSSES = json.loads((FOLDER / "losses.json").read_text())


@on_ranks(2)
def test_with_the_experts_skipped_training_goes_on_as_it_did(tmp_path):
    other = stored(tmp_path, job.base_model(seed=1))
    for tag, base in [("whole", other), ("adapters", FOLDER / "base")]:
        engine = job.build(base, seed=1, skipped=["experts", "lm_head"])
        engine.load_checkpoint(str(FOLDER), tag, load_module_strict=tag == "whole")
        assert job.train(engine, 3) == pytest.approx(LOSSES[dist.get_rank()], rel=1e-2), tag
        engine.destroy()


@on_ranks(2)
def test_an_unchanged_script_resumes_with_the_experts_in_four_bits(tmp_path):
    engine = job.build(FOLDER / "base", seed=1)
    engine.load_checkpoint(str(FOLDER), "adapters", load_module_strict=False)
    expected = job.train(engine, 3)
    assert expected == pytest.approx(LOSSES[dist.get_rank()], rel=0.1)
    engine.destroy()

    engine = job.build(stored(tmp_path, job.base_model(seed=1)), seed=1)
    with pytest.warns(zero_ext.errors.ZeroExtWarning, match="rounded to this model's four bits"):
        engine.load_checkpoint(str(FOLDER), "whole")
    assert job.train(engine, 3) == pytest.approx(expected, rel=1e-3)
