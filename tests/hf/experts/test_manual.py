"""The example and the manual's snippet, on a tiny model."""

import json
from pathlib import Path

import peft
import torch
import torch.distributed as dist
from transformers.integrations.deepspeed import unset_hf_deepspeed_config

from tests.gather.support import run_example
from tests.harness import on_ranks
from tests.hf.experts.support import folder_of, rounded
from tests.hf.pretrained import assert_loads_as, in_files, stored, tokenizer
from tests.test_manual import snippets

TEMPLATE = (
    "{% for m in messages %}{{ 'w5' if m.role == 'user' else 'w6' }} {{ m.content }} w2 {% endfor %}"
    "{{ 'w6 ' if add_generation_prompt }}"
)


@on_ranks(2, timeout=300)
def test_the_example_trains_the_experts_and_merges_them(tmp_path):
    words = tokenizer()
    words.chat_template = TEMPLATE
    base = stored(folder_of(tmp_path, "qwen3_moe"), words)
    run_example("qlora_experts.py", "--model", base, "--output", tmp_path, "--steps", 3)
    dist.barrier()
    unset_hf_deepspeed_config()  # or Transformers would load the models below into ZeRO-3's shards
    logs = json.loads((tmp_path / "adapter" / "trainer_state.json").read_text())["log_history"]
    assert logs[2]["loss"] < logs[0]["loss"]
    adapter = in_files(tmp_path / "adapter")
    assert [bool(adapter[name].any()) for name in adapter if "experts" in name and "lora_B" in name] == [True] * 4
    expected = peft.PeftModel.from_pretrained(rounded(base), tmp_path / "adapter").merge_and_unload()
    assert_loads_as(tmp_path / "merged", expected)


@on_ranks(2)
def test_the_snippet(tmp_path):
    (snippet,) = snippets("docs/experts.md", "python")
    exec(snippet, {"name": (base := folder_of(tmp_path, "qwen3_moe"))})
    assert_loads_as(Path("out/merged"), rounded(base, torch.bfloat16))
