"""A Trainer's checkpoints resume with and without a pipeline, and export as folders that load."""

import json
import shutil
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from deepspeed.utils import groups

from tests.checkpoint.released import trainer_job
from tests.harness import on_ranks
from tests.hf.pretrained import assert_loads_as, build, in_files, tokenizer, with_lora
from tests.hf.test_trainer import history, trainer_of
from zero_ext import cli, hf

peft = pytest.importorskip("peft")
RELEASED = Path(trainer_job.__file__).with_name("lora_trainer")
SAVING = {"save_strategy": "steps", "save_steps": 1}


def outcome(trainer, checkpoint=None):
    trainer.train(resume_from_checkpoint=checkpoint and str(checkpoint))
    trainer.save_model()
    dist.barrier()
    return history(trainer)[:4], in_files(Path(trainer.args.output_dir))


def with_rates(folder, stages, order, **options):
    """Each kind of matrix has its own rate, and one group is empty."""
    groups.mpu = None  # DeepSpeed keeps the last pipeline's grid for the whole process
    model, rates = with_lora(build()), {"lora_A": 1e-2, "none": 1e-6, "lora_B": 3e-2}
    parts = [{"params": [p for n, p in model.named_parameters() if part in n], "lr": rates[part]} for part in order]
    given = {"optimizer_cls_and_kwargs": (torch.optim.AdamW, {"params": parts, "eps": 1e-4})}
    return trainer_of(folder, stages, lambda: model, given, lr_scheduler_type="cosine", **options)


@pytest.mark.slow
@on_ranks(2, timeout=240)
def test_lora_resumes_between_stock_zero_and_a_pipeline():
    order = ["lora_A", "none", "lora_B"]
    expected = outcome(with_rates("stock", None, order, zero=2, **SAVING))
    resumed = outcome(with_rates("pipeline", 2, order, **SAVING), "stock/checkpoint-2")
    torch.testing.assert_close(resumed, expected, rtol=1e-3, atol=1e-5)
    rates = [torch.load(f"{each}/scheduler.pt")["base_lrs"] for each in ("stock/checkpoint-2", "pipeline/checkpoint-3")]
    assert rates == [[1e-2, 3e-2]] * 2
    resumed = outcome(with_rates("back", None, order[::-1], zero=3, kind=hf.Trainer), "pipeline/checkpoint-3")
    torch.testing.assert_close(resumed[1], expected[1], rtol=1e-3, atol=1e-5)

    expected = outcome(trainer_job.trainer("whole", 2))
    torch.testing.assert_close(expected[0], json.loads((RELEASED / "logs.json").read_text()), rtol=1e-3, atol=0)
    for stages in (2, None):
        resumed = outcome(trainer_job.trainer(f"released{stages}", stages, kind=hf.Trainer), RELEASED / "checkpoint-2")
        torch.testing.assert_close(resumed, expected, rtol=1e-3, atol=1e-5)


def export(*arguments):
    return cli.main(["export", *map(str, arguments)])


@pytest.mark.slow
@on_ranks(2, timeout=240)
def test_the_output_dir_exports_as_a_model_or_an_adapter():
    import transformers

    def adapted():
        return with_lora(build(), modules_to_save=["norm"], target_modules=["q_proj", "embed_tokens"], use_dora=True)

    def tied():
        return build("mixtral", tie_word_embeddings=True, num_local_experts=2)

    for folder, model in (("full", tied), ("lora", adapted)):
        outcome(trainer_of(folder, 2, model, {"processing_class": tokenizer()}, **SAVING))
    if dist.get_rank():
        return
    Path("full/checkpoint-10").mkdir()  # a save that did not finish
    assert export("full", "model") == export("full", "half", "--dtype", "bfloat16") == export("lora", "adapter") == 0
    assert_loads_as("model", transformers.AutoModelForCausalLM.from_pretrained("full"), rtol=0, atol=0)
    assert transformers.AutoModelForCausalLM.from_pretrained("half").dtype == torch.bfloat16
    assert transformers.AutoTokenizer.from_pretrained("model")("w5").input_ids == [5]
    assert not Path("model/trainer_state.json").exists()
    loaded, trained = (peft.PeftModel.from_pretrained(build(), each).state_dict() for each in ("adapter", "lora"))
    torch.testing.assert_close(loaded, trained, rtol=0, atol=0)

    Path("lora/checkpoint-4/adapter_model.safetensors").unlink()  # as in a script with a loop of its own
    assert export("lora", "unlisted") == 0
    loaded = peft.PeftModel.from_pretrained(build(), "unlisted").state_dict()
    torch.testing.assert_close(loaded, trained, rtol=0, atol=0)


def test_export_spares_a_model_and_writes_no_partial_one(tmp_path, capsys):
    def contents():
        return {path: path.read_bytes() for path in out.iterdir()}

    build().save_pretrained(out := tmp_path / "model")
    before = contents()
    assert export(RELEASED, out) == 1
    assert "already holds a model" in capsys.readouterr().err and contents() == before

    shutil.copytree(RELEASED, tmp_path / "bare", ignore=shutil.ignore_patterns("adapter_*"))
    assert export(tmp_path / "bare", out, "--overwrite") == 1
    assert "lacks model.embed_tokens.weight" in capsys.readouterr().err and contents() == before

    (tmp_path / "bare/checkpoint-2/config.json").write_text('{"train_batch_size": 8}')  # no model's
    assert export(tmp_path / "bare", tmp_path / "raw") == 0
    assert [path.name for path in (tmp_path / "raw").glob("[!.]*")] == ["model.safetensors"]

    assert export(RELEASED, tmp_path / "adapter") == export(RELEASED, tmp_path / "adapter", "--overwrite") == 0
    torch.testing.assert_close(in_files(tmp_path / "adapter"), in_files(RELEASED / "checkpoint-2"), rtol=0, atol=0)
