"""Which way a pass moves, and that the ways can alternate."""

import gc
import itertools
from types import SimpleNamespace

import pytest
import torch

from tests.budget.test_ring_costs import LLAMA_8B
from tests.harness import on_ranks
from tests.hf.ring.support import USUAL, assert_trains_alike
from tests.hf.ring.test_training import llama
from tests.hf.split.support import case, zero
from zero_ext.budget.planner.costs import Link
from zero_ext.patching import overridden
from zero_ext.ring.calls.choice import Chooser
from zero_ext.ring.calls.messages import Opening

NVLINK, ETHERNET = Link(200e9, 5e-6), Link(3e9, 5e-5)


def chosen(link, tokens, is_generating=False, **changes):
    opening = Opening((), tokens * 8192, tokens, True, 1.1e-6, has_room=True, is_broken_up=False)
    chooser = Chooser("auto", [LLAMA_8B], 8, link, torch.device("cpu"))
    return chooser.choose(SimpleNamespace(number=0), [opening, opening._replace(**changes)], is_generating)


def test_weights_move_for_long_rows_on_a_quick_link():
    assert chosen(NVLINK, 4096) == "weights"
    assert chosen(NVLINK, 512) == chosen(ETHERNET, 4096) == "activations"
    assert chosen(ETHERNET, 512, is_broken_up=True) == "weights"


@pytest.mark.parametrize("obstacle", [{"has_room": False}, {"is_generating": True}])
def test_one_ranks_obstacle_keeps_all_weights_in_place(obstacle):
    assert chosen(NVLINK, 4096, **obstacle) == "activations"


def test_no_measured_time_moves_layers_that_outweigh_the_batch():
    slow_layers = {"seconds_per_token": 1.0}
    assert chosen(NVLINK, 512, **slow_layers) == "weights"
    assert chosen(NVLINK, 64, **slow_layers) == "activations"


@on_ranks(2, timeout=240)
def test_the_ways_may_alternate_within_a_step_and_within_a_backward_pass():
    def two_calls(model, batch):
        return model(**batch).loss + model(**batch).loss.square()

    for name, config in {"bf16": USUAL, "fp32": zero(3), "ZeRO-1": zero(1)}.items():
        ways = itertools.cycle(["weights", "activations", "activations"])
        with case(name), overridden(Chooser, _choice=lambda *_, ways=ways: (next(ways), "in turn")):
            assert_trains_alike(llama, config, loss_of=two_calls)


@on_ranks(2)
def test_what_the_garbage_collector_runs_is_not_held_against_a_layer():
    """As when it frees an earlier engine, whose weights then go to the host."""
    table = torch.ones(4)
    gc.callbacks.append(lambda *_: table.add_(1))
    gc.set_threshold(50, 1000, 1000)
    assert_trains_alike(llama, USUAL, move="activations", steps=1)
