"""Every schedule gives an unsplit model's updates."""

import os

import pytest
import torch
import torch.distributed as dist
from torch import nn

from tests.harness import on_ranks
from tests.pipe.trial import (
    ALL_SCHEDULES,
    WIDTH,
    Around,
    Block,
    Trial,
    adam,
    initialize,
    language_layers,
    module_for,
    token_loss,
    tokens,
    whole,
)

schedules = pytest.mark.parametrize("schedule", ALL_SCHEDULES)


@pytest.mark.quick
@pytest.mark.any_device
@schedules
@pytest.mark.parametrize("overlap", [False, True])
@on_ranks(2)
def test_tied_and_clipped(schedule, overlap):
    trial = Trial(schedule, overlap=overlap, tied=True, clip=0.3, optimizer=adam)
    trial.run(3)
    assert trial.reference_norm > trial.clip
    assert float(trial.engine.get_global_grad_norm()) == pytest.approx(trial.reference_norm.item(), rel=1e-3)


@pytest.mark.slow
@schedules
@on_ranks(1, 3, 4)
def test_other_depths(schedule):
    Trial(schedule, overlap=dist.get_world_size() == 3).run()


@pytest.mark.any_device
@pytest.mark.parametrize(("ranks", "nodes"), [(4, "0011"), (2, "0010")])
@on_ranks(4)
def test_zb1p_across_nodes(ranks, nodes):
    """A mock of the launcher's node numbers. With two replicas, only the first has its stages on two nodes."""
    os.environ["CROSS_RANK"] = nodes[dist.get_rank()]
    trial = Trial("zb1p", ranks=ranks, overlap=True, tied=True, clip=0.3)
    assert trial.engine._wiring.placement.slow_link_to == ranks // 2
    trial.run()


@schedules
@on_ranks(2)
def test_precisions(schedule):
    without_zero = [(precision, 0) for precision in ("bf16", "fp16", "autocast")]
    for precision, zero in [*without_zero, *((precision, 1) for precision in ("fp32", "bf16", "bf16_wide", "fp16"))]:
        Trial(schedule, precision=precision, zero=zero, tied=True, clip=1.0).run()


@pytest.mark.any_device
@pytest.mark.parametrize(
    ("schedule", "precision", "zero"),
    [
        ("1f1b", "fp32", 0),
        ("zb1p", "fp32", 1),
        ("interleaved", "bf16", 0),
        ("dualpipev", "bf16_wide", 1),
        ("zbv", "fp16", 0),
        ("v_half", "fp16", 1),
    ],
)
@on_ranks(4)
def test_replicas(schedule, precision, zero):
    Trial(schedule, ranks=2, precision=precision, zero=zero, tied=True, clip=1.0, overlap=zero == 1).run()


@pytest.mark.parametrize(("schedule", "count"), [("1f1b", 1), ("zb1p", 2), ("zbv", 1), ("zbv", 4), ("v_half", 1)])
@on_ranks(3)
def test_few_micro_batches(schedule, count):
    Trial(schedule, count=count).run()


@on_ranks(2)
def test_three_stages_per_rank():
    Trial("interleaved", stages_per_rank=3, tied=True).run()


@pytest.mark.any_device
@schedules
@pytest.mark.parametrize("reentrant", [True, False])
@on_ranks(2)
def test_checkpointing_recomputes_once(schedule, reentrant):
    def nested(stages):
        return language_layers(stages, lambda h: {"h": h, "rest": (None, h > 0)}, lambda x: x["h"] * x["rest"][1])

    config = {"pipeline": {"use_reentrant": reentrant, "activation_checkpoint_interval": 1}}
    trial, calls = Trial(schedule, layers=nested, config=config), []
    trial.layers[2 * dist.get_rank() + 1].register_forward_pre_hook(lambda *_: calls.append(1))
    trial.run(1)
    assert len(calls) == 2 * trial.count


@pytest.mark.any_device
@pytest.mark.parametrize("schedule", ["1f1b", "zbv"])
@on_ranks(2)
def test_checkpointing_replays_dropout(schedule):
    def noisy(stages):
        return [Around(layer, after=nn.Dropout(0.3)) for layer in language_layers(stages)]

    weights = []
    for interval in (0, 1):
        trial = Trial(schedule, layers=noisy, activation_checkpoint_interval=interval)
        trial.engine.train_batch(iter(trial.data()[0]))
        weights.append([whole(parameter) for parameter in trial.engine.module.parameters()])
    torch.testing.assert_close(*weights)


@pytest.mark.parametrize(("precision", "zero"), [("fp32", 0), ("fp16", 0), ("bf16", 0), ("fp32", 1), ("fp32", 3)])
@on_ranks(2)
def test_clipping_when_stages_have_different_groups(precision, zero):
    def by_kind(parameters):
        groups = [[p for p in parameters if (p.dim() == 2 and len(p) == 23) == wanted] for wanted in (True, False)]
        return torch.optim.SGD([{"params": group} for group in groups], lr=0.5)

    def tableless_end(stages):
        return [*language_layers(stages)[:-1], nn.Linear(WIDTH, 30)]

    Trial(layers=tableless_end, optimizer=by_kind, precision=precision, zero=zero, clip=0.3).run()


@pytest.mark.parametrize(
    ("schedule", "precision", "zero"),
    [
        ("zb1p", "fp32", 0),
        ("1f1b", "bf16", 0),
        ("1f1b", "fp16", 0),
        ("1f1b", "fp32", 1),
        ("1f1b", "fp32", 2),
        ("1f1b", "fp32", 3),
    ],
)
@pytest.mark.parametrize("frozen", [0, 1])
@on_ranks(2)
def test_a_frozen_stage(schedule, precision, zero, frozen):
    def layers(stages):
        built = language_layers(stages)
        for layer in built[2 * frozen :][:2]:
            layer.requires_grad_(False)
        return built

    Trial(schedule, layers=layers, precision=precision, zero=zero, clip=0.3).run()


@on_ranks(2)
def test_a_stage_without_parameters_and_an_optimizer_from_the_config():
    table = nn.Embedding(23, 23)
    module = module_for("1f1b", [torch.abs, table], loss_fn=token_loss)
    optimizer = {"type": "Adam", "params": {"lr": 0.1, "torch_adam": True}}
    config = {
        "train_batch_size": 2,
        "optimizer": optimizer,
        "zero_optimization": {"stage": 1, "reduce_bucket_size": 999},
    }
    engine = initialize(model=module, config=config)
    first, second = (engine.train_batch(iter(tokens(1))) for _ in range(2))
    assert second < first


class Sometimes(Block):
    def forward(self, x):
        return super().forward(x) if x.shape[1] > 4 else x


@pytest.mark.parametrize(("precision", "zero"), [("fp32", 0), ("bf16", 0), ("fp32", 1)])
@on_ranks(4)
def test_a_layer_that_one_replica_skips(precision, zero):
    def layers(stages):
        embedding, _, block, head = language_layers(stages)
        return [embedding, Sometimes(), block, head]

    trial = Trial(ranks=2, layers=layers, precision=precision, zero=zero, clip=0.3)
    trial.step([trial.data(lengths=[3])[0], trial.data(lengths=[6])[1]])


SCALERS = {
    "fp16": {"fp16": {"enabled": True, "initial_scale_power": 8, "hysteresis": 1, "loss_scale_window": 1000}},
    "autocast": {"torch_autocast": {"enabled": True, "dtype": "float16"}},
}


@pytest.mark.parametrize(("scaler", "zero"), [("fp16", 0), ("fp16", 1), ("fp16", 2), ("fp16", 3), ("autocast", 0)])
@on_ranks(2)
def test_an_overflow_on_one_stage_skips_the_step_on_all(scaler, zero):
    trial = Trial(zero=zero, precision=scaler, config=SCALERS[scaler], clip=1.0)
    engine, trial.tolerance = trial.engine, 0.02
    if scaler == "autocast":
        engine.torch_autocast_z0_gradscaler._init_scale = 256.0

    def poison(module, inputs, output):
        output.register_hook(lambda gradient: gradient * float("inf"))

    hook = trial.layers[0].register_forward_hook(poison)
    before = [whole(parameter) for parameter in engine.module.parameters()]
    engine.train_batch(iter(trial.data()[0]))
    torch.testing.assert_close([whole(parameter) for parameter in engine.module.parameters()], before, rtol=0, atol=0)
    hook.remove()
    trial.run(1)


@on_ranks(2)
def test_fp16_gradients_keep_their_size_when_the_scale_grows():
    trial = Trial(
        precision="fp16", config={"fp16": {"enabled": True, "initial_scale_power": 4, "loss_scale_window": 1}}
    )
    trial.run(3)
    assert trial.engine.optimizer.loss_scale_config.cur_scale > 16
