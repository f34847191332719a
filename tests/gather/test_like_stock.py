"""Scripts that work on stock DeepSpeed, and must not hang, lose work or get false warnings here."""

import contextlib
import gc
import warnings
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from deepspeed.accelerator import get_accelerator
from deepspeed.utils import safe_get_full_fp32_param
from torch import nn

import zero_ext
from tests.gather.support import (
    BF16,
    PERSISTENT_BIASES,
    WIDTH,
    Planted,
    assert_stored,
    engine_for,
    in_shards,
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
from tests.harness import Storages, on_ranks
from zero_ext import GatheredParameters, ZeroExtWarning, holdings
from zero_ext.gather import GatherError, write_check
from zero_ext.gather.rounding import Change, classify


@pytest.mark.quick
@pytest.mark.any_device
@on_ranks(2)
def test_one_rank_reads_persistent_parameters_alone():
    engine, control = (warmed_up(engine_for(plain(), PERSISTENT_BIASES)) for _ in range(2))
    biases = [layer.bias for layer in engine.module]
    expected = [in_shards(bias) for bias in biases]
    for reader in range(2):
        if on(reader):
            with GatheredParameters(biases, undeclared_writes="ignore"), GatheredParameters(biases[0]):
                assert all(map(torch.equal, biases, expected))
                biases[1].data.zero_()
    with GatheredParameters(biases, enabled=on(0)), pytest.warns(ZeroExtWarning) if on(0) else no_warning():
        assert step(engine, 3) == step(control, 3)
        assert all(torch.equal(bias, layer.bias) for bias, layer in zip(biases, control.module, strict=True))
    with GatheredParameters(biases, enabled=on(0)), pytest.raises(GatherError, match="other parameters"):
        with GatheredParameters(engine):
            pass
    assert step(engine, 4) == step(control, 4)


@pytest.mark.quick
@pytest.mark.any_device
@on_ranks(1)
def test_on_one_rank_an_undeclared_write_is_kept_with_a_warning():
    engine = engine_for(plain(), PERSISTENT_BIASES, **BF16)
    step(engine)
    first, second, third, _ = engine.module

    def master(param):
        return safe_get_full_fp32_param(param).clone()

    with pytest.warns(ZeroExtWarning, match="kept .* on several ranks it would be lost"), GatheredParameters(engine):
        first.weight.data.fill_(1)
        first.bias.data = torch.full_like(first.bias, 2)
        with GatheredParameters(second.weight):
            second.weight.data.fill_(3)
        with GatheredParameters(third.weight, undeclared_writes="ignore"):
            third.weight.data.fill_(4)
    assert master(first.weight).eq(1).all() and first.bias.eq(2).all() and in_shards(second.weight).eq(3).all()
    assert in_shards(third.weight).abs().max() < 1

    before = master(third.weight)
    with pytest.raises(Planted), GatheredParameters(engine):
        third.weight.data.fill_(5)
        raise Planted
    assert torch.equal(master(third.weight), before)
    with pytest.warns(ZeroExtWarning), GatheredParameters(engine):
        third.weight.data.fill_(6)
        step(engine)
    assert (master(third.weight) - 6).abs().max() < 0.5


def merge_and_unmerge(weight, size):
    delta = (size * weight.std() * torch.randn_like(weight)).to(weight.dtype)
    return weight + delta - delta


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16], ids=str)
def test_rounding_errors_are_told_from_writes(dtype):
    torch.manual_seed(0)
    for count in (64, 2048):
        weight = (0.02 * torch.randn(count)).to(dtype)
        for size in (0.2, 1, 8):
            assert classify(weight, merge_and_unmerge(weight, size)) is Change.ROUNDING
            assert classify(weight, merge_and_unmerge(weight.bfloat16(), size).to(dtype)) < Change.WRITE
        noise = torch.randn_like(weight)
        writes = [
            weight + 4e-4 * noise,
            weight * 0.9,
            weight * 0,
            weight * (weight.abs() > 0.005),
            weight.sign(),
            noise,
        ]
        writes += [weight.lerp(0.02 * noise, 1e-3)] * (dtype is torch.float32)
        assert [classify(weight, written) for written in writes] == [Change.WRITE] * len(writes)
    assert classify(torch.zeros(4), torch.full((4,), 1e-9)) is Change.WRITE
    assert classify(torch.ones(4), torch.full((4,), torch.nan)) is Change.WRITE


@pytest.mark.any_device
@on_ranks(1, 2)
def test_a_temporary_change_is_no_lost_write():
    model, reference = twins(lambda: nn.Sequential(nn.Linear(13, 13), nn.Linear(300, 300)))
    for policy in ("warn", "error"):
        for dtype in (torch.float16, torch.bfloat16):
            with no_warning(), GatheredParameters(model, undeclared_writes=policy):
                model.to(dtype).float()
            assert_stored(model, reference)
    for policy in ("error", "warn"):
        with no_warning(), GatheredParameters(model, undeclared_writes=policy):
            for layer in model:
                layer.weight.data.copy_(merge_and_unmerge(layer.weight.data, 1))
    assert_stored(model, reference, atol=1e-6)


@on_ranks(2)
def test_a_reading_block_does_not_wait_for_the_device_to_warn():
    """A mock for a device: the host's tensors take the device's path, and an event says when they have arrived."""
    model = shard(plain())
    event = mock.Mock(**{"query.return_value": False})
    accelerator = mock.Mock(wraps=get_accelerator(), **{"Event.return_value": event})
    with mock.patch.multiple(write_check, is_on_device=lambda _: True, get_accelerator=lambda: accelerator):
        with no_warning():
            with GatheredParameters(model):
                model.half().float()
            with GatheredParameters(model):
                pass
            event.query.return_value = True
            holdings.after_step()
            event.reset_mock()
            event.query.return_value = False
            with GatheredParameters(model):
                model[1].bias.data.zero_()
        event.synchronize.assert_not_called()
        event.query.return_value = True
        with pytest.warns(ZeroExtWarning, match="discarded") as caught:
            holdings.after_step()
    assert caught[0].filename == __file__


@on_ranks(2)
def test_a_block_that_is_never_exited_is_named_and_let_go():
    zero_ext.install()
    engine, other, reference = engine_for(plain()), shard(plain()[0]), plain()
    for modifier_rank in (None, 0):
        block = GatheredParameters(engine, modifier_rank, undeclared_writes="ignore")
        block.__enter__()
        storages = Storages(engine.parameters())
        engine.module[0].bias.data.zero_()
        with pytest.warns(ZeroExtWarning, match=f"entered at {__file__}:.* was never exited"):
            del block
        assert not resident(engine) and storages.settled_bytes() == 0
        assert_stored(engine, reference)

    for model, steps in ((engine, 1), (other, 2)):
        with contextlib.ExitStack() as stack, warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("ignore")
            warnings.simplefilter("always", ZeroExtWarning)
            stack.enter_context(GatheredParameters(model))
            for _ in range(steps):
                assert not caught
                step(engine)
        assert [f"at {__file__}:" in str(each.message) and "across" in str(each.message) for each in caught] == [True]


@on_ranks(2)
def test_a_16_bit_save_leaves_no_copy_for_the_collector(tmp_path):
    zero_ext.install()
    engine = engine_for(plain(), {"stage3_gather_16bit_weights_on_model_save": True})
    storages, save = Storages(), engine.checkpoint_engine.save
    engine.checkpoint_engine.save = lambda state, path: (save(state, path), *map(storages.watch, state.values()))
    gc.disable()
    engine.save_16bit_model(tmp_path)
    assert storages.live_bytes() == 0
    if dist.get_rank() == 0:
        torch.testing.assert_close(torch.load(tmp_path / "pytorch_model.bin"), plain().cpu().state_dict())


class FusedHead(torch.autograd.Function):
    """Gathers its weight itself, in both passes, as TRL's fused losses do."""

    @staticmethod
    def forward(ctx, x, weight):
        ctx.save_for_backward(x, weight)
        return x @ weight.t()

    @staticmethod
    def backward(ctx, gradient):
        x, weight = ctx.saved_tensors
        with GatheredParameters(weight):
            return gradient @ weight, gradient.t() @ x


class WithFusedHead(nn.Module):
    def __init__(self):
        super().__init__()
        self.body, self.head = nn.Linear(WIDTH, WIDTH), nn.Linear(WIDTH, 5, bias=False)

    def forward(self, x):
        (weight,) = self.head.parameters()  # not by attribute, so ZeRO does not notice the use
        x = self.body(x)
        with GatheredParameters(weight):
            return (FusedHead.apply(x, weight) * FusedHead.apply(x.sin(), weight)).mean()


@pytest.mark.quick
@pytest.mark.any_device
@on_ranks(2)
def test_a_parameter_that_is_gathered_in_the_backward_pass_gets_its_gradient():
    reference = plain(WithFusedHead)
    engine = engine_for(reference)
    for seed in range(3):
        step(engine, seed)
        plain_step(reference, seed)
    assert_stored(engine, reference, atol=1e-6)
    assert not resident(engine) and not engine.module.head.weight._backward_hooks
