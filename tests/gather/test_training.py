"""Gathers at every point of training on a stock engine."""

import contextlib
import warnings

import deepspeed
import pytest
import torch
from torch import nn

from tests.gather.support import (
    BF16,
    CACHE,
    PERSISTENT_BIASES,
    PREFETCH,
    WIDTH,
    Planted,
    Stack,
    assert_stored,
    assert_whole,
    engine_for,
    in_shards,
    inputs,
    no_warning,
    plain,
    plain_step,
    resident,
    step,
    warmed_up,
)
from tests.harness import Storages, on_ranks
from zero_ext import GatheredParameters
from zero_ext.gather import GatherError

ENGINES = {
    "lean": {},
    "prefetching": {"zero": {**PREFETCH, **PERSISTENT_BIASES}, "gradient_accumulation_steps": 2},
    "caching": {"zero": {**PREFETCH, **CACHE}, **BF16},
    "autocast": {"zero": {**PREFETCH, **CACHE}, "torch_autocast": {"enabled": True, "dtype": "bfloat16"}},
}


def occupied(model):
    return {name for name, param in model.named_parameters() if param.ds_status.name != "NOT_AVAILABLE"}


def read_everything(model):
    before = occupied(model)
    with no_warning(), GatheredParameters(model):
        assert all(torch.equal(param, in_shards(param)) for param in model.parameters())
    assert occupied(model) <= before


@pytest.mark.quick
@pytest.mark.any_device
@pytest.mark.parametrize("kind", ENGINES)
@on_ranks(2)
def test_reading_everywhere_changes_no_bit_of_training(kind):
    engine, control = (engine_for(plain(), **ENGINES[kind]) for _ in range(2))
    model = engine.module

    def read_in_backward(module, arguments, output):
        output.register_hook(lambda gradient: read_everything(model))

    model[1].register_forward_pre_hook(lambda *_: read_everything(model))
    model[2].register_forward_hook(read_in_backward)
    for seed in range(4):
        loss = engine(inputs(engine, seed))
        read_everything(model)
        engine.backward(loss)
        read_everything(model)
        engine.step()
        read_everything(model)
        assert loss.item() == step(control, seed)
    assert all(map(torch.equal, map(in_shards, engine.parameters()), map(in_shards, control.parameters())))


@on_ranks(2)
def test_cached_parameters_are_released_and_persistent_ones_stay():
    engine = warmed_up(engine_for(plain(), {**CACHE, **PERSISTENT_BIASES}))
    model = engine.module
    loss = engine(inputs(engine))
    assert len(resident(model)) == 8
    bias_storage = model[0].bias.data_ptr()
    read_everything(model)
    assert resident(model) == {"0.bias", "1.bias", "2.bias", "3.bias"}
    assert model[0].bias.data_ptr() == bias_storage
    engine.backward(loss)


@pytest.mark.quick
@pytest.mark.parametrize("trains", [True, False])
@on_ranks(2)
def test_prefetches_left_by_an_early_exit_are_read_written_and_later_released(trains):
    reference = plain()
    engine = engine_for(reference, PREFETCH, trains=trains)
    engine.eval()
    with torch.no_grad():
        for stop in (None, None, None, 1):
            engine(inputs(engine), stop)
        assert {param.ds_status.name for param in engine.parameters()} >= {"INFLIGHT", "AVAILABLE"}
        prefetched = occupied(engine)
        read_everything(engine)
        with GatheredParameters(engine, modifier_rank=0):
            for param in [*engine.parameters(), *reference.parameters()]:
                param.mul_(2)
        assert occupied(engine) == prefetched
        torch.testing.assert_close(engine(inputs(engine)), reference(inputs(engine)))
    assert not occupied(engine)


@on_ranks(2)
def test_a_forward_that_raised_before_or_inside_a_block_does_no_harm():
    reference = plain()
    engine = engine_for(reference, PREFETCH)

    def forward_that_raises():
        def fail(*_):
            raise Planted

        with engine.module[2].register_forward_pre_hook(fail), contextlib.suppress(Planted):
            engine(inputs(engine))

    with GatheredParameters(engine):
        storages = Storages(engine.parameters())
        forward_that_raises()
    assert storages.settled_bytes() == 0
    for seed in range(4):
        step(engine, seed)
        plain_step(reference, seed)
    forward_that_raises()
    read_everything(engine)
    step(engine)
    plain_step(reference)
    assert_stored(engine, reference, atol=1e-5)


@pytest.mark.parametrize("zero", [PREFETCH, {"stage3_module_granularity_threshold": 10**6}], ids=["prefetch", "leaf"])
@on_ranks(2)
def test_parameters_stay_whole_while_the_model_runs(zero):
    engine = engine_for(plain(), zero)
    before = occupied(engine)
    with GatheredParameters(engine), torch.no_grad():
        pointers = [param.data_ptr() for param in engine.parameters()]
        for _ in range(4):
            engine(inputs(engine))
            for param in engine.parameters():
                param.ds_active_sub_modules.clear()  # as TRL does
        engine.empty_partition_cache()
        assert [param.data_ptr() for param in engine.parameters()] == pointers
    assert occupied(engine) <= before


class Borrower(Stack):
    def __init__(self):
        super().__init__(2)
        self.head = Head(self[0].weight)

    def forward(self, x):
        return self.head(self[1](self[0](x)).sin()).square().mean()


class Head(nn.Module):
    """Computes with a weight that is not its own, once it is told to."""

    def __init__(self, weight):
        super().__init__()
        self.borrowed, self.borrows = [weight], False

    def forward(self, x):
        if not self.borrows:
            return x * 2
        with GatheredParameters(self.borrowed, fwd_module=self):
            return x @ self.borrowed[0]


@pytest.mark.quick
@pytest.mark.parametrize("from_step", [0, 3])
@on_ranks(2)
def test_fwd_module_gives_the_right_gradients_even_after_the_trace_is_recorded(from_step):
    reference = plain(Borrower)
    engine = engine_for(reference, PREFETCH)
    for seed in range(from_step + 4):
        engine.module.head.borrows = reference.head.borrows = seed >= from_step
        step(engine, seed)
        plain_step(reference, seed)
    assert_stored(engine, reference, atol=1e-5)


@pytest.mark.any_device
@on_ranks(1, 2)
def test_steps_inside_a_reading_block_show_through():
    reference = plain()
    engine = engine_for(reference, {**PREFETCH, **PERSISTENT_BIASES})
    with no_warning(), GatheredParameters(engine):
        warnings.filterwarnings("ignore", ".*stays open across optimizer steps")
        for seed in range(4):
            with GatheredParameters(engine.module[1]):
                step(engine, seed)
            plain_step(reference, seed)
            assert_whole(engine, reference, atol=1e-5)
    assert not any("weight" in name for name in resident(engine))
    assert_stored(engine, reference, atol=1e-5)


@on_ranks(2)
def test_a_step_inside_a_writing_block_is_refused_and_can_be_taken_after_it():
    reference = plain()
    engine, bystander = engine_for(reference), engine_for(reference)
    with GatheredParameters(bystander, modifier_rank=0):
        step(engine)
    with pytest.raises(GatherError, match="cannot take an optimizer step"), GatheredParameters(engine, 0):
        step(engine)
    engine.step()
    plain_step(reference)
    plain_step(reference)
    assert_stored(engine, reference, atol=1e-5)


@on_ranks(2)
def test_each_block_guards_the_step_that_the_optimizer_has_by_then():
    engine = engine_for(plain())
    stock = type(engine.optimizer)

    def assert_guarded():
        with pytest.raises(GatherError, match="cannot take an optimizer step"), GatheredParameters(engine, 0):
            engine.optimizer.step()

    assert_guarded()
    assert_guarded()
    stock.step = lambda self: "replaced"
    assert_guarded()
    assert engine.optimizer.step() == "replaced"
    engine.optimizer.__class__ = type("Later", (stock,), {"step": lambda self: "overridden"})
    assert_guarded()
    assert engine.optimizer.step() == "overridden"


@pytest.mark.quick
@on_ranks(2)
def test_checkpoints_inside_a_block_hold_what_is_committed(tmp_path):
    reference = plain()
    engine = engine_for(reference, PERSISTENT_BIASES)
    bias = engine.module[0].bias
    with GatheredParameters(engine, modifier_rank=0):
        bias.data.fill_(2)
        engine.save_checkpoint(tmp_path)
        assert bias.tolist() == [2] * WIDTH
        with pytest.raises(GatherError, match="cannot load a checkpoint"):
            engine.load_checkpoint(tmp_path)
    with no_warning(), GatheredParameters(engine):
        assert bias.tolist() == [2] * WIDTH
        engine.load_checkpoint(tmp_path)
        assert_whole(engine, reference)


@pytest.mark.quick
@on_ranks(2)
def test_deepspeeds_own_calls_use_it_once_active():
    import zero_ext

    reference = plain()
    engine = engine_for(reference, PERSISTENT_BIASES)
    zero_ext.install()
    assert deepspeed.zero.GatheredParameters is GatheredParameters
    with GatheredParameters(engine):
        state = engine._zero3_consolidated_16bit_state_dict()
        assert_whole(engine, reference)
    if state is not None:
        torch.testing.assert_close(dict(state), dict(reference.state_dict()), check_device=False)
    plain_step(reference)
    engine.empty_partition_cache()
    engine.load_module_state_dict({"module": reference.state_dict()}, fetch_z3_params=True)
    step(engine)
    plain_step(reference)
    assert_stored(engine, reference, atol=1e-5)


@on_ranks(1)
def test_deepspeed_is_as_it_was_once_no_block_is_open():
    engine = engine_for(plain())
    classes = [type(engine), type(engine.optimizer), type(engine.optimizer.parameter_offload), deepspeed.zero.Init]
    before = [dict(vars(kind)) for kind in classes]
    with contextlib.suppress(Planted), GatheredParameters(engine):
        raise Planted
    assert [dict(vars(kind)) for kind in classes] == before
    assert all(param.is_external_param is False for param in engine.parameters())
