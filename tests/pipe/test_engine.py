"""The engine as a drop-in for DeepSpeed's: its class, reports, refusals and fallback."""

import csv
from pathlib import Path

import deepspeed
import pytest
import torch
import torch.distributed as dist

import zero_ext
from tests.harness import on_ranks
from tests.pipe.trial import Trial, initialize, language_layers, module_for, token_loss, tokens
from zero_ext.pipe import support
from zero_ext.pipe.schedules import Placement


@pytest.mark.quick
@on_ranks(2)
def test_the_engine_is_deepspeeds_too():
    engine = Trial().engine
    assert type(engine) is zero_ext.PipelineEngine and isinstance(engine, deepspeed.PipelineEngine)
    assert engine.is_last_stage() == (dist.get_rank() == 1)
    engine = Trial("dualpipev").engine
    assert isinstance(engine, zero_ext.PipelineEngine) and isinstance(engine, deepspeed.DualPipeVEngine)
    assert engine.is_last_stage() == (dist.get_rank() == 0)


def config_with(section, count=4, **keys):
    return {"train_micro_batch_size_per_gpu": 2, "gradient_accumulation_steps": count, "zero_ext": section, **keys}


def build(placed_as, config, **options):
    module = module_for(placed_as, language_layers(4), loss_fn=token_loss, **options)
    return initialize(model=module, optimizer=torch.optim.SGD(module.parameters(), lr=0.1), config=config)


@pytest.mark.parametrize("default", ["1f1b", "interleaved", "dualpipev"])
@on_ranks(2)
def test_each_module_has_its_default_schedule(default):
    assert build(default, config_with({})).schedule_name == default


@pytest.mark.parametrize(
    ("placed_as", "schedule", "count", "remedy"),
    [
        ("1f1b", "zbv", 4, "needs a DualPipeVModule.*1f1b or zb1p"),
        ("1f1b", "interleaved", 4, "stages_per_rank=2"),
        ("dualpipev", "1f1b", 4, "dualpipev or zbv or v_half"),
        ("interleaved", None, 3, "gradient_accumulation_steps to 4"),
        ("dualpipev", None, 3, "gradient_accumulation_steps to 4 or more"),
    ],
)
@on_ranks(2)
def test_a_schedule_that_does_not_fit_is_refused_with_the_remedy(placed_as, schedule, count, remedy):
    with pytest.raises(zero_ext.ConfigError, match=remedy):
        build(placed_as, config_with({"pipeline": {"schedule": schedule}}, count))


@on_ranks(2)
def test_a_new_batch_size_must_fit_too():
    trial = Trial("interleaved")
    with pytest.raises(zero_ext.ConfigError, match="multiple of 2"):
        trial.engine.set_train_batch_size(6)
    trial.engine.set_train_batch_size(12)
    trial.count = 6
    trial.step()


@on_ranks(2)
def test_interleaved_placement_needs_the_plugins_engine():
    with pytest.raises(zero_ext.ConfigError, match="whole number"):
        module_for("interleaved", language_layers(4), stages_per_rank=0)
    with pytest.raises(zero_ext.ConfigError, match="pipeline.enabled"):
        build("interleaved", config_with({"pipeline": False}))
    with pytest.raises(zero_ext.ZeroExtError, match="only on zero_ext's pipeline engine"):
        module_for("interleaved", language_layers(4))(tokens(1)[0][0])


@on_ranks(2)
def test_switched_off_it_is_stock():
    assert type(build("1f1b", config_with({"pipeline": {"enabled": False}}))) is deepspeed.PipelineEngine


@on_ranks(2)
def test_a_feature_of_stocks_executor_runs_there_with_a_warning():
    deepcompile = {"compile": {"deepcompile": True}}
    with pytest.warns(zero_ext.ZeroExtWarning, match="DeepSpeed's own executor.*compile.deepcompile"):
        engine = build("1f1b", config_with({}, **deepcompile))
    assert type(engine) is deepspeed.PipelineEngine and engine.train_batch(iter(tokens(4))).isfinite()
    for section, keys in [({"pipeline": {"schedule": "zb1p"}}, {}), ({}, {"zero_optimization": {"stage": 2}})]:
        with pytest.raises(zero_ext.ConfigError, match="needs DeepSpeed's own pipeline executor"):
            build("1f1b", config_with(section, **deepcompile, **keys))


def nested(path, value):
    key, _, rest = path.partition(".")
    return {key: nested(rest, value) if rest else value}


@on_ranks(1)
def test_every_listed_setting_is_left_to_stock_or_refused():
    for path in support.STOCK_ONLY:
        assert support.left_to_stock(nested(path, 2), 0, "1f1b", True) == path
    parsed = deepspeed.DeepSpeedConfig(config_with({}, zero_optimization={"stage": 3}))
    refused = {**dict.fromkeys(support.NOT_WITH_SHARDED_STAGES + support.GROUP_SIZES, 2)}
    for path, value in {**refused, **dict.fromkeys(support.OFFLOADS, "nvme")}.items():
        with pytest.raises(zero_ext.ZeroExtError, match=f"{path}|lacks"):
            support.check_setup(Placement(1), nested(path, value), parsed, "1f1b", False, False)


@on_ranks(4)
def test_additional_losses_timers_and_monitor_are_as_in_stock():
    def report(stock):
        folder = f"monitor{stock}"
        monitor = {"csv_monitor": {"enabled": True, "output_path": folder, "job_name": "job"}}
        trial = Trial(ranks=2, stock=stock, config={**monitor, "wall_clock_breakdown": not stock, "steps_per_print": 5})
        engine, latest = trial.engine, {"energy": torch.zeros(())}
        trial.layers[-1].register_forward_hook(lambda _, __, logits: latest.update(energy=logits.square().mean()))
        engine.module.get_additional_losses = lambda: latest
        figures = [engine.train_batch(iter(trial.data()[trial.replica])), engine.dp_group_loss]
        figures += [engine.get_additional_losses()["energy"], engine.eval_batch(iter(trial.data(1)[trial.replica]))]
        written = {
            path.name: float(list(csv.reader(path.read_text().splitlines()))[-1][1])
            for path in Path(folder).rglob("Train_Samples*.csv")
            if dist.get_rank() == 0
        }
        timed = {name for name, timer in engine.timers.get_timers().items() if timer.elapsed(reset=False) > 0}
        return [figure.item() for figure in figures], written, timed

    (our_figures, ours, our_timers), (figures, stock, _) = report(False), report(True)
    assert our_figures == pytest.approx(figures, rel=1e-5) and ours == pytest.approx(stock, rel=1e-5)
    assert len(ours) == 3 * (dist.get_rank() == 0)
    waits_for = "pipe_recv_grad" if dist.get_rank() < 2 else "pipe_recv_input"
    assert {"train_batch", "batch_input", "fwd", "bwd", "bwd_inner", "step", waits_for} <= our_timers
