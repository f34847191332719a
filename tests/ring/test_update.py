"""The ring's update and its API for scripts, beside stock DeepSpeed's under the same config on the same ranks."""

import math
from functools import partial
from unittest import mock

import deepspeed
import pytest
import torch
import torch.distributed as dist
from deepspeed import utils

import zero_ext
from tests.harness import on_ranks
from tests.hf.ring.support import USUAL, config_for, masters_of, own_batches, own_loss, step_ring, weights_of
from tests.hf.ring.test_training import adam, llama
from tests.hf.split.support import case, sgd, zero

BF16 = {"bf16": {"enabled": True}}


def engine_of(is_ring, config, optimizer=sgd, make=llama, **pipeline):
    model, config = make(), config_for(config, **pipeline)
    if not is_ring:
        del config["zero_ext"]
    given = {"optimizer": optimizer(model)} if optimizer else {"model_parameters": model.parameters()}
    engine = (zero_ext if is_ring else deepspeed).initialize(model=model, config=config, **given)[0]
    assert (getattr(engine, "schedule_name", None) == "ring") == is_ring
    return engine


def assert_like_stock(script, config, tolerance=1e-3, read=masters_of, **options):
    """``script`` trains an engine, and returns what it has seen."""
    updates, seen = [], []
    for is_ring in (False, True):
        engine = engine_of(is_ring, config, **options)
        before = read(engine.module)
        seen.append(script(engine))
        updates.append({name: weight - before[name] for name, weight in read(engine.module).items()})
        engine.destroy()
    expected, found = (torch.cat([update.flatten() for update in each.values()]) for each in updates)
    assert (found - expected).norm() < tolerance * expected.norm()
    torch.testing.assert_close(*seen, rtol=tolerance, atol=1e-5, check_device=False, check_dtype=False)


def two_steps(engine):
    return [step_ring(engine, own_batches(step)) for step in range(2)]


@pytest.mark.any_device
@on_ranks(2, timeout=240)
def test_a_gradient_that_is_not_finite_skips_the_step():
    def poisoned(model, batch):
        return own_loss(model, batch) * (math.nan if dist.get_rank() else 1)

    for config, move in ((USUAL, "activations"), (zero(3), "weights"), (zero(1), "activations")):
        engine, fresh = (engine_of(True, config, adam, move=move) for _ in range(2))
        step_ring(engine, own_batches(), poisoned)
        assert engine.skipped_steps == 1
        assert two_steps(engine) == two_steps(fresh)
        torch.testing.assert_close(masters_of(engine.module), masters_of(fresh.module), rtol=0, atol=0)


@on_ranks(2, timeout=240)
def test_no_measured_time_chooses_the_way_when_torch_is_deterministic():
    def long_rows(count, seed):
        ids = torch.randint(4, 90, (count, 2, 512), generator=torch.Generator().manual_seed(seed))
        return [{"input_ids": each, "labels": each} for each in ids]

    torch.use_deterministic_algorithms(True)
    chosen, fixed = engine_of(True, USUAL, stages="auto"), engine_of(True, USUAL, move="activations")
    for engine in (chosen, fixed):
        for step in range(2):
            step_ring(engine, own_batches(step, long_rows))
    assert chosen.ring.conductor.chooser.last == ("activations", "since torch is set to be deterministic")
    torch.testing.assert_close(masters_of(chosen.module), masters_of(fixed.module), rtol=0, atol=0)


@pytest.mark.slow
@on_ranks(2, timeout=240)
def test_clipping_and_loss_scaling_are_the_stages():
    def some(model):
        return torch.optim.SGD(model.model.layers[1:].parameters(), lr=0.1)

    with case("weights outside the optimizer"):
        assert_like_stock(two_steps, zero(3, gradient_clipping=0.1), optimizer=some, read=weights_of)
    with case("Muon"):
        muon = {"optimizer": {"type": "Muon", "params": {"lr": 0.01, "torch_adam": True}}, "gradient_clipping": 0.5}
        assert_like_stock(two_steps, zero(2, **muon), tolerance=0.1, optimizer=None)
    with case("fp16"):

        def scales(engine):
            for step in range(5):
                step_ring(engine, own_batches(step))
            return engine.skipped_steps, engine.optimizer.cur_scale

        fp16 = {"enabled": True, "initial_scale_power": 19, "hysteresis": 1}
        assert_like_stock(scales, zero(3, fp16=fp16), tolerance=0.05)


@on_ranks(2, timeout=240)
def test_zero_grad_and_a_plain_backward_pass():
    def discarding(clear, engine):
        for number, batch in enumerate(own_batches()):
            engine.backward(own_loss(engine, batch))
            if number == 0:
                clear(engine)
            engine.step()

    clears = {"engine": lambda engine: engine.zero_grad(), "optimizer": lambda engine: engine.optimizer.zero_grad()}
    for stage in (1, 2, 3):
        for name, clear in clears.items():
            with case(f"{name} under ZeRO-{stage}"):
                assert_like_stock(partial(discarding, clear), zero(stage))

    engine = engine_of(True, zero(1))
    head = engine.module.lm_head.weight
    before = head.detach().clone()
    for _ in range(2):
        head.sum().backward()  # which passes no layer
        engine.step()
    torch.testing.assert_close(before - head, torch.full_like(head, engine.get_lr()[0]))


@pytest.mark.any_device
@on_ranks(2, timeout=240)
def test_deepspeeds_safe_functions_read_and_write():
    def script(engine):
        model, seen = engine.module, []
        weights = [model.model.layers[1].mlp.up_proj.weight, model.model.layers[2].mlp.up_proj.weight]
        weights.append(model.lm_head.weight)
        step_ring(engine, own_batches())
        for weight in weights:
            utils.safe_set_full_fp32_param(weight, utils.safe_get_full_fp32_param(weight) * 1.1)
            moment = utils.safe_get_full_optimizer_state(weight, "exp_avg")
            utils.safe_set_full_optimizer_state(weight, -moment, "exp_avg")
            seen.append(moment.norm())
        for batch in own_batches(1):
            engine.backward(own_loss(engine, batch))
            for weight in weights if engine.is_gradient_accumulation_boundary() else ():
                gradient = utils.safe_get_full_grad(weight)
                utils.safe_set_full_grad(weight, gradient * 3)
                seen.append(gradient.norm())
            engine.step()
        return seen

    assert_like_stock(script, USUAL, tolerance=0.06, optimizer=adam)
    assert_like_stock(script, zero(3), optimizer=adam)
    assert_like_stock(script, zero(1, **BF16), tolerance=0.06, optimizer=adam)


@on_ranks(2, timeout=240, stand_in=True)
def test_offloading_the_states_frees_the_device_and_changes_no_update():
    engine, usual = (engine_of(True, USUAL, adam, move="activations") for _ in range(2))
    for each in (engine, usual):
        step_ring(each, own_batches())
    memory = torch.get_device_module(engine.device).memory_allocated
    before, stats = memory(engine.device), zero_ext.memory_stats(engine)
    engine.offload_states()
    assert before - memory(engine.device) > 0.95 * (stats["parameters_bytes"] + stats["optimizer_state_bytes"])
    engine.reload_states()
    assert two_steps(engine) == two_steps(usual)


@on_ranks(2, timeout=240)
def test_the_configs_own_optimizer_may_be_offloaded():
    """DeepSpeed's CPU Adam is mocked by torch's, since compiling it takes a minute."""
    config = zero(3, optimizer={"type": "AdamW", "params": {"lr": 0.01}})
    config["zero_optimization"]["offload_optimizer"] = {"device": "cpu"}

    class CpuAdam(torch.optim.AdamW):
        def __init__(self, weights, lr, **_):
            super().__init__(weights, lr)

    with mock.patch("deepspeed.ops.adam.DeepSpeedCPUAdam", CpuAdam):
        engine = engine_of(True, config, optimizer=None)
    usual = engine_of(True, zero(3), lambda model: torch.optim.AdamW(model.parameters(), lr=0.01))
    torch.testing.assert_close(two_steps(engine), two_steps(usual), rtol=1e-3, atol=0)


@pytest.mark.any_device
@on_ranks(2, timeout=240)
def test_an_engine_without_an_optimizer_starts_in_every_dtype():
    batch = own_batches()[0]
    for stage in (0, 3):
        for key, dtype in (("bf16", torch.bfloat16), ("fp16", torch.float16), ("torch_autocast", torch.float32)):
            with case(f"{key} under ZeRO-{stage}"):
                section = {"enabled": True, **({"dtype": "bfloat16"} if key == "torch_autocast" else {})}
                engine = zero_ext.initialize(model=llama(), config=config_for(zero(stage, **{key: section})))[0]
                assert engine.zero_optimization_stage() == stage and engine.module.dtype == dtype
                expected = llama().to(engine.device)(**batch).loss
                with torch.no_grad():
                    for _ in range(2):
                        torch.testing.assert_close(engine(**batch).loss, expected, rtol=0.01, atol=0)
                with pytest.raises(zero_ext.ZeroExtError, match="has no optimizer"):
                    engine.backward(expected)
