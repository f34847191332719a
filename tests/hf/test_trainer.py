"""The Trainers as pipelines, against their parents under ZeRO on the same ranks."""

import os
import warnings
from functools import partial
from unittest import mock

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F

import zero_ext
from tests.harness import on_ranks
from tests.hf.pretrained import build, examples, in_files, padded, stored, tokenizer, with_lora
from zero_ext import ConfigError, hf

COMPARED = ("loss", "grad_norm", "learning_rate", "epoch", "eval_loss", "eval_accuracy", "train_loss")
HALF_PRECISIONS = {"bf16": torch.bfloat16, "fp16": torch.float16}


class Stream(torch.utils.data.IterableDataset):
    def __iter__(self):
        return ({key: ids[:6] for key, ids in row.items()} for row in examples(20))


def accuracy(prediction):
    targets = prediction.label_ids[:, 1:]
    return {"accuracy": (prediction.predictions.argmax(-1)[:, :-1] == targets)[targets != -100].mean()}


def arguments(folder, stages=None, zero=1, config=(), kind=None, pipeline=(), **changes):
    import transformers
    from accelerate.state import AcceleratorState, PartialState

    AcceleratorState._reset_state()
    os.environ["ACCELERATE_USE_DEEPSPEED"] = "true"
    PartialState(backend="gloo")
    auto = ["train_micro_batch_size_per_gpu", "train_batch_size", "gradient_accumulation_steps", "gradient_clipping"]
    config = {
        **dict.fromkeys(auto, "auto"),
        "zero_optimization": {"stage": zero, "reduce_bucket_size": "auto"},
        **dict(config),
    }
    if stages:
        config["zero_ext"] = {"timeout": 60, "pipeline": {"stages": stages, **dict(pipeline)}}
    usual = {
        "deepspeed": config,
        "accelerator_config": {"use_configured_state": True},
        "num_train_epochs": 2,
        "per_device_train_batch_size": 2,
        "per_device_eval_batch_size": 2,
        "gradient_accumulation_steps": 2,
        "learning_rate": 1e-2,
        "weight_decay": 0.5,
        "warmup_steps": 1,
        "max_grad_norm": 0.5,
        "logging_steps": 1,
        "save_strategy": "no",
        "dataloader_pin_memory": False,
        "report_to": "none",
        "disable_tqdm": True,
    }
    return (kind or transformers.TrainingArguments)(output_dir=str(folder), **usual | changes)


def trainer_of(folder, stages, model=None, given=(), kind=None, **changes):
    """The parent without ``stages``, and ours with. An epoch has two steps, of which the second is short."""
    import transformers

    args = arguments(folder, stages, **changes)
    data = {"train_dataset": list(examples(6 * dist.get_world_size() - 1)), "eval_dataset": list(examples(7))}
    kind = kind or (hf.Trainer if stages else transformers.Trainer)
    return kind(model=build() if model is None else model(), args=args, data_collator=padded, **data | dict(given))


def history(trainer):
    return [{key: float(log[key]) for key in COMPARED if key in log} for log in trainer.state.log_history]


def trained(trainer):
    trainer.train()
    trainer.evaluate()
    return history(trainer)


def assert_same_runs(runs, stages=2):
    expected = {name: run(None) for name, run in runs.items()}
    for name, run in runs.items():
        torch.testing.assert_close(
            run(stages), expected[name], rtol=1e-3, atol=1e-5, msg=lambda text, n=name: f"{n}: {text}"
        )


def z_loss(outputs, labels, num_items_in_batch):
    logits = outputs.logits[:, :-1]
    total = F.cross_entropy(logits.flatten(0, 1), labels[:, 1:].flatten(), reduction="sum")
    return (total + 0.01 * logits.logsumexp(-1).square().sum()) / (num_items_in_batch or len(logits))


@on_ranks(2, timeout=240)
def test_a_pipeline_gives_the_logs_of_zero(tmp_path):
    from_config = {
        "optimizer": {"type": "AdamW", "params": {"lr": "auto", "weight_decay": "auto", "torch_adam": True}},
        "scheduler": {"type": "WarmupDecayLR", "params": dict.fromkeys(["warmup_max_lr", "total_num_steps"], "auto")},
    }

    def run(**options):
        return lambda stages: trained(trainer_of(tmp_path, stages, **options))

    def with_predictions(stages):
        trainer = trainer_of(
            tmp_path,
            stages,
            given={"compute_metrics": accuracy},
            eval_strategy="epoch",
            pipeline={"schedule": "dualpipev"},
        )
        logs = trained(trainer)
        unlabelled = [{"input_ids": row["input_ids"]} for row in examples(5)]
        outputs = trainer.predict(list(examples(5)))[:2], trainer.predict(unlabelled).predictions
        return logs, torch.tensor(outputs[0][0]) / 100, torch.tensor(outputs[0][1]), torch.tensor(outputs[1]) / 100

    assert_same_runs(
        {
            "metrics and predictions": with_predictions,
            "label smoothing, with norms that no clipping needs": run(
                label_smoothing_factor=0.2, gradient_checkpointing=True, max_grad_norm=0.0
            ),
            "compute_loss_func": run(
                given={"compute_loss_func": z_loss}, config=from_config, pipeline={"schedule": "zbv"}
            ),
            "a stream, by rank": run(
                given={"train_dataset": Stream()}, max_steps=4, average_tokens_across_devices=False, optim="sgd"
            ),
            "router loss": run(model=lambda: build("mixtral", output_router_logits=True, num_local_experts=3)),
        }
    )


@pytest.mark.slow
@pytest.mark.any_device
@on_ranks(2, timeout=240)
def test_half_precision_gives_the_logs_of_zero(tmp_path):
    def run(stages, precision):
        section = {precision: {"enabled": "auto", **({"initial_scale_power": 6} if precision == "fp16" else {})}}
        # A mock of the absent GPU, without which Transformers refuses bf16.
        with mock.patch("transformers.training_args.is_torch_bf16_gpu_available", lambda: True):
            trainer = trainer_of(tmp_path, stages, config=section, **{precision: True})
        logs = trained(trainer)
        assert {param.dtype for param in trainer.model.parameters()} == {HALF_PRECISIONS[precision]}
        return logs

    expected = {precision: run(None, precision) for precision in HALF_PRECISIONS}
    for precision, logs in expected.items():
        assert logs[0]["loss"] > 1.02 * logs[3]["loss"]
        torch.testing.assert_close(run(2, precision), logs, rtol=0.01, atol=0)


@pytest.mark.slow
@pytest.mark.hf_releases
@on_ranks(2, timeout=240)
def test_sft_with_lora_gives_the_logs_and_the_adapter_of_zero(tmp_path):
    import datasets
    import peft
    import transformers
    import trl

    base = stored(tmp_path / "base", build(tie_word_embeddings=True))
    texts = [" ".join(f"w{n}" for n in row["input_ids"]) + " " for row in examples(21)]
    data = datasets.Dataset.from_list([{"text": text} for text in texts])

    routed = stored(tmp_path / "routed", build("mixtral", output_router_logits=True, num_local_experts=3))

    def run(stages, base=base, given=(), targets="all-linear", **changes):
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            trainer = (hf.SFTTrainer if stages else trl.SFTTrainer)(
                (hf if stages else transformers.AutoModelForCausalLM).from_pretrained(base),
                arguments(
                    tmp_path / f"out{stages}", stages, kind=trl.SFTConfig, bf16=False, num_train_epochs=1, **changes
                ),
                train_dataset=data,
                eval_dataset=data.select(range(7)),
                processing_class=tokenizer(),
                peft_config=peft.LoraConfig(r=4, target_modules=targets, task_type="CAUSAL_LM"),
                **dict(given),
            )
            logs = trained(trainer)
        assert sum("mean_token_accuracy" in str(each.message) for each in caught) == (
            (stages and not dist.get_rank()) or 0
        )
        trainer.save_model()
        dist.barrier()
        assert (tmp_path / f"out{stages}" / "tokenizer.json").exists()
        tokens = torch.tensor(trainer.state.log_history[0]["num_tokens"])
        return (
            logs,
            tokens.double(),
            {name: tensor / 10 for name, tensor in in_files(tmp_path / f"out{stages}").items()},
        )

    assert_same_runs(
        {
            "padded": run,
            "packed": partial(run, packing=True, max_length=24, loss_type="dft"),
            "label smoothing": partial(run, loss_type="nll", label_smoothing_factor=0.2),
            "compute_loss_func": partial(run, loss_type="nll", given={"compute_loss_func": z_loss}),
            "router loss": partial(run, base=routed, targets=["q_proj", "v_proj"]),
        }
    )


@pytest.mark.slow
@on_ranks(4, timeout=240)
def test_two_stages_by_two_replicas(tmp_path):
    def run(stages, zero):
        return trained(trainer_of(tmp_path, stages, zero=zero, model=lambda: hf.from_pretrained(tmp_path / "base")))

    import transformers

    reference = build(tie_word_embeddings=True)
    stored(tmp_path / "base", reference)
    expected = trained(trainer_of(tmp_path, None, model=lambda: reference, kind=transformers.Trainer))
    torch.testing.assert_close(run(2, zero=1), expected, rtol=1e-3, atol=1e-5)
    # Under a ZeRO-3 config, Transformers' own from_pretrained shards the model over all four ranks.
    sharded = trainer_of(tmp_path, 2, zero=3, model=lambda: type(reference).from_pretrained(tmp_path / "base"))
    torch.testing.assert_close(trained(sharded), expected, rtol=1e-3, atol=1e-5)
    sharded.save_model(tmp_path / "final")
    expected = in_files(stored(tmp_path / "expected", reference))
    torch.testing.assert_close(in_files(tmp_path / "final"), expected, rtol=0, atol=2e-3)


@pytest.mark.slow
@pytest.mark.hf_releases
@on_ranks(2, timeout=240)
def test_checkpoints_rotate_and_resume_exactly_with_dropout(tmp_path):
    saving = {"save_strategy": "steps", "save_steps": 1, "eval_strategy": "steps", "eval_steps": 1}
    for name, wrap in {"whole": lambda model: model, "lora": lambda model: with_lora(model, lora_dropout=0.3)}.items():
        options = {"model": lambda wrap=wrap: wrap(build(attention_dropout=0.3)), **saving}
        first = trainer_of(tmp_path / name, 2, save_total_limit=2, **options)
        assert first.evaluate()["eval_loss"] > 4  # splits the model before training does
        first.train()
        dist.barrier()
        assert sorted(path.name for path in (tmp_path / name).glob("check*")) == ["checkpoint-3", "checkpoint-4"]
        resumed = trainer_of(tmp_path / f"{name}_resumed", 2, **options)
        resumed.train(str(tmp_path / name / "checkpoint-3"))
        assert history(resumed)[:-1] == history(first)[:-1]
        last = [in_files(tmp_path / folder / "checkpoint-4") for folder in (name, f"{name}_resumed")]
        torch.testing.assert_close(*last, rtol=0, atol=0)

    best = trainer_of(tmp_path / "best", 2, load_best_model_at_end=True, learning_rate=0.1, **saving)
    best.train()
    losses = [log["eval_loss"] for log in history(best) if "eval_loss" in log]
    assert best.evaluate()["eval_loss"] == min(losses) < losses[-1]


@on_ranks(2, timeout=240)
def test_without_stages_and_refusals(tmp_path):
    import transformers

    def gathered_bytes(trainer):
        return sum(param.nbytes for param in trainer.model.parameters())

    zero3 = {"zero_optimization": {"stage": 3, "reduce_bucket_size": 5000, "stage3_param_persistence_threshold": 0}}
    parent, ours = (
        (trainer := trainer_of(tmp_path, None, config=zero3, kind=kind), trained(trainer))
        for kind in (transformers.Trainer, hf.Trainer)
    )
    assert ours[1] == parent[1]
    assert gathered_bytes(ours[0]) == 0 < gathered_bytes(parent[0])
    ours[0].predict(list(examples(3)))
    assert gathered_bytes(ours[0]) == 0
    ours[0].save_model(tmp_path / "final")
    torch.testing.assert_close(in_files(tmp_path / "final"), dict(hf.iter_weights(parent[0].model_wrapped)))

    whole = trainer_of(tmp_path, None, kind=hf.Trainer, max_steps=1)
    whole.train()
    if dist.get_rank() == 0:
        whole.save_model(tmp_path / "alone")
        torch.testing.assert_close(in_files(tmp_path / "alone"), whole.model.state_dict())

    class OwnLoss(hf.Trainer):
        def compute_loss(self, *args, **kwargs):
            return super().compute_loss(*args, **kwargs)

    with pytest.raises(ConfigError, match="OwnLoss's own compute_loss needs .schedule.: .ring."):
        trainer_of(tmp_path, 2, kind=OwnLoss, pipeline={"schedule": "zb1p"})
    with pytest.raises(ConfigError, match="auto_find_batch_size does not work in a pipeline"):
        trainer_of(tmp_path, 2, auto_find_batch_size=True)
    zero_ext.install()
    with pytest.raises(ConfigError, match="from zero_ext.hf import Trainer"):
        trainer_of(tmp_path, 2, kind=transformers.Trainer, pipeline={"schedule": "zb1p"}).train()
