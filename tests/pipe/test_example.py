import json
import runpy
import sys

import pytest

from tests.harness import ROOT, run_ranks


def run_example():
    from transformers import AutoConfig

    try:
        AutoConfig.from_pretrained("distilbert/distilgpt2")
    except OSError:
        pytest.skip("distilbert/distilgpt2 cannot be downloaded")
    sys.argv = ["pipeline_gpt2.py", "--compare", "--schedule", "zb1p"]
    runpy.run_path(str(ROOT / "examples" / "pipeline_gpt2.py"), run_name="__main__")


def test_distilgpt2_matches_the_unsplit_models_losses(capsys):
    run_ranks(2, run_example, timeout=400)
    lines = dict(line.split(" losses: ") for line in capsys.readouterr().out.splitlines() if " losses: " in line)
    pipeline, unsplit = json.loads(lines["pipeline"]), json.loads(lines["unsplit"])
    assert len(pipeline) == 3 and pipeline[-1] < pipeline[0]
    assert pipeline == pytest.approx(unsplit, rel=1e-4)
