"""Checkpoints that the first release wrote still resume."""

import json
from pathlib import Path

import pytest

from tests.checkpoint.released import job
from tests.harness import on_ranks
from tests.pipe.trial import skipped_where_lacking

FOLDER = Path(job.__file__).parent
LOSSES = json.loads((FOLDER / "losses.json").read_text())


def resumes(name, **options):
    with skipped_where_lacking():
        engine = job.build(seed=1, **options)
    assert engine.load_checkpoint(str(FOLDER), name)[1]["epoch"] == 3
    assert job.train(engine, 3) == pytest.approx(LOSSES[name], rel=3e-3 if "fp16" in name else 1e-5), (name, options)


@on_ranks(4)
def test_in_the_layout_that_wrote_them():
    for name, options in job.RUNS.items():
        resumes(name, **options)


@on_ranks(2)
def test_on_other_ranks_stages_and_zero_stages():
    resumes("zero0_interleaved", zero=3, stages=1)
    resumes("zero0_fp16", **{**job.RUNS["zero0_fp16"], "zero": 1, "stages_per_rank": 2})
    resumes("zero1", zero=0, stages_per_rank=2)
    resumes("zero3", zero=1)
