import contextlib
import warnings

import deepspeed
import pytest
import torch
import torch.distributed as dist
from deepspeed.utils import safe_get_full_fp32_param

from tests.gather.support import (
    BF16,
    CACHE,
    CPU,
    FP16,
    PERSISTENT_BIASES,
    PREFETCH,
    Stack,
    assert_stored,
    assert_whole,
    engine_for,
    in_shards,
    inputs,
    no_warning,
    on,
    plain,
    plain_step,
    resident,
    shard,
    step,
    twins,
    warmed_up,
)
from tests.harness import allocations, device, on_ranks
from zero_ext import GatheredParameters, ZeroExtWarning, gather
from zero_ext.config.settings import GatherSettings
from zero_ext.gather import GatherError

OFFLOAD = {"offload_optimizer": CPU, "offload_param": CPU}
SETUPS = {
    "fp32": {},
    "fp32-offload": {"zero": OFFLOAD},
    "bf16": {"zero": {"sub_group_size": 100}, **BF16},
    "bf16-optimizer-offload": {"zero": {"offload_optimizer": CPU}, **BF16},
    "fp16-persistent": {"zero": PERSISTENT_BIASES, **FP16},
    "fp16-offload": {"zero": OFFLOAD, **FP16},
}


def masters(engine):
    return [safe_get_full_fp32_param(param).clone() for param in engine.parameters()]


@pytest.mark.quick
@pytest.mark.any_device
@pytest.mark.parametrize("setup", SETUPS)
@on_ranks(2)
def test_a_write_reaches_the_master_and_survives_a_step_and_a_checkpoint(setup, tmp_path):
    engine = engine_for(plain(), **SETUPS[setup])
    step(engine)
    expected = masters(engine)
    with GatheredParameters(engine, modifier_rank=1):
        for param, master in zip(engine.parameters(), expected, strict=True):
            param.data[::2] = 0.75 if on(1) else -1
            master[::2] = 0.75
    torch.testing.assert_close(masters(engine), expected, rtol=0, atol=0)

    engine.save_checkpoint(tmp_path)
    restored = engine_for(plain(), **SETUPS[setup])
    restored.load_checkpoint(tmp_path)
    torch.testing.assert_close(masters(restored), expected, rtol=0, atol=0)
    assert step(engine, 1) == step(restored, 1)
    for param in engine.parameters():
        assert (in_shards(param)[::2].float() - 0.75).abs().max() < 0.2


@pytest.mark.any_device
@on_ranks(1, 3)
def test_training_goes_on_from_a_write_to_resident_cached_and_frozen_parameters():
    reference = plain()
    reference[1].requires_grad_(False)
    engine = engine_for(reference, {**PERSISTENT_BIASES, **PREFETCH, **CACHE})
    for seed in range(5):
        step(engine, seed)
        plain_step(reference, seed)
        with torch.no_grad():
            engine(inputs(engine), 2)
            with GatheredParameters(engine, modifier_rank=0):
                for param in [*engine.parameters(), *reference.parameters()]:
                    param.mul_(0.9)
    assert_stored(engine, reference, atol=1e-5)


@on_ranks(2)
def test_a_parameter_frozen_after_initialize_keeps_a_write():
    engine = engine_for(plain(), **BF16)
    bias = engine.module[0].bias.requires_grad_(False)
    with GatheredParameters(bias, modifier_rank=0):
        bias.data.fill_(4)
    bias.requires_grad_(True)
    step(engine)
    assert in_shards(bias).min() > 3.9


@on_ranks(2)
def test_under_autocast_a_block_reads_and_keeps_full_precision():
    engine = warmed_up(engine_for(plain(), CACHE, torch_autocast={"enabled": True, "dtype": "bfloat16"}))
    with torch.no_grad():
        engine(inputs(engine))
    before = [in_shards(param) for param in engine.parameters()]
    assert resident(engine)
    with GatheredParameters(engine, modifier_rank=0):
        assert all(map(torch.equal, engine.parameters(), before))
    assert all(map(torch.equal, map(in_shards, engine.parameters()), before))


@on_ranks(2)
def test_updating_the_masters_stays_within_the_peak():
    engine = engine_for(plain(lambda: Stack(1, 512)), **BF16)

    def write():
        with GatheredParameters(engine, modifier_rank=0):
            engine.module[0].weight.data.add_(1)

    write()
    assert allocations(write).peak <= 1.25 * 2 * 512 * 513


@on_ranks(2)
def test_assigning_to_data_is_a_write():
    model, reference = twins()
    with GatheredParameters(model, modifier_rank=1):
        for each in (model, reference):
            each[0].weight.data = each[0].weight.data.t()
            each[1].weight.data = each[2].weight.data
            each[1].bias.data = torch.arange(13, dtype=torch.float64)
    reference[1].bias.data = reference[1].bias.data.float().to(device())
    assert_stored(model, reference)
    assert model[1].bias.dtype == torch.float32


UNDECLARED_WRITES = {
    "in place": lambda weight: weight.detach().add_(1),
    "one element of another rank's shard": lambda weight: weight.data[-1, -1].add_(1e-3),
    "signs": lambda weight: weight.data.neg_(),
    "two rows swapped": lambda weight: weight.data[:2].copy_(weight.data[:2].flip(0)),
    "replaced": lambda weight: setattr(weight, "data", weight.data * 2),
    "reshaped": lambda weight: setattr(weight, "data", weight.data[1:]),
}


@pytest.mark.any_device
@on_ranks(2)
def test_an_undeclared_write_on_one_rank_is_an_error_on_all_if_asked():
    for width in (13, 512):
        model, reference = twins(lambda width=width: Stack(2, width))
        for write in UNDECLARED_WRITES.values():
            with (
                pytest.raises(GatherError, match="rank 0 changed a parameter"),
                GatheredParameters(model, undeclared_writes="error"),
            ):
                if on(0):
                    write(model[1].weight)
            assert not resident(model)
        assert_stored(model, reference)


@pytest.mark.quick
@on_ranks(1, 2)
def test_an_undeclared_write_is_discarded_from_resident_copies_too():
    engine, control = (warmed_up(engine_for(plain(), {**PERSISTENT_BIASES, **CACHE})) for _ in range(2))
    with no_warning(), GatheredParameters(engine, undeclared_writes="ignore"):
        for param in engine.parameters():
            param.data.zero_()
    assert [step(engine, seed) for seed in (3, 4)] == [step(control, seed) for seed in (3, 4)]


@on_ranks(2)
def test_an_undeclared_write_warns_once_for_each_call_site():
    model, reference = twins()

    @contextlib.contextmanager
    def wrapper(params):
        with GatheredParameters(params):
            yield

    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for layer in model:
            with wrapper(layer):
                layer.bias.data.zero_()
            with wrapper(layer):
                layer.weight.data.zero_()
            with wrapper(layer):
                layer.weight.sum()
    ours = [warning for warning in caught if warning.category is ZeroExtWarning]
    assert [warning.filename for warning in ours] == [__file__] * 2
    assert ours[1].lineno - ours[0].lineno == 2
    with GatheredParameters(model):
        assert_whole(model, reference)


@on_ranks(1)
def test_the_settings_and_sanity_checks_choose_the_report():
    model, checked = shard(plain()), shard(plain(), zero={"enable_sanity_checks": True})
    with pytest.raises(GatherError, match="discarded"), GatheredParameters(checked):
        checked[0].bias.data.zero_()
    gather.configure(GatherSettings(undeclared_writes="error"))
    with pytest.raises(GatherError, match="discarded"), GatheredParameters(model):
        model[0].bias.data.zero_()


@on_ranks(2)
def test_unsharded_tensors_that_drift_apart_are_reported():
    model, extra = shard(plain()), torch.full((3,), float(dist.get_rank()))
    with no_warning(), GatheredParameters([model, extra], modifier_rank=0):
        model[0].bias.data.zero_()
    with pytest.warns(ZeroExtWarning, match="broadcast that tensor"), GatheredParameters([model, extra], 0):
        if on(0):
            extra.fill_(9)


@on_ranks(2)
def test_it_writes_to_an_engine_without_an_optimizer_and_to_a_destroyed_one():
    frozen, destroyed = engine_for(plain(), trains=False, **BF16), engine_for(plain(), **BF16)
    destroyed.destroy()
    for engine in (frozen, destroyed):
        with GatheredParameters(engine, modifier_rank=0):
            engine.module[0].bias.data.fill_(3)
        with deepspeed.zero.GatheredParameters(engine.module[0].bias):
            assert engine.module[0].bias.eq(3).all()
