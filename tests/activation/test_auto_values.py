"""Accelerate fills in its own "auto" values, and leaves the section's alone."""

import subprocess
import sys

import pytest

from tests.harness import ROOT

SCRIPT = """
{}
import accelerate
section = {{"pipeline": {{"stages": "auto", "move": "auto"}}}}
config = {{"train_batch_size": "auto", "zero_optimization": {{"stage": 3}}, "zero_ext": section}}
plugin = accelerate.DeepSpeedPlugin(hf_ds_config=config)
plugin.deepspeed_config_process(train_batch_size=8)
assert (plugin.deepspeed_config["train_batch_size"], plugin.deepspeed_config["zero_ext"]) == (8, section)
"""


@pytest.mark.parametrize("first", ["", "import accelerate; "], ids=["after DeepSpeed", "before DeepSpeed"])
def test_accelerate_may_be_imported_at_any_time(first):
    pytest.importorskip("accelerate")
    arming = f"{first}import zero_ext.activation; zero_ext.activation.arm()"
    subprocess.run([sys.executable, "-c", SCRIPT.format(arming)], check=True, cwd=ROOT)
