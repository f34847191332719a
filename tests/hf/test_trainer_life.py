"""Whatever a Trainer has done before, it trains as a new one would from the same weights."""

import pytest
import torch
import torch.distributed as dist

import zero_ext
from tests.harness import on_ranks
from tests.hf.pretrained import build, examples, padded, stored
from tests.hf.test_trainer import arguments, history, trainer_of
from zero_ext import ConfigError, ZeroExtError, hf

FROM_CONFIG = {
    "optimizer": {"type": "AdamW", "params": {"lr": "auto", "weight_decay": "auto", "torch_adam": True}},
    "scheduler": {
        "type": "WarmupDecayLR",
        "params": dict.fromkeys(["warmup_max_lr", "warmup_num_steps", "total_num_steps"], "auto"),
    },
}


def freeze_lower_layers(model):
    model.model.layers[:2].requires_grad_(False)
    return model


def two_phases(folder, stages, zero, config):
    """Each phase changes what the one before it saw: which layers train, the data, and the number of steps."""
    import transformers

    def load():
        """Under a ZeRO-3 config, some releases would draw other weights for a new model."""
        return freeze_lower_layers(transformers.AutoModelForCausalLM.from_pretrained(folder.parent / "base"))

    options = {"model": load, "save_strategy": "steps", "save_steps": 1}
    trainer = trainer_of(folder, stages, kind=hf.Trainer, zero=zero, config=config, num_train_epochs=1, **options)
    baseline = trainer.evaluate()["eval_loss"]
    trainer.model.model.layers[1].requires_grad_()
    trainer.train()
    first = history(trainer)
    trainer.predict(list(examples(3)))
    trainer.train(str(folder / "checkpoint-1"))
    torch.testing.assert_close(history(trainer)[:-1], first[:-1], rtol=0, atol=0, msg=lambda t: f"{folder.name}: {t}")
    trainer.model.requires_grad_()
    trainer.train_dataset = list(examples(10 * dist.get_world_size()))
    trainer.args.save_strategy = "no"
    trainer.train()
    trainer.evaluate()
    return baseline, first, history(trainer)


def by_new_trainers(folder, config):
    import transformers

    model, data = freeze_lower_layers(build()), list(examples(10 * dist.get_world_size()))
    model.model.layers[1].requires_grad_()
    options = {"kind": transformers.Trainer, "config": config, "num_train_epochs": 1}
    first = trainer_of(folder, None, lambda: model, eval_on_start=True, eval_strategy="steps", eval_steps=99, **options)
    first.train()
    trained = build()
    trained.load_state_dict(model.state_dict())
    second = trainer_of(folder, None, lambda: trained, {"train_dataset": data}, **options)
    second.train()
    second.evaluate()
    logs = history(first)
    return logs[0]["eval_loss"], [log for log in logs if "eval_loss" not in log], history(second)


@pytest.mark.slow
@pytest.mark.hf_releases
@on_ranks(2, timeout=300)
def test_any_order_gives_what_new_trainers_give(tmp_path):
    stored(tmp_path / "base", build())
    for config, setups in [({}, [(2, 0), (2, 3), (None, 2)]), (FROM_CONFIG, [(2, 2), (None, 3)])]:
        expected = by_new_trainers(tmp_path, config)
        assert expected[2][-1]["eval_loss"] != pytest.approx(expected[0], rel=3e-3)
        for stages, zero in setups:
            got = two_phases(tmp_path / f"{stages}-{zero}", stages, zero, config)
            torch.testing.assert_close(got, expected, rtol=1e-3, atol=1e-5, msg=lambda t, s=(stages, zero): f"{s}: {t}")


@on_ranks(2, timeout=240)
def test_a_split_model_goes_to_one_engine_at_a_time(tmp_path):
    groups = [{"params": list((model := build()).parameters())}]
    given = {"optimizer_cls_and_kwargs": (torch.optim.SGD, {"params": groups, "lr": 0.5})}
    first = trainer_of(tmp_path, 2, lambda: model, given, max_steps=2)
    first.train()
    old_engine = first.model_wrapped
    before = {name: weight.clone() for name, weight in hf.iter_weights(old_engine)}
    second = trainer_of(tmp_path, 2, lambda: model, given, max_steps=2, zero=2)
    second.train()
    assert history(second)[1]["learning_rate"] == 0.5
    assert first.evaluate()["eval_loss"] == pytest.approx(second.evaluate()["eval_loss"])
    assert not any(torch.equal(weight, before[name]) for name, weight in hf.iter_weights(second.model_wrapped))
    with pytest.raises(ZeroExtError, match="destroyed, or its model has been given to a newer engine"):
        old_engine.train_batch(iter([]))

    config = {"train_micro_batch_size_per_gpu": 1, "zero_ext": {"pipeline": {"stages": 1}}}
    with pytest.raises(ConfigError, match="already been split over 2 ranks"):
        zero_ext.initialize(model=model, config=config)
    model.gate = torch.nn.Linear(1, 1)
    with pytest.raises(ConfigError, match="gate.bias has been added"):
        second.train()


@on_ranks(2, timeout=240)
def test_neftune_adds_its_noise_to_training_alone(tmp_path):
    data = list(examples(8))
    args = arguments(tmp_path, 2, max_steps=1, learning_rate=0.0, neftune_noise_alpha=50.0)
    trainer = hf.Trainer(build(), args, padded, data, data)
    before = trainer.evaluate()["eval_loss"]
    clean = build()(**padded(data)).loss.item()
    trainer.train()
    assert abs(history(trainer)[0]["loss"] - clean) > 1e-2
    assert trainer.evaluate()["eval_loss"] == before
    trainer.neftune_noise_alpha = None
    trainer.train()
    assert history(trainer)[0]["loss"] == pytest.approx(clean, abs=1e-4)
