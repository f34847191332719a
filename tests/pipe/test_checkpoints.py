"""Checkpoints are DeepSpeed's own, and load across engines, schedules and placements."""

import pickletools
import zipfile
from pathlib import Path

import pytest
import torch

import zero_ext
from tests.harness import on_ranks
from tests.pipe.trial import Trial, adam, language_layers, whole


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


@pytest.mark.parametrize("saver_is_stock", [True, False])
@pytest.mark.parametrize(("schedule", "zero"), [("1f1b", 0), ("1f1b", 1), ("dualpipev", 0)])
@on_ranks(2)
def test_both_ways_with_stock(schedule, zero, saver_is_stock):
    first = trained(schedule, zero=zero, tied=True, stock=saver_is_stock)
    second = fresh(schedule, zero=zero, tied=True, stock=not saver_is_stock)
    assert isinstance(second.engine, zero_ext.PipelineEngine) == saver_is_stock
    assert second.engine.load_checkpoint("saved")[1]["epoch"] == 3
    assert losses(second) == pytest.approx(losses(first), rel=1e-5)


@pytest.mark.parametrize("zero", [0, 3])
@on_ranks(2)
def test_no_file_names_a_plugin_class(zero):
    trained("interleaved", zero=zero)
    files = list(Path("saved").rglob("*.pt"))
    assert len(files) >= 10
    for archive in map(zipfile.ZipFile, files):
        pickled = archive.read(next(name for name in archive.namelist() if name.endswith("data.pkl")))
        assert not [name for op, name, _ in pickletools.genops(pickled) if op.name == "GLOBAL" and "zero_ext" in name]


@pytest.mark.any_device
@pytest.mark.parametrize(
    ("schedule", "zero", "precision"),
    [
        ("zbv", 0, "bf16"),
        ("1f1b", 2, "fp32"),
        ("1f1b", 3, "bf16"),
        ("interleaved", 3, "fp32"),
        ("dualpipev", 3, "fp16"),
    ],
)
@on_ranks(4)
def test_sharded_pipelines_resume_exactly(schedule, zero, precision):
    options = {"ranks": 2, "zero": zero, "precision": precision, "tied": True}
    first, second = trained(schedule, **options), fresh(schedule, **options)
    second.engine.load_checkpoint("saved")
    assert losses(second) == losses(first)


@on_ranks(4)
def test_stock_loads_the_weights_of_a_zero3_pipeline():
    first, second = trained("1f1b", ranks=2, zero=3, tied=True), fresh("1f1b", ranks=2, tied=True, stock=True)
    second.engine.load_checkpoint("saved", load_module_only=True)
    mine, theirs = ([whole(p) for p in trial.engine.module.parameters()] for trial in (first, second))
    torch.testing.assert_close(theirs, mine, rtol=0, atol=0)


@pytest.mark.parametrize(
    ("saver", "loader", "zero", "precision"),
    [
        ("1f1b", "zb1p", 1, "fp32"),
        ("dualpipev", "v_half", 0, "fp32"),
        ("1f1b", "zbv", 0, "fp32"),
        ("zbv", "interleaved", 1, "fp32"),
        ("interleaved", "1f1b", 0, "fp16"),
        ("1f1b", "interleaved", 0, "bf16"),
        ("1f1b", "interleaved", 1, "bf16_wide"),
        ("interleaved", "1f1b", 2, "fp16"),
        ("1f1b", "interleaved", 3, "fp32"),
    ],
)
@on_ranks(4)
def test_across_schedules_with_the_optimizer_state(saver, loader, zero, precision):
    options = {"ranks": 2, "zero": zero, "precision": precision, "tied": True}
    first, second = trained(saver, **options), fresh(loader, **options)
    second.engine.load_checkpoint("saved")
    assert second.engine.global_steps == 2
    assert losses(second) == pytest.approx(losses(first), rel=1e-5 if precision == "fp32" else 3e-3)


@pytest.mark.quick
@pytest.mark.parametrize(("zero", "precision"), [(0, "fp16"), (1, "fp32"), (3, "fp32")])
@on_ranks(2)
def test_weights_alone_across_placements_survive_a_step(zero, precision):
    first, second = (
        trained("1f1b", zero=zero, precision=precision),
        fresh("interleaved", zero=zero, precision=precision),
    )
    second.engine.load_checkpoint("saved", load_optimizer_states=False)
    second.engine.basic_optimizer.param_groups[0]["lr"] = 0.0
    losses(second, 1)
    assert loss_now(second) == pytest.approx(loss_now(first), rel=1e-6)


@on_ranks(2)
def test_unnamed_optimizer_state_is_not_given_to_other_layers():
    first, second = trained("1f1b", stock=True), fresh("interleaved")
    with pytest.raises(zero_ext.ZeroExtError, match="load_optimizer_states=False"):
        second.engine.load_checkpoint("saved")
    second.engine.load_checkpoint("saved", load_optimizer_states=False)
    assert loss_now(second) == pytest.approx(loss_now(first), rel=1e-6)
