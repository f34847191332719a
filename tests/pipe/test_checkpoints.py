"""Checkpoints are DeepSpeed's own, and load across engines, schedules and placements."""

import itertools
import pickletools
import shutil
import zipfile
from pathlib import Path

import deepspeed
import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from deepspeed.moe.utils import split_params_into_different_moe_groups_for_optimizer
from deepspeed.pipe import TiedLayerSpec
from safetensors.torch import load_file
from torch import nn

import zero_ext
from tests.harness import on_ranks
from tests.pipe.test_tensor_and_expert_parallel import Dense, Routed, sliced_engine
from tests.pipe.trial import (
    VOCAB,
    WIDTH,
    Around,
    Trial,
    adam,
    initialize,
    language_layers,
    module_for,
    token_loss,
    tokens,
    whole,
)
from zero_ext.checkpoint.export import export


def remove(folder):
    dist.barrier()
    if dist.get_rank() == 0:
        shutil.rmtree(folder)
    dist.barrier()


def trained(schedule, **options):
    trial = Trial(schedule, layers=lambda _: language_layers(4), optimizer=adam, **options)
    for step in range(2):
        trial.engine.train_batch(iter(trial.data(step)[trial.replica]))
    trial.engine.save_checkpoint("saved", client_state={"epoch": 3})
    return trial


def fresh(schedule, **options):
    return Trial(schedule, layers=lambda _: language_layers(4), optimizer=adam, seed=1, **options)


def losses(trial, steps=3):
    return [trial.engine.train_batch(iter(trial.data(7 + step)[trial.replica])).item() for step in range(steps)]


def loss_now(trial):
    return trial.engine.eval_batch(iter(trial.data(9)[trial.replica])).item()


@on_ranks(2)
def test_both_ways_with_stock():
    cases = itertools.product([("1f1b", 0), ("1f1b", 1), ("dualpipev", 0)], [True, False])
    for (schedule, zero), saver_is_stock in cases:
        first = trained(schedule, zero=zero, tied=True, stock=saver_is_stock)
        second = fresh(schedule, zero=zero, tied=True, stock=not saver_is_stock)
        assert isinstance(second.engine, zero_ext.PipelineEngine) == saver_is_stock
        assert second.engine.load_checkpoint("saved")[1]["epoch"] == 3
        assert losses(second) == pytest.approx(losses(first), rel=1e-5)
        remove("saved")


@on_ranks(2)
def test_no_file_names_a_plugin_class():
    for zero in (0, 3):
        trained("interleaved", zero=zero, tied=True)
        files = list(Path("saved").rglob("*.pt"))
        assert len(files) >= 10
        for archive in map(zipfile.ZipFile, files):
            pickled = archive.read(next(name for name in archive.namelist() if name.endswith("data.pkl")))
            assert not [arg for op, arg, _ in pickletools.genops(pickled) if op.name == "GLOBAL" and "zero_ext" in arg]


def with_dropout(_):
    first, *blocks, last = language_layers(4)
    return [first, *(Around(block, after=nn.Dropout()) for block in blocks), last]


@pytest.mark.any_device
@on_ranks(4)
def test_resuming_is_bit_for_bit_with_dropout_on_each_replica():
    v_shaped = [("zbv", 3, "fp16")] if hasattr(deepspeed.pipe, "DualPipeVModule") else []
    for schedule, zero, precision in [("1f1b", 0, "bf16"), ("interleaved", 2, "fp32"), *v_shaped]:
        options = {"ranks": 2, "zero": zero, "precision": precision, "tied": True, "layers": with_dropout}
        first = Trial(schedule, optimizer=adam, **options)
        torch.manual_seed(dist.get_rank())
        losses(first, 1)
        first.engine.save_checkpoint("saved")
        expected = losses(first, 2)
        second = Trial(schedule, optimizer=adam, seed=1, **options)
        second.engine.load_checkpoint("saved")
        assert losses(second, 2) == expected


@on_ranks(2)
def test_stock_loads_the_weights_of_a_zero3_pipeline():
    first, second = trained("1f1b", ranks=1, zero=3, tied=True), fresh("1f1b", ranks=1, tied=True, stock=True)
    second.engine.load_checkpoint("saved", load_module_only=True)
    mine, theirs = ([whole(p) for p in trial.engine.module.parameters()] for trial in (first, second))
    torch.testing.assert_close(theirs, mine, rtol=0, atol=0)


@on_ranks(2)
def test_what_stock_saved_resumes_elsewhere_if_it_has_names():
    """Without ZeRO, only stock's bf16 optimizer names its parameters."""
    for zero, precision in [(1, "fp32"), (0, "bf16"), (0, "fp32")]:
        first = trained("1f1b", stock=True, tied=True, zero=zero, precision=precision)
        second = fresh("interleaved", tied=True, zero=3, precision=precision)
        if zero or precision == "bf16":
            second.engine.load_checkpoint("saved")
            assert losses(second) == pytest.approx(losses(first), rel=1e-5 if zero else 1e-2)
            remove("saved")
    with pytest.raises(zero_ext.CheckpointError, match="does not name.*load_optimizer_states=False"):
        second.engine.load_checkpoint("saved")
    second.engine.load_checkpoint("saved", load_optimizer_states=False)
    assert loss_now(second) == pytest.approx(loss_now(first), rel=1e-6)


@on_ranks(2)
def test_unnamed_state_goes_to_no_other_layer():
    """Layers of one size give a straight and a V-shaped placement the same files. Master weights tell them apart."""

    def losses_of(engine):
        pairs = torch.randn(4, 2, 2, WIDTH, generator=torch.Generator().manual_seed(0)).to(engine.get_data_types()[0])
        return [engine.train_batch(map(tuple, pairs)).item() for _ in range(3)]

    def alike(schedule, stock=False, **config):
        torch.manual_seed(stock)
        layers = [nn.Linear(WIDTH, WIDTH) for _ in range(4)]
        module = module_for(schedule, layers, 2, loss_fn=F.mse_loss)
        config |= {"train_micro_batch_size_per_gpu": 2, "gradient_accumulation_steps": 4, "gradient_clipping": 0.0}
        return initialize(stock, model=module, optimizer=adam(module.parameters()), config=config)

    fp16 = {"fp16": {"enabled": True, "loss_scale": 1}}  # stock gets any other scale wrong
    for (same, other), config in itertools.product(itertools.permutations(["1f1b", "dualpipev"]), ({}, fp16)):
        losses_of(first := alike(same, stock=True, **config))
        first.save_checkpoint("saved")
        for schedule in (other,) if config else (other, same):
            with pytest.raises(zero_ext.CheckpointError, match="same_placement=True"):
                alike(schedule, **config).load_checkpoint("saved")
        (second := alike(same, **config)).load_checkpoint("saved", same_placement=not config)
        assert losses_of(second) == pytest.approx(losses_of(first), rel=3e-3 if config else 1e-5)
        remove("saved")


class TemperedLoss(nn.Module):
    def __init__(self):
        super().__init__()
        self.temperature = nn.Parameter(torch.rand(1) + 0.5)

    def forward(self, outputs, labels):
        return F.mse_loss(outputs * self.temperature, labels)


def beyond_the_layers(seed, zero=0, stages=2, schedule="1f1b", kind=None):
    """Both uses of the tied layer go through a function, and each stage trains its own copy of the bias."""
    torch.manual_seed(seed + dist.get_rank() * (stages == 2))
    uses = (nn.Linear.forward, lambda layer, x: F.linear(x, layer.weight.T, layer.bias))
    first, last = (TiedLayerSpec("shared", nn.Linear, 4, 4, forward_fn=use) for use in uses)
    layers, options = [first, nn.Linear(4, 4), nn.Linear(4, 4), last], {"loss_fn": TemperedLoss()}
    module = (
        kind(layers, stages, partition_method="uniform", **options)
        if kind
        else module_for(schedule, layers, stages, **options)
    )
    config = {"train_micro_batch_size_per_gpu": 2, "gradient_accumulation_steps": 4, "gradient_clipping": 0.0}
    config["zero_optimization"] = {"stage": zero, "reduce_bucket_size": 500}
    return initialize(model=module, optimizer=adam(module.parameters()), config=config)


def steps(engine, count=2):
    data = [tuple(torch.randn(2, 2, 4, generator=torch.Generator().manual_seed(0)))] * 4
    return [engine.train_batch(iter(data)).item() for _ in range(count)]


@pytest.mark.quick
@on_ranks(2)
def test_parameters_that_deepspeeds_layer_files_leave_out():
    for zero in (0, 3):
        steps(first := beyond_the_layers(0, zero))
        first.save_checkpoint("saved")
        expected = steps(first)
        for options in ({"zero": zero}, {"zero": 1, "schedule": "interleaved"}):
            (second := beyond_the_layers(5, **options)).load_checkpoint("saved")
            assert steps(second) == pytest.approx(expected, rel=1e-5)
    with pytest.raises(zero_ext.CheckpointError, match="0.bias, 3.bias were saved as different tensors"):
        beyond_the_layers(5, stages=1).load_checkpoint("saved")


class Logging(deepspeed.PipelineModule):
    calls = []

    def save_state_dict(self, *args, **kwargs):
        self.calls.append("save")
        super().save_state_dict(*args, **kwargs)

    def load_state_dir(self, *args, **kwargs):
        self.calls.append("load")
        super().load_state_dir(*args, **kwargs)


@on_ranks(2)
def test_a_modules_own_saving_and_loading_are_called():
    for zero, stages in ((0, 2), (3, 1)):
        steps(first := beyond_the_layers(0, zero, stages, kind=Logging))
        first.save_checkpoint("saved")
        expected = steps(first)
        (second := beyond_the_layers(5, zero, stages, kind=Logging)).load_checkpoint("saved")
        assert steps(second) == expected
    assert Logging.calls == ["save", "load"] * 2
    with pytest.raises(zero_ext.CheckpointError, match="your Logging.load_state_dir"):
        beyond_the_layers(5, 1, 1, kind=Logging).load_checkpoint("saved")


class Doubling(nn.Embedding):
    def load_state_dict(self, state, strict=True):
        return super().load_state_dict({"weight": 2 * state["weight"]}, strict)


@on_ranks(2)
def test_a_layers_own_loading_on_one_rank_is_called():
    def build(seed):
        return Trial(layers=lambda _: [Doubling(VOCAB, WIDTH), *language_layers(2)[1:]], seed=seed)

    first, second = build(0), build(1)
    first.engine.save_checkpoint("saved")
    second.engine.load_checkpoint("saved", load_optimizer_states=False)
    layer, factor = (3, 1) if dist.get_rank() else (0, 2)
    assert second.layers[layer].weight.equal(factor * first.layers[layer].weight)


@on_ranks(4)
def test_save_16bit_model_writes_every_stage():
    for schedule, zero in (("interleaved", 0), ("1f1b", 3)):
        gather = {"zero_optimization": {"stage3_gather_16bit_weights_on_model_save": True}}
        trial = fresh(schedule, ranks=2, zero=zero, tied=True, precision="bf16", config=gather)
        assert trial.engine.save_16bit_model(f"model{zero}")
        saved = torch.load(f"model{zero}/pytorch_model.bin")
        torch.testing.assert_close(saved, trial.reference.bfloat16().state_dict(), atol=0, rtol=0)
        assert saved["0.weight"].data_ptr() == saved["7.weight"].data_ptr()


@on_ranks(4)
def test_experts_follow_their_layers_and_another_expert_parallel_size():
    def routed(seed, zero, ep_size, schedule):
        torch.manual_seed(seed)
        reference = nn.Sequential(nn.Embedding(VOCAB, WIDTH), Dense(), Dense(), nn.Linear(WIDTH, VOCAB))
        layers = [reference[0], Routed(reference[1], ep_size), Routed(reference[2], ep_size), reference[3]]
        module = module_for(schedule, layers, ranks=2, loss_fn=token_loss)
        groups = split_params_into_different_moe_groups_for_optimizer({"params": [*module.parameters()], "name": "all"})
        config = {"train_micro_batch_size_per_gpu": 2, "gradient_accumulation_steps": 4, "gradient_clipping": 0.0}
        config["zero_optimization"] = {"stage": zero, "reduce_bucket_size": 500}
        return initialize(model=module, optimizer=adam(list(groups)), config=config)

    def step(engine):
        return engine.train_batch(iter(tokens(4, 10 * engine.global_steps + engine.grid.data_parallel_id))).item()

    expected = None
    for seed, layout in enumerate([(0, 2, "1f1b"), (1, 2, "interleaved"), (0, 1, "1f1b")]):
        engine = routed(seed, *layout)
        if seed:
            engine.load_checkpoint("saved", load_module_strict=False)
        assert [step(engine), step(engine)] == pytest.approx(expected, rel=1e-5) if seed else step(engine)
        engine.save_checkpoint("saved")
        engine.save_16bit_model("model")
        export("saved", folder := f"export{dist.get_rank()}", overwrite=True)
        torch.testing.assert_close(
            load_file(f"{folder}/model.safetensors"), dict(torch.load("model/pytorch_model.bin"))
        )
        assert sum("deepspeed_experts" in name for name in torch.load("model/pytorch_model.bin")) == 8
        expected = [step(engine), step(engine)]


@on_ranks(4)
def test_tensor_parallel_slices_move_with_their_layers():
    first = sliced_engine("1f1b", 0)[0]
    first.train_batch(iter(tokens(4, size=1)))
    first.save_checkpoint("saved")
    second = sliced_engine("interleaved", 1)[0]
    second.load_checkpoint("saved")
    for seed in (1, 2):
        expected, loss = (engine.train_batch(iter(tokens(4, seed, size=1))).item() for engine in (first, second))
        assert loss == pytest.approx(expected, rel=1e-5)
    with pytest.raises(zero_ext.CheckpointError, match="tensor-parallel size from 2 to 1"):
        fresh("1f1b").engine.load_checkpoint("saved")
    with pytest.raises(zero_ext.CheckpointError, match="join the slices"):
        second.save_16bit_model("model")
    with pytest.raises(zero_ext.CheckpointError, match="2 tensor-parallel slices"):
        export("saved", "export")
