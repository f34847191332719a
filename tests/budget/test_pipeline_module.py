"""The budget and the chunked loss on a ``PipelineModule``, against the same model in one process."""

import contextlib
import io
import re

import pytest
import torch
import torch.distributed as dist
from torch import nn

import zero_ext
from benchmarks.measure import everyones
from tests.budget.measuring import PeakMeter
from tests.harness import on_ranks
from tests.pipe.trial import Block, Trial, module_for, token_loss, tokens
from zero_ext.config.sizes import parse_bytes

WIDTH, WORDS = 64, 50


@on_ranks(2)
def test_the_chunked_loss_trains_exactly():
    for schedule, options in [
        ("1f1b", {"tied": True}),
        ("zb1p", {"precision": "fp16"}),
        ("zbv", {"tied": True, "precision": "autocast"}),
        ("1f1b", {"ranks": 1, "zero": 3, "precision": "bf16"}),
        ("1f1b", {"ranks": 1, "zero": 3, "tied": True, "activation_checkpoint_interval": 1}),
    ]:
        loss_fn = zero_ext.CrossEntropyLoss()
        trial = Trial(schedule, loss_fn=loss_fn, **options)
        trial.loss_fn = token_loss
        trial.run()
        assert any(everyones(loss_fn._head is not None and loss_fn._head.is_chunked))
        _, logits = trial.engine.eval_batch(iter(tokens(trial.count)), return_logits=True)
        assert logits is None or type(logits) is torch.Tensor


class Counted(Block):
    calls = 0

    def forward(self, x):
        Counted.calls += 1
        return super().forward(x)


def build(budget, kind="1f1b", layers=None, zero=0, ranks=None, pipeline=None, **options):
    torch.manual_seed(0)
    layers = layers() if layers else [Counted(WIDTH) for _ in range(10)]
    layers = [nn.Embedding(WORDS, WIDTH), *layers, nn.Linear(WIDTH, WORDS)]
    module = module_for(kind, layers, ranks, loss_fn=zero_ext.CrossEntropyLoss(), **options)
    config = {
        "train_micro_batch_size_per_gpu": 4,
        "gradient_accumulation_steps": 4,
        "zero_optimization": {"stage": zero, "reduce_bucket_size": 10000, "stage3_param_persistence_threshold": 0},
        "zero_ext": {"pipeline": {"memory_budget": budget, **(pipeline or {})}},
    }
    return zero_ext.initialize(model=module, optimizer=torch.optim.Adam(module.parameters()), config=config)[0]


def train(engine, *lengths):
    return engine.train_batch(iter(tokens(4, engine.grid.data_parallel_id, lengths, size=4))).item()


def recomputed(engine):
    return sum(len(choice.recomputed) for rank in engine.budget.plan.ranks for choice in rank.choices)


def smallest_in(refusal):
    return re.search(r"smallest budget that can is (.*?B\]?)\.", str(refusal.value)).group(1)


@on_ranks(2)
def test_the_peak_is_predicted_and_kept_as_batches_grow():
    meter, budget, printed = PeakMeter(), 6.5e6, io.StringIO()
    engine, counts = build(budget), []
    for lengths in [(40,), (128,), (100, 200, 128, 30)]:
        with contextlib.redirect_stdout(printed):
            peak = meter.peak_of(lambda: train(engine, *lengths))  # noqa: B023
        assert peak <= budget
        counts.append(recomputed(engine))
    assert 0 == counts[0] < counts[1] < counts[2]
    assert meter.peak_of(lambda: train(engine, 200)) == pytest.approx(
        engine.budget.plan.ranks[engine.stage_id].peak, rel=0.1
    )
    assert len(set(everyones(engine.budget.plan))) == 1
    assert printed.getvalue().count("recomputed  tiled") == (3 if dist.get_rank() == 0 else 0)

    Counted.calls = 0
    train(engine, 40)
    assert Counted.calls == 4 * 5, "short micro-batches need no recomputation"

    data = iter(tokens(4, lengths=(2000,), size=4) + tokens(4, lengths=(40,), size=4))
    with pytest.raises(zero_ext.ConfigError, match="shorter micro-batches"):
        engine.train_batch(data)
    assert engine.train_batch(data).isfinite() and not list(data)


@on_ranks(2)
def test_the_same_input_gives_the_same_plan_and_tiles_come_after_recomputing():
    def plan_within(budget):
        train(engine := build(budget), 128)
        return engine.budget.plan

    plan = plan_within(5e6)
    assert plan == plan_within(5e6) and plan.choice_of(0).recomputed
    assert not any(choice.is_tiled for rank in plan.ranks for choice in rank.choices)


@on_ranks(2)
def test_a_refusal_names_the_smallest_budget():
    with pytest.raises(zero_ext.ConfigError, match="cannot be met") as refusal:
        train(build("1MB", "zbv"), 128)
    smallest, meter = parse_bytes(smallest_in(refusal)), PeakMeter()
    engine = build(smallest, "zbv")
    assert all(meter.peak_of(lambda: train(engine, 128)) <= smallest for _ in range(2))
    with pytest.raises(zero_ext.ConfigError, match="cannot be met"):
        train(build(smallest * 0.98, "zbv"), 128)
    with pytest.raises(zero_ext.ConfigError, match="has 3 sizes"):
        build(["1GB"] * 3)
    with pytest.raises(zero_ext.ConfigError, match="memory_budget needs zero_ext's pipeline engine"):
        zero_ext.initialize(model=Block(), config={"zero_ext": {"pipeline": {"memory_budget": "1GB"}}})


def delicate_layers():
    """Recomputing a batch norm would update its statistics twice, and an in-place layer cannot be recomputed."""

    def group():
        normed = nn.Sequential(Block(WIDTH), nn.BatchNorm1d(128))
        return [Block(WIDTH), nn.Sequential(nn.Dropout(0.2), Block(WIDTH)), normed, nn.ReLU(inplace=True), Block(WIDTH)]

    return [*group(), *group()]


@on_ranks(2)
def test_a_plan_changes_no_update_and_no_choice_of_the_users():
    def outcome(budget, **options):
        engine = build(budget, layers=delicate_layers, pipeline={"schedule": "1f1b"}, **options)
        losses = [train(engine, 128) for _ in range(2)]
        return engine, [losses, torch.get_rng_state(), engine.module.state_dict()]

    for options in ({}, {"seed_layers": True}):
        engine, planned = outcome("6.5MB", **options)
        assert recomputed(engine) and engine.schedule_name == "1f1b"
        torch.testing.assert_close(planned, outcome(None, **options)[1], rtol=0, atol=0)

    engine = build("1GB", activation_checkpoint_interval=2)
    train(engine, 128)
    assert recomputed(engine) and not any(stage.recomputed for stage in engine.stages)


@pytest.mark.parametrize("zero", [2, 3])
@on_ranks(2)
def test_replicas_with_different_batches_share_one_plan_under_zero(zero):
    for reduce in ("micro_batch", "step"):
        meter, budget = PeakMeter(with_collectives=True), 7e6
        engine, length = build(budget, zero=zero, ranks=1, pipeline={"reduce": reduce}), 128 - 64 * dist.get_rank()
        peaks = [meter.peak_of(lambda: train(engine, length)) for _ in range(2)]  # noqa: B023
        assert recomputed(engine) and engine.reduce_mode == reduce and max(peaks) <= budget
        assert max(everyones(peaks[1])) == pytest.approx(engine.budget.plan.ranks[0].peak, rel=0.1)
        engine.destroy()
        engine = None


@on_ranks(4)
def test_two_stages_by_two_replicas_keep_a_budget_and_their_losses():
    unplanned = build(None, zero=3, ranks=2)
    wanted, meter, budget = [train(unplanned, 128) for _ in range(2)], PeakMeter(with_collectives=True), 4.5e6
    engine, losses = build(budget, zero=3, ranks=2), []
    peaks = [meter.peak_of(lambda: losses.append(train(engine, 128))) for _ in range(2)]
    assert recomputed(engine) and max(peaks) <= budget and len(set(everyones(engine.budget.plan))) == 1
    assert losses == pytest.approx(wanted, rel=1e-5)
