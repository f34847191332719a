"""Every tensor is freed at its last use. These tests count bytes."""

import gc
import weakref

import pytest
import torch
import torch.distributed as dist
from torch import nn

from tests.harness import Storages, allocations, on_ranks
from tests.pipe.trial import ALL_SCHEDULES, VOCAB, Trial, token_loss, tokens
from zero_ext.plan.schedules import placement_for
from zero_ext.plan.simulator import simulate

schedules = pytest.mark.parametrize("schedule", ALL_SCHEDULES)


def stream(count, length):
    return (tokens(1, index, [length])[0] for index in range(count))


@pytest.mark.slow
@pytest.mark.parametrize(("schedule", "overlap"), [("1f1b", False), *((name, True) for name in ALL_SCHEDULES)])
@on_ranks(2)
def test_nothing_is_left_and_the_peak_ignores_the_count(schedule, overlap):
    engine, peaks = Trial(schedule, overlap=overlap, count=6).engine, []
    for count in (6, 60):
        engine.set_train_batch_size(2 * count)
        train = allocations(lambda count=count: engine.train_batch(stream(count, 200)))
        evaluate = allocations(lambda count=count: engine.eval_batch(stream(count, 200)))
        assert max(train.left, evaluate.left) < 1024
        peaks.append((train.peak, evaluate.peak))
    assert peaks[1] == pytest.approx(peaks[0], rel=0.05)


@pytest.mark.gpu
@schedules
@on_ranks(2)
def test_a_step_leaves_nothing_on_the_device(schedule):
    engine = Trial(schedule, overlap=True).engine
    engine.train_batch(stream(4, 10))  # cuBLAS takes its workspace
    assert allocations(lambda: engine.train_batch(stream(4, 2000))).left <= 1024


@pytest.mark.gpu
@pytest.mark.parametrize("overlap", [False, True])
@on_ranks(2)
def test_no_transfer_makes_the_host_wait_for_the_device(overlap):
    engine = Trial("zbv", overlap=overlap).engine
    engine.train_batch(stream(4, 10))
    for lengths in ([10], [3, 8, 5, 6]):
        data = [[half.cuda() for half in batch] for batch in tokens(4, lengths=lengths)]
        engine.train_batch(iter(data))  # a change from steady shapes may wait once
        torch.cuda.set_sync_debug_mode("error")
        engine.train_batch(iter(data))
        torch.cuda.set_sync_debug_mode("default")


@schedules
@on_ranks(2)
def test_logits_and_sent_outputs_are_gone_before_their_backward_pass(schedule):
    watched, seen = Storages(), []

    def watch(tensor):
        own = Storages([watched.watch(tensor)])
        tensor.register_hook(lambda _: seen.append(own.live_bytes()))
        return tensor

    def layers(stages):
        # ReLU saves its own output, so the next stage keeps nothing that is watched, even on the same rank.
        return [
            nn.Embedding(VOCAB, 8),
            *(nn.Sequential(nn.ReLU(), nn.Linear(8, 30 if last else 8)) for last in [False] * (stages - 2) + [True]),
        ]

    trial = Trial(schedule, layers=layers, loss_fn=token_loss)
    for layer in trial.layers:
        layer.register_forward_hook(lambda _, __, output: watch(output))
    trial.engine.train_batch(iter(trial.data()[0]))
    assert seen and not any(seen) and not watched.live_bytes()


def squares(stages):
    """Equal layers whose activations dwarf their weights."""
    blocks = (nn.Sequential(*(part for _ in range(3) for part in (nn.Linear(8, 8), nn.GELU()))) for _ in range(stages))
    return list(blocks)


@pytest.mark.slow
@schedules
@on_ranks(3)
def test_real_runs_hold_what_the_simulator_says(schedule):
    trial, saved, most = Trial(schedule, count=9, layers=squares, loss_fn=lambda x, _: x.mean()), Storages(), [0]

    def note(module, inputs, output):
        most.append(saved.watch(inputs[0]).nbytes and saved.live_bytes() // inputs[0].nbytes)

    for layer in trial.layers:
        layer[-2].register_forward_hook(note)  # a linear layer's input lives until its weight gradient is done
    trial.engine.train_batch(lambda: (torch.ones(2, 8), None))
    assert max(most) == simulate(schedule, placement_for(schedule, 3), 9).stages_in_flight[dist.get_rank()]


@on_ranks(8)
def test_v_half_needs_at_most_0_7_of_1f1bs_activations():
    worst = []
    for schedule in ("1f1b", "v_half"):
        engine = Trial(schedule, count=12, layers=lambda _: squares(16), loss_fn=lambda x, _: x.mean()).engine
        peak = torch.tensor(allocations(lambda engine=engine: engine.train_batch(lambda: (torch.ones(999, 8), 0))).peak)
        dist.all_reduce(peak, dist.ReduceOp.MAX)
        worst.append(peak.item())
    assert worst[1] <= 0.7 * worst[0]


@pytest.mark.quick
@pytest.mark.parametrize(
    ("schedule", "options", "collect"),
    [
        ("1f1b", {}, False),
        ("zbv", {"overlap": True, "activation_checkpoint_interval": 1}, False),
        ("interleaved", {"precision": "fp16"}, False),
        ("1f1b", {"precision": "bf16"}, True),
        ("1f1b", {"zero": 1}, True),
        ("1f1b", {"zero": 2, "tied": True}, True),
        ("1f1b", {"zero": 3}, True),
    ],
    ids=str,
)
@on_ranks(2)
def test_destroy_and_del_free_the_engine(schedule, options, collect):
    engine = Trial(schedule, **options).engine
    gc.collect()
    gc.disable()
    engine.train_batch(iter(tokens(4)))
    with pytest.raises(StopIteration):
        engine.train_batch(iter(tokens(1)))
    weights, alive = Storages(getattr(p, "ds_tensor", p) for p in engine.module.parameters()), weakref.ref(engine)
    engine.destroy()
    del engine
    if collect:
        gc.collect()
    assert alive() is None and weights.settled_bytes() == 0
