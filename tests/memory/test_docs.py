import json
import re

import pytest
import torch

from tests.harness import ROOT, on_ranks
from tests.memory.engines import batches, build, plugin_warnings, train
from zero_ext import memory_stats
from zero_ext.config.settings import Settings, parse_section

TEXT = (ROOT / "docs" / "memory.md").read_text()


def snippets(language):
    return re.findall(rf"```{language}\n(.*?)```", TEXT, re.DOTALL)


def test_the_section_shown_is_the_default():
    (section,) = snippets("json")
    assert parse_section(json.loads(f"{{{section}}}")["zero_ext"]) == Settings()


@pytest.mark.any_device
@on_ranks(2)
def test_the_snippets_run_and_every_statistic_is_documented():
    engine = build({"watch": True}, 3)
    train(engine, 3)
    names = {"__name__": "train", "__file__": "train.py", "torch": torch, "engine": engine, "batch": next(batches(1))}
    with plugin_warnings() as warnings:
        for snippet in snippets("python"):
            engine.train()
            exec(snippet, names)
    assert len(warnings) == 1
    assert [key for key in memory_stats(engine) if f"`{key}`" not in TEXT] == []
