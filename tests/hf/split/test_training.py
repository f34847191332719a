"""A split model with the engine's features: schedules, ZeRO, precision, adapters, optimizers, memory and errors."""

import gc
import importlib.util
from functools import partial
from unittest import mock

import deepspeed
import peft
import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F

import zero_ext
from tests.harness import Storages, allocations, on_ranks
from tests.hf.split.support import (
    MICRO_BATCHES,
    assert_trains_alike,
    case,
    config_for,
    everyones,
    sgd,
    split,
    weights_of,
    whole_loss,
    zero,
)
from tests.hf.split.tiny_models import WIDTH, micro_batches, tiny
from zero_ext.plan.schedules import SCHEDULES

llama = partial(tiny, "llama", tie_word_embeddings=True)


def checkpointed(make=llama):
    model = make()
    model.gradient_checkpointing_enable()
    return model


def adapted(**options):
    config = peft.LoraConfig(r=2, target_modules=["q_proj", "down_proj"], init_lora_weights=False, **options)
    return peft.get_peft_model(checkpointed(partial(tiny, "llama")), config)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore")
@on_ranks(2, timeout=240)
def test_schedules_checkpointing_and_adapters():
    for schedule in SCHEDULES:
        with case(schedule):
            assert assert_trains_alike(checkpointed, steps=2, schedule=schedule).schedule_name == schedule
    for options in ({}, {"use_dora": True}, {"modules_to_save": ["lm_head", "embed_tokens"]}):
        with case(options):
            assert_trains_alike(partial(adapted, **options), schedule="zb1p")

    engine = assert_trains_alike(partial(adapted, layers_to_transform=[3]), zero(1), partition=[3, 1])
    assert list(engine.stages[0].layers) == [[0, 1, 2], [3]][engine.stage_id]
    with mock.patch.object(torch.autograd, "backward", wraps=torch.autograd.backward) as run:
        engine.train_batch(iter(micro_batches(MICRO_BATCHES)))
    assert run.called == (engine.stage_id == 1)


@pytest.mark.slow
@on_ranks(4, timeout=240)
def test_replicas_under_each_zero_stage_and_precision():
    for stage, schedule in ((0, "1f1b"), (1, "zbv"), (2, "zb1p"), (3, "interleaved"), (3, "zbv")):
        with case(f"ZeRO-{stage}, {schedule}"):
            assert_trains_alike(checkpointed, zero(stage), steps=2, schedule=schedule)
    for stage, precision in ((0, "bf16"), (3, "bf16"), (1, "fp16")):
        with case(f"ZeRO-{stage}, {precision}"):
            config = zero(
                stage, **{precision: {"enabled": True, **({"loss_scale": 64} if precision == "fp16" else {})}}
            )
            tolerance = 0.05 if precision == "bf16" else 0.01
            model = assert_trains_alike(partial(tiny, "gpt2"), config, tolerance=tolerance).module.model
            assert {weight.dtype for weight in model.parameters()} == {torch.half if stage == 1 else torch.bfloat16}
    with case("a model that zero.Init has sharded over all ranks"):
        deepspeed.zero.Init(module=(model := llama()), config_dict_or_path={"train_batch_size": 4, **zero(3)})
        model.lm_head.weight.note = "kept"
        with pytest.raises(zero_ext.ConfigError, match="partition"):
            split(model, zero(3), partition=[9, 9])
        assert_trains_alike(llama, zero(3), model=model)
        assert model.lm_head.weight.note == "kept"


@on_ranks(2)
def test_evaluation_and_a_loss_of_ones_own():
    engine, whole, batches = split(llama()), llama().eval(), micro_batches(3)
    loss, logits = engine.eval_batch(iter(batches), num_micro_batches=3, return_logits="list")
    torch.testing.assert_close(loss, whole_loss(whole, batches).detach())
    unlabelled = [{key: value for key, value in batch.items() if key != "labels"} for batch in batches]
    again = engine.eval_batch(iter(unlabelled), num_micro_batches=3, compute_loss=False, reduce_output=None)
    if engine.stage_id == 1:
        torch.testing.assert_close([logits, again], [[whole(**batch).logits.detach() for batch in unlabelled]] * 2)
    counted = [{**batch, "num_items_in_batch": torch.tensor(1000)} for batch in batches]
    torch.testing.assert_close(engine.eval_batch(iter(counted), num_micro_batches=3), loss)

    def weighted(model, batch):
        weights, labels = batch.pop("weights").sqrt(), batch.pop("labels")
        losses = F.cross_entropy(model(**batch).logits[:, :-1].transpose(1, 2), labels[:, 1:], reduction="none")
        return zero_ext.LossSum((losses * weights).sum(), weights.sum())

    def with_length(model, batch):
        return model(**batch).loss, {"length": batch["input_ids"].shape[1]}

    losses = [whole(**batch).loss.detach() for batch in batches]
    step = {"num_micro_batches": 3, "objective": with_length}
    torch.testing.assert_close(engine.eval_batch(iter(batches), **step), sum(losses) / 3)
    with pytest.raises(zero_ext.ZeroExtError, match=r"returns the pair \(loss, metrics\), and this one a Tensor"):
        engine.train_batch(iter(batches), num_micro_batches=3, objective=lambda model, batch: model(**batch).loss)

    engine.module.compute_loss = weighted
    generator = torch.Generator().manual_seed(0)
    batches = micro_batches(2, shortest=600)
    batches = [{**batch, "weights": torch.rand(batch["labels"][:, 1:].shape, generator=generator)} for batch in batches]
    totals, counts = zip(*(weighted(whole, dict(batch)) for batch in batches), strict=True)
    torch.testing.assert_close(
        engine.train_batch(iter(batches), num_micro_batches=2), sum(totals).detach() / sum(counts)
    )
    batches = micro_batches(3)
    engine.train_batch(iter(batches), **step)
    lengths = [batch["input_ids"].shape[1] for batch in batches]
    assert engine.agg_additional_losses["length"].item() == pytest.approx(sum(lengths) / 3)


@on_ranks(2)
def test_optimizers_lose_the_other_stages_parameters_and_keep_their_groups():
    def groups(model):
        head = model.lm_head.weight
        return [{"params": [head], "lr": 0.1}, {"params": [p for p in model.parameters() if p is not head], "lr": 0.2}]

    def scheduler(optimizer):
        return torch.optim.lr_scheduler.LambdaLR(optimizer, [lambda step: 0.5**step, lambda step: 0.25**step])

    named = {"optimizer": {"type": "AdamW", "params": {"torch_adam": True}}}
    ways = {
        "object": lambda model: ({"optimizer": torch.optim.AdamW(groups(model))}, {}),
        "callable": lambda model: ({"optimizer": lambda _: torch.optim.AdamW(groups(model))}, zero(1)),
        "config": lambda model: ({"model_parameters": iter(groups(model))}, {**named, **zero(2)}),
    }
    for way, arguments in ways.items():
        with case(way):
            given, config = arguments(model := tiny("llama"))
            engine = zero_ext.initialize(model=model, lr_scheduler=scheduler, config=config_for(config), **given)[0]
            before = weights_of(model)
            engine.train_batch(iter(micro_batches(MICRO_BATCHES)))
            assert engine.get_lr() == [0.05, 0.05]
            assert not any(p.is_meta for group in engine.optimizer.param_groups for p in group["params"])
            for name, weight in weights_of(model).items():  # Adam's first step is as long as the rate
                rate = 0.1 if name == "lm_head.weight" else 0.2
                assert (weight - before[name]).abs().max().item() == pytest.approx(rate, rel=0.05)


@on_ranks(2)
def test_a_rank_frees_other_weights_sends_one_activation_and_pins_nothing():
    model = tiny("llama", use_cache=True)
    objects, storages = dict(model.named_parameters()), Storages(model.parameters())
    gc.disable()
    engine = split(model)
    assert storages.live_bytes() == sum(weight.nbytes for weight in engine.module.parameters())
    assert all(objects[name] is weight for name, weight in model.named_parameters())
    held = engine.module.state_dict(keep_vars=True)
    assert held.keys() == {name for name, weight in objects.items() if not weight.is_meta}
    batches = micro_batches(MICRO_BATCHES, shortest=200)
    if engine.stage_id == 0:
        message = engine.stages[0].forward(batches[0])
        assert [tensor.shape for tensor in message["tensors"]] == [(2, 200, WIDTH)] and len(message["tape"]) < 1000
    with pytest.raises(zero_ext.ZeroExtError, match="is on another stage"):
        model(**batches[0])

    def step():
        engine.train_batch(iter(batches))

    step()
    plain = allocations(step)
    model.gradient_checkpointing_enable()
    recomputed = allocations(step)
    assert max(plain.left, recomputed.left) < 2 * 200 * WIDTH and recomputed.peak < 0.8 * plain.peak


@on_ranks(2)
def test_errors_name_their_cause():
    def refused(message, model=None, config=None, **pipeline):
        model = llama() if model is None else model
        with pytest.raises(zero_ext.ZeroExtError, match=message):
            split(model, config, **pipeline)
        assert not any(weight.is_meta for weight in model.parameters())

    refused("4 stages.*3 layers", llama(depth=3), schedule="zbv")
    refused("does not divide", stages=3)
    refused("partition", partition=[1, 2])
    refused("partition needs zero_ext.pipeline.stages", stages=None, partition=[2, 2])
    refused("needs zero_ext.enabled", enabled=False)
    refused("no list of repeated layers in this Linear", torch.nn.Linear(2, 2))
    refused("multiple of 2 micro-batches", config={"gradient_accumulation_steps": 3}, schedule="interleaved")
    find = importlib.util.find_spec
    with mock.patch("importlib.util.find_spec", lambda name: None if name == "transformers" else find(name)):
        refused("needs transformers.*pip install")

    model = tiny("llama")
    model.lm_head.to("meta")
    with pytest.raises(zero_ext.ZeroExtError, match=r"lm_head\.weight is on the meta device"):
        split(model)

    engine = split(model := llama())
    with pytest.raises(zero_ext.ConfigError, match="already been split"):
        split(model, partition=[0, 4])
    ids = micro_batches(1)[0]["input_ids"]
    for batch, message in (({"input_ids": ids}, "no labels, only input_ids"), ((ids, ids), "this one is a tuple")):
        with pytest.raises(zero_ext.ZeroExtError, match=message):
            engine.train_batch(iter([batch] * MICRO_BATCHES))
    assert len(set(everyones(engine.train_batch(iter(micro_batches(MICRO_BATCHES))).item()))) == 1

    plain = zero_ext.initialize(model=(model := llama()), optimizer=sgd(model), config={"train_batch_size": 2})[0]
    assert plain.dp_world_size == 2  # and not that of the pipeline before it


@on_ranks(2)
def test_dropout_is_recomputed_and_resumed_exactly():
    def losses(engine, steps):
        return [engine.train_batch(iter(micro_batches(MICRO_BATCHES, step))).item() for step in steps]

    dropping = partial(tiny, "opt", dropout=0.3, attention_dropout=0.3, layerdrop=0.3)
    runs = []
    for make in (partial(tiny, "opt"), dropping, partial(checkpointed, dropping)):
        engine = split(make())
        torch.manual_seed(dist.get_rank())
        runs.append(losses(engine, range(2)))
    assert runs[0] != runs[1] and runs[1] == pytest.approx(runs[2], rel=1e-6)

    engine.save_checkpoint("saved")
    expected, resumed = losses(engine, range(2, 4)), split(checkpointed(dropping))
    resumed.load_checkpoint("saved")
    assert losses(resumed, range(2, 4)) == expected
