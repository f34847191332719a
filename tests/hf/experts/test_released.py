"""QLoRA checkpoints whose experts were stored in 16 bits still resume."""

import json
from pathlib import Path

import pytest
import torch.distributed as dist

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
