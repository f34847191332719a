"""The examples for Whisper and for streaming, with their pretrained models."""

import json
import wave

import numpy as np
import pytest
import torch

import zero_ext
from examples import whisper
from tests.gather.support import run_example
from tests.harness import allocations, on_ranks
from tests.hf.pretrained import in_files

BUDGET = 150e6


def require_model(name):
    from transformers import AutoConfig

    try:
        AutoConfig.from_pretrained(name)
    except OSError:
        pytest.skip(f"{name} cannot be downloaded")


def losses_in(folder):
    return [
        log["loss"] for log in json.loads((folder / "trainer_state.json").read_text())["log_history"] if "loss" in log
    ]


def record(folder, rate=whisper.RATE):
    sound, text = whisper.made_up_sounds()[0]
    with wave.open(str(folder / "hum.wav"), "wb") as file:
        file.setparams((1, 2, rate, 0, "NONE", ""))
        file.writeframes((sound * 2**14).astype(np.int16).tobytes())
    (folder / "hum.txt").write_text(f"{text}\n")
    return sound / 2, text


def test_a_folder_of_recordings_is_read_or_refused(tmp_path):
    with pytest.raises(SystemExit, match=r"holds no \.wav"):
        whisper.recordings_in(tmp_path)
    sound, text = record(tmp_path)
    ((samples, transcript),) = whisper.recordings_in(tmp_path)
    assert transcript == text and np.allclose(samples, sound, atol=1e-4)
    record(tmp_path, rate=44_100)
    with pytest.raises(SystemExit, match="not 16-bit mono at 16 kHz"):
        whisper.recordings_in(tmp_path)


@pytest.mark.slow
@on_ranks(2, timeout=600)
def test_whisper_learns_saves_and_transcribes(tmp_path):
    from transformers import WhisperForConditionalGeneration

    require_model("openai/whisper-tiny")
    before = WhisperForConditionalGeneration.from_pretrained("openai/whisper-tiny").state_dict()
    zero_ext.install()  # which the config does by itself in a new process
    run_example("whisper.py", "--output", tmp_path, "--steps", 4)
    torch.distributed.barrier()
    losses = losses_in(tmp_path)
    assert sum(losses[2:]) < 0.8 * sum(losses[:2])  # two epochs
    saved = in_files(tmp_path)
    assert saved.keys() >= before.keys() - {"proj_out.weight"}  # which is tied
    assert [torch.equal(saved[name], before[name]) for name in before if "fc1.weight" in name] == [False] * 8


@pytest.mark.slow
@on_ranks(2, timeout=600, stand_in=True)
def test_lora_trains_resumes_and_merges_in_a_budget_below_the_weights(tmp_path):
    require_model("HuggingFaceTB/SmolLM2-135M-Instruct")
    options = ["--memory-budget", int(BUDGET), "--output", tmp_path, "--steps", 4]
    peaks = []
    train = zero_ext.hf.SFTTrainer.train

    def metered(*args, **kwargs):
        peaks.append(allocations(lambda: train(*args, **kwargs)).peak)

    zero_ext.hf.SFTTrainer.train = metered
    run_example("finetune_chat.py", *options)
    torch.distributed.barrier()
    first, last = losses_in(tmp_path / "checkpoints" / "checkpoint-4")
    assert last < 0.9 * first
    assert len(peaks) == 2 and max(peaks) <= BUDGET, peaks
    assert sum(weight.nbytes for weight in in_files(tmp_path / "merged").values()) > 1.7 * BUDGET
