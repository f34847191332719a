"""The Trainer under torchrun and accelerate launch, and the examples."""

import json
import os
import re
import subprocess
import sys

import pytest
import torch

import zero_ext
from tests.gather.support import run_example
from tests.harness import ROOT, device, free_port, on_ranks
from tests.hf.pretrained import build, in_files, stored, tokenizer

SCRIPT = ROOT / "tests" / "hf" / "train.py"
SECTION = {"pipeline": {"stages": 2}}
ACCELERATE_CONFIG = """
compute_environment: LOCAL_MACHINE
distributed_type: DEEPSPEED
deepspeed_config: {zero_stage: 1}
num_processes: 2
main_process_ip: 127.0.0.1
"""


def results_of(commands, **variables):
    """Each command runs in its own folder, which stands for a node's own disk."""
    path = os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")]))
    env = {**os.environ, "PYTHONPATH": path, "GLOO_SOCKET_IFNAME": "lo", **variables}
    options = {"env": env, "text": True, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
    processes = []
    try:
        for folder, command in commands.items():
            folder.mkdir()
            processes.append(subprocess.Popen([sys.executable, "-m", *map(str, command)], cwd=folder, **options))
        output = "".join(process.communicate(timeout=200)[0] for process in processes)
    finally:
        for process in processes:
            process.terminate()
    assert not any(process.returncode for process in processes), output
    return [json.loads(text) for text in re.findall(r"result (\{.*?\})", output)]


@pytest.mark.slow
def test_torchrun_on_two_nodes_with_no_shared_disk_and_accelerate_with_the_variable(tmp_path):
    auto = dict.fromkeys(["train_micro_batch_size_per_gpu", "gradient_clipping"], "auto")
    (tmp_path / "ds.json").write_text(json.dumps({**auto, "zero_optimization": {"stage": 0}, "zero_ext": SECTION}))
    torchrun = ["torch.distributed.run", "--nnodes", 2, "--master_addr", "127.0.0.1", "--master_port", free_port()]
    nodes = {tmp_path / f"node{n}": [*torchrun, "--node_rank", n, SCRIPT, tmp_path / "ds.json"] for n in range(2)}
    first = results_of(nodes)
    assert [result["stages"] for result in first] == [2, 2]
    saved = in_files(tmp_path / "node0" / "out")
    assert all(not torch.equal(saved[name], tensor) for name, tensor in build().state_dict().items())
    assert not in_files(tmp_path / "node1" / "out")

    (tmp_path / "zero.yaml").write_text(ACCELERATE_CONFIG)
    launch = ["accelerate.commands.launch", "--config_file", tmp_path / "zero.yaml", "--main_process_port", free_port()]
    second = results_of({tmp_path / "accelerate": [*launch, SCRIPT]}, ZERO_EXT=json.dumps(SECTION))
    assert second == [pytest.approx(result, rel=1e-4) for result in first]


def chat_model(folder):
    words = tokenizer()
    words.chat_template = (
        "{% for m in messages %}{{ 'w5' if m.role == 'user' else 'w6' }} {{ m.content }} w2 {% endfor %}"
        "{{ 'w6 ' if add_generation_prompt }}"
    )
    return stored(stored(folder, words), build())


@pytest.mark.slow
@on_ranks(2)
def test_the_chat_example_in_four_bits(tmp_path):
    chat_example_resumes_and_exports(tmp_path, "--bits", 4)


@pytest.mark.any_device
@on_ranks(2)
def test_the_chat_example(tmp_path):
    chat_example_resumes_and_exports(tmp_path)


def chat_example_resumes_and_exports(tmp_path, *options):
    base = chat_model(tmp_path / "base")
    run_example("finetune_chat.py", "--model", base, "--output", tmp_path, "--steps", 4, *options)
    state = json.loads((tmp_path / "checkpoints" / "checkpoint-4" / "trainer_state.json").read_text())
    assert state["log_history"][0]["loss"] > state["log_history"][1]["loss"]
    merged, before = in_files(tmp_path / "merged"), in_files(base)
    assert {name for name in before if not torch.equal(merged[name], before[name].to(merged[name]))} == {
        n for n in before if "proj" in n
    }
    assert (tmp_path / "adapter" / "adapter_model.safetensors").exists()


@pytest.mark.any_device
@pytest.mark.parametrize("example", ["dpo", "grpo"])
@on_ranks(2, timeout=240)
def test_the_examples_with_no_import_of_ours_train_and_save(tmp_path, example):
    base = chat_model(tmp_path / "base")
    zero_ext.install()  # which the config does by itself in a new process
    run_example(f"{example}.py", "--model", base, "--output", tmp_path, "--steps", 3)
    torch.distributed.barrier()
    logs, saved = json.loads((tmp_path / "trainer_state.json").read_text())["log_history"], in_files(tmp_path)
    assert any(log.get("grad_norm") for log in logs)
    if example == "dpo":
        dtype = torch.float32 if device().type == "cpu" else torch.bfloat16
        before = {name: weight.to(dtype) for name, weight in in_files(base).items()}
        assert logs[2]["loss"] < logs[0]["loss"]
        assert saved.keys() == before.keys() and {weight.dtype for weight in saved.values()} == {dtype}
        unchanged = [name for name in before if torch.equal(saved[name], before[name])]
        assert all(dtype == torch.bfloat16 and "norm" in name for name in unchanged)  # bf16 is coarse around 1
    else:
        assert len(changed := [saved[name].any() for name in saved if "lora_B" in name]) == 4 * 7 and all(changed)
