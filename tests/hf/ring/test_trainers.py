"""Unchanged Trainers under the ring, against the same Trainers under ZeRO on the same ranks."""

import pytest
import torch

import zero_ext
from tests.harness import on_ranks
from tests.hf.pretrained import build, examples, in_files, padded, stored, tokenizer, with_lora
from tests.hf.ring.test_training import t5
from tests.hf.test_trainer import arguments, trainer_of
from zero_ext import hf

TIMES = ("runtime", "per_second", "time")


def logs_of(trainer, is_split):
    trainer.train()
    if trainer.eval_dataset is not None:
        trainer.evaluate()
    models = [getattr(trainer, name, None) for name in ("model", "ref_model", "teacher_model")]
    for model in filter(None, models):
        assert any(weight.is_meta for weight in model.parameters()) == is_split
    logs = trainer.state.log_history
    assert logs[0]["grad_norm"] > 0
    return [{key: float(value) for key, value in log.items() if not any(t in key for t in TIMES)} for log in logs]


def assert_same_logs(runs):
    expected = {name: logs_of(make(None), False) for name, make in runs.items()}
    zero_ext.install()
    for name, make in runs.items():
        torch.testing.assert_close(
            logs_of(make(2), True), expected[name], rtol=2e-3, atol=1e-4, msg=lambda text, n=name: f"{n}: {text}"
        )


def words(ids):
    return "".join(f"w{n} " for n in ids)


def by_trl(folder, name, row, model=None, given=dict, evaluates=True, **changes):
    import datasets
    import transformers
    import trl

    base = stored(folder / name, build())
    data = datasets.Dataset.from_list([row(each["input_ids"]) for each in examples(16)])

    def make(stages):
        kind = getattr(trl, f"{name}Config")
        zero = 3 if stages else 1  # under ZeRO-3's config, the model is loaded in shards and TRL gathers weights
        args = arguments(folder / "out", stages, zero, kind=kind, bf16=False, max_steps=2, warmup_steps=0, **changes)
        transformers.set_seed(0)
        policy = (model or transformers.AutoModelForCausalLM.from_pretrained)(base)
        sets = {"train_dataset": data, "eval_dataset": data.select(range(4)) if evaluates else None}
        return getattr(trl, f"{name}Trainer")(policy, args=args, processing_class=tokenizer(), **sets, **given())

    return make


def pair(ids):
    return {"prompt": words(ids[:2]), "chosen": words(ids[2:]), "rejected": words(ids[:1:-1])}


def completion(ids):
    return {"prompt": words(ids[:2]), "completion": words(ids[2:])}


def prompt(ids):
    return {"prompt": words(ids[:-3])}


def lora():
    import peft

    return {"peft_config": peft.LoraConfig(r=4, target_modules="all-linear", task_type="CAUSAL_LM")}


@pytest.mark.slow
@on_ranks(2, timeout=300)
def test_a_subclass_that_reads_logits_and_calls_twice(tmp_path):
    import transformers

    def subclass(parent):
        class Consistent(parent):
            def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
                first, second = model(**inputs), model(inputs["input_ids"].flip(0))
                loss = first.loss + (first.logits - second.logits).square().mean()
                return (loss, first) if return_outputs else loss

        return Consistent

    def ours(stages):
        kind = subclass(hf.Trainer if stages else transformers.Trainer)
        return trainer_of(tmp_path, stages, kind=kind, pipeline={"schedule": "ring"}, gradient_checkpointing=True)

    assert_same_logs(
        {
            "stock": lambda stages: trainer_of(tmp_path, stages, kind=subclass(transformers.Trainer), zero=2),
            "ours": ours,
        }
    )


@pytest.mark.slow
@on_ranks(2, timeout=400)
def test_supervised_and_preference_trainers(tmp_path):
    import transformers

    def scorer(base):
        return transformers.AutoModelForSequenceClassification.from_pretrained(base, num_labels=1)

    assert_same_logs(
        {
            "sft": by_trl(tmp_path, "SFT", completion),
            "dpo": by_trl(tmp_path, "DPO", pair),
            "dpo with adapters": by_trl(tmp_path / "lora", "DPO", pair, given=lora),
            "kto": by_trl(tmp_path, "KTO", lambda ids: {**completion(ids), "label": ids[0] % 2 == 0}),
            "reward": by_trl(tmp_path, "Reward", pair, scorer),
        }
    )


@pytest.mark.slow
@pytest.mark.parametrize("adapters", [dict, lora])
@on_ranks(2, timeout=400)
def test_trainers_that_generate(tmp_path, adapters):
    import transformers

    def spread(completions, **_):
        return [sum(map(ord, text)) % 7 / 7 for text in completions]

    def rewarded():
        return {"reward_funcs": spread, **adapters()}

    def taught():
        return {"teacher_model": transformers.AutoModelForCausalLM.from_pretrained(teacher), **adapters()}

    teacher = stored(tmp_path / "teacher", build(num_hidden_layers=2))
    short = {"max_completion_length": 4, "evaluates": False}
    assert_same_logs(
        {
            "grpo": by_trl(tmp_path, "GRPO", prompt, given=rewarded, num_generations=2, beta=0.1, **short),
            "rloo": by_trl(tmp_path, "RLOO", prompt, given=rewarded, num_generations=2, **short),
            "distillation": by_trl(tmp_path, "Distillation", prompt, given=taught, **short),
        }
    )


@pytest.mark.slow
@on_ranks(2, timeout=240)
def test_predict_with_generate(tmp_path):
    import transformers

    def predictions(stages):
        options = {"predict_with_generate": True, "generation_max_length": 6, "max_steps": 1, "warmup_steps": 0}
        args = arguments(tmp_path, stages, kind=transformers.Seq2SeqTrainingArguments, **options)
        trainer = transformers.Seq2SeqTrainer(t5(), args, padded, data := list(examples(8)))
        trainer.train()
        assert any(weight.is_meta for weight in trainer.model.parameters()) == bool(stages)
        return trainer.predict(data).predictions.tolist()

    expected = predictions(None)
    zero_ext.install()
    assert predictions(2) == expected and len(expected) == 8


@on_ranks(2)
def test_a_stock_trainer_saves_an_adapter_below_zero_3(tmp_path):
    import transformers

    def saved(stages):
        model = with_lora(build(), modules_to_save=["lm_head"])
        trainer = trainer_of(tmp_path, stages, lambda: model, kind=transformers.Trainer, max_steps=2, optim="sgd")
        trainer.train()
        trainer.save_model(folder := tmp_path / f"saved{stages}")
        torch.distributed.barrier()
        return in_files(folder)

    expected = saved(None)
    assert all(tensor.any() for tensor in expected.values())  # half of them start as zeros
    zero_ext.install()
    torch.testing.assert_close(saved(2), expected, rtol=1e-3, atol=1e-8)
