"""The example on pretrained models, each rank reading its own weights, against the same models unsplit."""

import json
import runpy
import sys

import pytest

from tests.harness import ROOT, run_ranks
from tests.hf.pretrained import build, stored, tokenizer


def run_example(name, schedule):
    from transformers import AutoConfig

    try:
        AutoConfig.from_pretrained(name)
    except OSError:
        pytest.skip(f"{name} cannot be downloaded")
    sys.argv = ["pipeline_gpt2.py", "--model", name, "--compare", "--schedule", schedule, "--steps", "2"]
    runpy.run_path(str(ROOT / "examples" / "pipeline_gpt2.py"), run_name="__main__")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "schedule"), [("distilbert/distilgpt2", "zb1p"), ("HuggingFaceTB/SmolLM2-135M-Instruct", "zbv")]
)
def test_the_example_matches_the_unsplit_models_losses(name, schedule, capsys):
    run_ranks(2, run_example, name, schedule, timeout=400)
    assert_same_losses(capsys, falls_to=0.95)


def run_on_a_tiny_model(folder):
    run_example(str(stored(stored(folder, tokenizer()), build())), "interleaved")


def test_the_example_on_the_stand_in_accelerator(tmp_path, capsys):
    run_ranks(2, run_on_a_tiny_model, tmp_path, stand_in=True)
    assert_same_losses(capsys, falls_to=0.99)


def assert_same_losses(capsys, falls_to):
    lines = dict(line.split(" losses: ") for line in capsys.readouterr().out.splitlines() if " losses: " in line)
    pipeline, unsplit = json.loads(lines["pipeline"]), json.loads(lines["unsplit"])
    assert len(pipeline) == 2 and pipeline[1] < falls_to * pipeline[0]
    assert pipeline == pytest.approx(unsplit, rel=1e-4)
