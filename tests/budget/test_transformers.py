"""Balance, the chunked loss and the budget for split models, and ``zero-ext plan``."""

import peft
import pytest
import torch
import transformers

import zero_ext
from benchmarks.measure import everyones
from tests.budget.measuring import PeakMeter
from tests.harness import on_ranks
from zero_ext.budget.estimate import BatchShape, Precision, estimate
from zero_ext.budget.planner.costs import CPU
from zero_ext.config.settings import PipelineSettings
from zero_ext.hf.budget import architecture_of
from zero_ext.hf.replay.checks import parse
from zero_ext.pipe.budget.placing import choose_layout

SHAPE = {"hidden_size": 64, "intermediate_size": 224, "num_attention_heads": 4, "num_key_value_heads": 2}


def model_of(kind="llama", words=256, layers=6, **changes):
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(kind, vocab_size=words, num_hidden_layers=layers, **SHAPE, **changes)
    return transformers.AutoModelForCausalLM.from_config(config)


def start(model, **pipeline):
    config = {"train_micro_batch_size_per_gpu": 2, "gradient_accumulation_steps": 4}
    config["zero_ext"] = {"pipeline": {"stages": 2, **pipeline}}
    optimizer = torch.optim.AdamW([parameter for parameter in model.parameters() if parameter.requires_grad])
    return zero_ext.initialize(model=model, optimizer=optimizer, config=config)[0]


def train(engine, length=192):
    ids = torch.randint(256, (4, 2, length), generator=torch.Generator().manual_seed(length))
    return engine.train_batch({"input_ids": rows, "labels": rows} for rows in ids).item()


@on_ranks(2)
def test_stages_are_balanced_by_what_their_layers_cost():
    def partition(model, targets=1.0, **pipeline):
        settings = PipelineSettings(stages=2, **pipeline)
        config = parse({"train_micro_batch_size_per_gpu": 1, "gradient_accumulation_steps": 8}, replicas=1)
        layout, _ = choose_layout(
            architecture_of(model, model.model.layers), BatchShape(128, 128, targets), settings, config
        )
        return layout.partition

    with torch.device("meta"):
        small_head, large_head, frozen = model_of(layers=12), model_of(words=4096, layers=12), model_of(layers=12)
    assert partition(small_head) == (6, 6)
    assert partition(large_head)[0] > partition(large_head, targets=0.2)[0] >= 6
    frozen.model.embed_tokens.requires_grad_(False)
    frozen.model.layers[:6].requires_grad_(False)
    assert partition(frozen) == (8, 4)  # six frozen layers cost what two others do
    assert partition(large_head, partition=[1, 11]) == (1, 11)
    for wrong, message in [([4, 4], "makes 8 layers"), ([4, 4, 4], "for 3 stages")]:
        with pytest.raises(zero_ext.ConfigError, match=message):
            partition(small_head, partition=wrong)


@on_ranks(2)
def test_soft_capped_logits_are_never_whole():
    meter = PeakMeter()
    engine = start(model_of("gemma2", words=8192, layers=2, head_dim=16), partition=[2, 0])
    train(engine, 8)
    idle = meter.peak_of(lambda: train(engine, 8))
    logits = 2 * 512 * 8192 * 4
    grown = meter.peak_of(lambda: train(engine, 512)) - idle
    assert engine.stage_id == 0 or grown < logits / 4


@pytest.mark.parametrize("lora", [False, True])
@on_ranks(2)
def test_a_budget_is_kept_and_changes_no_loss(lora):
    def make():
        model = model_of(tie_word_embeddings=True, use_cache=False)
        return peft.get_peft_model(model, peft.LoraConfig(target_modules="all-linear")) if lora else model

    unplanned = start(make())
    wanted, meter, budget = [train(unplanned) for _ in range(2)], PeakMeter(), 9e6 if lora else 11e6
    engine, losses = start(make(), memory_budget=budget), []
    peaks = [meter.peak_of(lambda: losses.append(train(engine))) for _ in range(2)]
    plan = engine.budget.plan
    assert losses == pytest.approx(wanted, rel=1e-5)
    assert plan.choice_of(0).recomputed and len(set(everyones(plan))) == 1
    assert max(peaks) <= budget and peaks[1] == pytest.approx(plan.ranks[engine.stage_id].peak, rel=0.1)

    layers = (engine.module.model.get_base_model() if lora else engine.module.model).model.layers
    estimated = estimate(architecture_of(engine.module.model, layers), BatchShape(384, 192), Precision(4, 4), CPU)
    measured = engine.budget.costs[-1].blocks[-2]
    assert estimated.layers[-1].block.saved == pytest.approx(measured.saved, rel=0.25 if lora else 0.1)


@on_ranks(2)
def test_a_script_may_change_the_schedule_and_survive_a_failed_fetch():
    def failing():
        raise ValueError("on purpose")

    engine, usual = (start(model_of(), schedule="1f1b", **budget) for budget in ({"memory_budget": "1GB"}, {}))
    for schedule in ("1f1b", "zb1p"):  # the first fetch fails before anything is measured
        engine.set_schedule(schedule)
        with pytest.raises((ValueError, zero_ext.PipelineStepError), match="on purpose"):
            engine.train_batch(failing)
        assert train(engine, 16) == pytest.approx(train(usual, 16), rel=1e-4)
        assert engine.schedule_name == engine.budget.plan.mode.schedule == schedule
    assert engine.global_steps == 2
