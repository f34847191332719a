"""What a script changes in DeepSpeed's pipeline is honoured, or named."""

import contextvars
import functools
from unittest import mock

import deepspeed
import pytest
import torch
from deepspeed.runtime.pipe import schedule

import zero_ext
from tests.harness import on_ranks
from tests.pipe.trial import Trial


@pytest.mark.quick
@on_ranks(2)
def test_patches_of_stocks_executor():
    trial, calls, stock = Trial(clip=0.3), [], deepspeed.PipelineEngine

    def optimizer_step(engine):
        calls.append("step")
        engine._exec_optimizer_step()

    with mock.patch.dict(stock._INSTRUCTION_MAP, {schedule.OptimizerStep: optimizer_step}):
        trial.step()
        with mock.patch.object(deepspeed.DeepSpeedEngine, "clip_fp32_gradients", lambda _: calls.append("clip")):
            trial.clip = 0
            trial.step()
    assert calls == ["step", "step", "clip"]

    trial.clip = 0.3
    wrapped = functools.wraps(stock._exec_forward_pass)(lambda *_: None)
    for patch, name in [
        (mock.patch.dict(stock._INSTRUCTION_MAP, {schedule.BackwardPass: print}), "_INSTRUCTION_MAP's BackwardPass"),
        (mock.patch.object(schedule.TrainSchedule, "steps", lambda _: ()), "TrainSchedule.steps"),
        (mock.patch.object(stock, "_exec_forward_pass", wrapped), "PipelineEngine._exec_forward_pass"),
    ]:
        with patch, pytest.warns(zero_ext.ZeroExtWarning, match=name):
            trial.step()


class Counting(zero_ext.PipelineEngine):
    steps = 0

    def _exec_optimizer_step(self, lr_kwargs=None):
        self.steps += 1
        super()._exec_optimizer_step(lr_kwargs)


@on_ranks(2)
def test_an_engine_of_the_users_own():
    for name in ("1f1b", "zbv"):
        with mock.patch.object(deepspeed.PipelineModule, "engine_class", Counting, create=True):
            trial = Trial(name)
        trial.run(2)
        assert trial.engine.steps == 2
    with mock.patch.object(deepspeed, "PipelineEngine", Counting):
        assert type(Trial().engine) is Counting

    class OnStock(deepspeed.PipelineEngine):
        pass

    with (
        mock.patch.object(deepspeed, "PipelineEngine", OnStock),
        pytest.warns(zero_ext.ZeroExtWarning, match="OnStock"),
    ):
        Trial()
    with mock.patch.object(deepspeed.PipelineModule, "engine_class", OnStock, create=True):
        with pytest.raises(zero_ext.ConfigError, match="subclass of zero_ext.PipelineEngine"):
            Trial()


class ByHand(zero_ext.PipelineModule):
    boundaries = (0, 1, 4, 6, 8)

    def _partition_layers(self, method="uniform"):
        self.parts = list(self.boundaries)
        stage = self._topo.get_coord(self.global_rank).pipe
        self._set_bounds(start=self.parts[stage], stop=self.parts[stage + 1])


class OwnForward(zero_ext.PipelineModule):
    calls = 0

    def forward(self, value):
        self.calls += 1
        return super().forward(value)


@on_ranks(2)
def test_a_module_of_the_users_own():
    with mock.patch.object(zero_ext, "PipelineModule", ByHand, create=True):
        trial = Trial("interleaved")
        trial.run()
        assert [len(stage.layers) for stage in trial.engine.stages] == [[1, 2], [3, 2]][trial.engine.stage_id]
        with (
            mock.patch.object(ByHand, "boundaries", (0, 4, 8)),
            pytest.raises(zero_ext.ConfigError, match="5 boundaries"),
        ):
            Trial("interleaved")

    with mock.patch.object(zero_ext, "PipelineModule", OwnForward, create=True):
        trial, hooked = Trial("interleaved", activation_checkpoint_interval=1), []
    trial.engine.module.register_forward_hook(lambda *_: hooked.append(1))
    trial.step()
    assert trial.engine.module.calls == len(hooked) == 2 * trial.count


@pytest.mark.quick
@on_ranks(2)
def test_deepspeeds_forward_hooks_stay_where_they_have_work():
    assert not Trial().engine.module._forward_pre_hooks

    timed = Trial(config={"wall_clock_breakdown": True, "steps_per_print": 100})
    timed.step()
    assert timed.engine.timers(timed.engine.engine_timers.forward_timers[0]).elapsed(reset=False) > 0

    arrived, trial = [], Trial(precision="fp16", config={"fp16": {"enabled": True, "auto_cast": True}})
    trial.engine.module.register_forward_pre_hook(lambda _, inputs: arrived.append(inputs[0].dtype))
    trial.engine.module.forward = lambda inputs: inputs
    trial.engine.module(torch.ones(1))
    assert arrived == [torch.float16]

    with mock.patch.object(deepspeed.DeepSpeedEngine, "_forward_epilogue") as epilogue:
        trial = Trial()
        trial.step()
    assert epilogue.call_count == trial.count


@on_ranks(2)
def test_a_backward_pass_sees_the_callers_context_variables():
    trial, setting, seen = Trial(), contextvars.ContextVar("setting"), []
    next(trial.engine.module.parameters()).register_hook(lambda _: seen.append(setting.get(None)))
    trial.step()
    setting.set("on")
    trial.step()
    assert seen == [None] * trial.count + ["on"] * trial.count
