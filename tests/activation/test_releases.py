"""Releases of Transformers, PEFT and TRL that are too old."""

import re
from unittest import mock

import pytest
import torch

import zero_ext
from tests.harness import ROOT, on_ranks
from tests.hf.pretrained import build, with_lora
from zero_ext import hf


def initialize(model, **pipeline):
    config = {"train_micro_batch_size_per_gpu": 1, "zero_ext": {"pipeline": pipeline}}
    return zero_ext.initialize(model=model, optimizer=torch.optim.SGD(model.parameters(), 0.1), config=config)[0]


def refused(name):
    return pytest.raises(zero_ext.ZeroExtError, match=rf"needs {name} {hf.OLDEST[name]} or later, and 0\.1 is")


@on_ranks(1)
def test_an_old_release_is_refused_by_name_and_only_where_it_is_used(tmp_path):
    adapted = with_lora(build())
    with mock.patch("transformers.__version__", "0.1"):
        for name in hf.__all__:
            with refused("transformers"):
                getattr(hf, name)
        with refused("transformers"):
            initialize(build(), stages=1)
        initialize(build())
    with mock.patch("peft.__version__", "0.1"):
        with refused("peft"):
            initialize(adapted, stages=1)
        with refused("peft"):
            hf.save_pretrained(initialize(adapted), tmp_path / "adapter")
        assert not (tmp_path / "adapter").exists()
        initialize(build(), stages=1)
    with mock.patch("trl.__version__", "0.1"), mock.patch("peft.__version__", f"{hf.OLDEST['peft']}.dev0"):
        with refused("trl"):
            hf.SFTTrainer  # noqa: B018
        assert hf.Trainer and initialize(with_lora(build()), stages=1)


@on_ranks(1)
def test_a_release_that_lacks_a_private_name_is_refused():
    import transformers

    del transformers.Trainer._prepare_inputs
    with pytest.raises(zero_ext.ZeroExtError, match=r"hf\.Trainer needs transformers:Trainer\._prepare_inputs"):
        hf.Trainer  # noqa: B018
    assert hf.from_pretrained


def test_pip_is_told_the_same_releases():
    declared = dict(re.findall(r'"(transformers|peft|trl)>=([\d.]+)', (ROOT / "pyproject.toml").read_text()))
    assert declared == hf.OLDEST
