"""The cost model that chooses a ring's size, and what moves."""

import dataclasses
import math

import pytest

from zero_ext.budget.planner import ring_costs
from zero_ext.budget.planner.costs import Link
from zero_ext.budget.planner.ring_costs import RingJob, bytes_sent, choose_stages, quicker_move, zero3_bytes_sent
from zero_ext.budget.policy import Choice, Need, choose

NVLINK, PCIE, GIGABIT = Link(200e9, 5e-6), Link(20e9, 1e-5), Link(125e6, 1e-4)
LLAMA_8B = RingJob(8, 32, 436e6, 436e6, 218e6, 218e6, 2.1e9, True)


def move_for(job, link, tokens, trains=True):
    seconds = ring_costs.forward_seconds(job, tokens, 4e14)
    return quicker_move(job, job.ranks, tokens * 8192, tokens, trains, link, seconds)


def test_weights_move_only_for_long_rows_on_fast_links():
    assert move_for(LLAMA_8B, NVLINK, 4096) == "weights"
    assert move_for(LLAMA_8B, NVLINK, 512) == move_for(LLAMA_8B, PCIE, 4096) == "activations"
    assert move_for(LLAMA_8B, NVLINK, 8, trains=False) == "activations"
    assert move_for(dataclasses.replace(LLAMA_8B, active_weights=20e6), NVLINK, 4096) == "activations"


@pytest.mark.parametrize("link", [NVLINK, GIGABIT, Link()])
@pytest.mark.parametrize("is_sharded", [True, False])
def test_the_stages_divide_the_ranks_and_leave_no_rank_much_fuller(link, is_sharded):
    for ranks in 1, 2, 3, 4, 6, 7, 8, 64, 1000:
        for layers in 1, 5, 12, 32, 80:
            job = dataclasses.replace(LLAMA_8B, ranks=ranks, layers=layers, is_sharded=is_sharded)
            stages = choose_stages(job, link, 4e14, 4096 * 8192, 4096)
            assert ranks % stages == 0 and stages <= layers
            if is_sharded and layers >= 2 * ranks:
                assert math.ceil(layers / stages) * stages <= 1.3 * layers
            if ranks in (2, 4) and layers >= 12:
                assert stages == ranks


@pytest.mark.parametrize("stages", [1, 2, 8])
def test_moving_weights_sends_for_the_layers_what_zero_3_does(stages):
    job = dataclasses.replace(LLAMA_8B, outer_bytes=0)
    assert bytes_sent(job, stages, "weights", 1e6, 4) == pytest.approx(zero3_bytes_sent(job, 4))
    assert zero3_bytes_sent(job, 4) == 4 * 3 * 32 * 436e6 * 7 / 8


def test_replicas_do_not_shard_quantized_weights():
    job = dataclasses.replace(LLAMA_8B, layer_bytes=115e6, packed_bytes=112e6, trained_bytes=3e6)
    assert ring_costs.lean_stage_counts(job) == [8]
    assert bytes_sent(job, 1, "weights", 1e6, 1) == 32 * 3 * 3e6 * 7 / 8


def test_moving_activations_sends_two_hidden_states_for_each_layer():
    job = dataclasses.replace(LLAMA_8B, outer_bytes=0)
    assert bytes_sent(job, 8, "activations", 1e6, 1) == pytest.approx(2 * 32 * 1e6, rel=0.03)


@pytest.mark.parametrize(
    ("room", "expected"),
    [(9, (True, True, 10)), (13, (True, False, 13)), (15, (False, True, 15)), (30, (False, False, 18))],
)
def test_room_goes_to_the_inputs_and_then_to_whole_layers(room, expected):
    assert choose(Need(10, 5, 3), room) == Choice(*expected)
