"""Rows that fit only with tiles, or with the layers' inputs in host memory, train as the whole model does."""

from contextlib import contextmanager
from functools import partial
from unittest import mock

import pytest
import torch

from tests.budget import test_on_a_device as budgets
from tests.harness import on_ranks
from tests.hf.pretrained import with_lora
from tests.hf.ring import support as ring
from tests.hf.ring import test_budget as ring_budgets
from tests.hf.split.support import assert_trains_alike, case, everyones, split, weights_of, zero
from tests.hf.split.tiny_models import WORDS, tiny
from zero_ext.budget import tiling
from zero_ext.budget.planner.costs import Choices


def rows(count, seed, length=160):
    ids = torch.randint(4, WORDS, (count, 2, length), generator=torch.Generator().manual_seed(seed))
    return [{"input_ids": each, "labels": each} for each in ids]


def leanest_plans():
    """In place of a budget for each model that only its leanest plan would keep."""
    return mock.patch.object(Choices, "within", lambda self, *_: None)


@contextmanager
def counting_tiles():
    """The mock does not get the arguments, since a layer whose tensors it kept could not run on its owner."""
    stock, calls = tiling.in_tiles, mock.Mock()

    def in_tiles(*args, **kwargs):
        calls()
        return stock(*args, **kwargs)

    with mock.patch.object(tiling, "in_tiles", in_tiles):
        yield calls


def with_dropout():
    return with_lora(tiny("llama", 2, intermediate_size=256), lora_dropout=0.3, init_lora_weights=False)


@on_ranks(2, timeout=240)
def test_tiles_change_no_update():
    wide = partial(tiny, depth=2, intermediate_size=256)
    for name, (make, config, options) in {
        "a split backward pass": (partial(wide, "llama"), None, {"schedule": "zb1p"}),
        "norms after the MLP, and ZeRO-3": (partial(wide, "gemma2"), zero(3), {"stages": 1, "reduce": "micro_batch"}),
        "experts, and ZeRO-2": (partial(wide, "mixtral"), zero(2), {"stages": 1}),
        "a part with two inputs": (partial(tiny, "bloom", 2), None, {}),
        "autocast": (partial(wide, "llama"), {"torch_autocast": {"enabled": True}}, {"tolerance": 0.1}),
    }.items():
        with case(name), leanest_plans():
            engine = assert_trains_alike(make, config, rows, memory_budget="1GB", **options)
            assert any(choice.is_tiled for rank in engine.budget.plan.ranks for choice in rank.choices)
            engine.destroy()

    def trained(budget):
        engine = split(model := with_dropout(), memory_budget=budget, partition=[1, 1])
        before = weights_of(model)
        torch.manual_seed(0)
        engine.train_batch(iter(rows(4, 0)))
        return {name: weight - before[name] for name, weight in weights_of(model).items()}

    with leanest_plans(), counting_tiles() as tiles:
        torch.testing.assert_close(trained("1GB"), trained(None), rtol=1e-3, atol=1e-7)
        assert tiles.called


@pytest.mark.any_device
@on_ranks(2, timeout=240)
def test_the_ring_tiles_with_the_same_dropout_masks_and_leaves_router_logits_whole():
    with counting_tiles() as tiles:
        ring.assert_trains_alike(with_dropout, data=rows, memory_budget="1GB").destroy()
        assert tiles.called
    routed = partial(tiny, "mixtral", 2, output_router_logits=True, router_aux_loss_coef=1.0)
    ring.assert_trains_alike(routed, data=rows, memory_budget="1GB").destroy()


@on_ranks(2, stand_in=True, timeout=240)
def test_each_way_to_save_memory_is_taken_only_when_it_is_needed_and_keeps_its_budget():
    batch = {key: value.repeat(16, 1) for key, value in budgets.rows(16).items()}  # its attention keeps all scores
    steps, plans, losses = [[batch] * 2] * 2, [], []
    run = partial(budgets.run, partial(budgets.llama, width=32, layers=6), schedule="1f1b", partition=[3, 3])

    def note(engine):
        plans.append(engine.budget.plan.choice_of(0))
        losses.append(engine.agg_train_loss.item())

    least = budgets.smallest(*run.args, 1000, steps, **run.keywords)
    inputs = 4 * 512 * 32 * 4  # of two micro-batches in three layers, less those that are on the device anyway
    for budget in (least, least + inputs, 20 * least):
        assert (peak := run(budget, steps, note)) <= budget
        assert budget > least or peak > 0.8 * budget
    ways = [(plan.is_offloaded, plan.is_tiled) for plan in plans]
    assert ways == [(True, True), (False, True), (False, False)] and not plans[-1].recomputed, plans
    assert losses == pytest.approx([losses[-1]] * 3, rel=1e-5)


@pytest.mark.slow
@on_ranks(2, stand_in=True, timeout=240)
def test_the_ring_keeps_a_budget_that_whole_layers_would_exceed():
    train = partial(ring_budgets.train, has_reference=False, lengths=(256, 256))
    least, _ = ring_budgets.named_budget(partial(train, "100kB", counts_bytes=False))
    assert train(least)[0] <= least
    with mock.patch.object(tiling, "tokens_per_tile", lambda tokens, width: tokens):
        whole, _ = ring_budgets.named_budget(partial(train, "100kB", counts_bytes=False))
    assert least < 0.85 * whole
    with counting_tiles() as tiles:
        train(9 * whole, lengths=(256,), counts_bytes=False)
        when_metered = tiles.call_count
        train(9 * whole, counts_bytes=False)
    assert all(everyones(tiles.call_count == 2 * when_metered > 0))  # a later pass that has the room runs whole
