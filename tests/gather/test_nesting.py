import contextlib

import deepspeed
import pytest
import torch.distributed as dist

from tests.gather.support import (
    Planted,
    assert_sound,
    assert_stored,
    assert_whole,
    failure_of,
    no_warning,
    on,
    resident,
    twins,
)
from tests.harness import on_ranks
from zero_ext import GatheredParameters, ZeroExtWarning, compat
from zero_ext.gather import GatherError


@pytest.mark.quick
@pytest.mark.any_device
@on_ranks(2)
def test_inner_and_outer_modifiers_both_keep_their_writes():
    model, reference = twins()
    reference[1].weight.data[:3] = 5
    with GatheredParameters(model[:2], modifier_rank=0):
        alias = model[1].weight.data
        if on(0):
            alias[0] = 5
        with GatheredParameters(model[1:], modifier_rank=1, bucket_size=100):
            if on(1):
                model[1].weight.data[1] = 5
        assert len(resident(model)) == 4
        if on(0):
            alias[2] = 5
        with GatheredParameters(model):
            assert_whole(model, reference)
    assert_sound(model, reference)


@on_ranks(2)
def test_a_failed_inner_block_is_undone_though_the_outer_catches_the_error():
    model, reference = twins()
    reference[0].bias.data.fill_(1)
    with GatheredParameters(model[:2], modifier_rank=0):
        model[0].bias.data.fill_(1)
        with failure_of(1), GatheredParameters(model, modifier_rank=0):
            model[0].bias.data = model[0].bias.data * 2
            model[3].bias.data.zero_()
            if on(1):
                raise Planted
        with contextlib.suppress(Planted), GatheredParameters(model[0]):
            model[0].weight.data.zero_()
            raise Planted
        assert_whole(model[:2], reference[:2])
    assert_sound(model, reference)


@on_ranks(2)
def test_a_failed_outer_writer_undoes_inner_writes_to_its_own_parameters_only():
    model, reference = twins()
    with failure_of(0), GatheredParameters(model[0], modifier_rank=0):
        with GatheredParameters(model[:2], modifier_rank=1):
            model[0].bias.data.zero_()
            model[1].bias.data.zero_()
        if on(0):
            raise Planted
    reference[1].bias.data.zero_()
    assert_sound(model, reference)


@on_ranks(3)
def test_a_rank_that_fails_before_an_inner_block_does_not_strand_the_others():
    model, reference = twins()
    with failure_of(1), GatheredParameters(model[0], modifier_rank=0):
        model[0].bias.data.zero_()
        if on(1):
            raise Planted
        for layer in model:
            with pytest.raises(GatherError, match="rank 1 raised Planted"), GatheredParameters(layer, 0):
                pytest.fail("the body ran")
    assert_sound(model, reference)


@pytest.mark.parametrize("check_ranks", [True, False])
@on_ranks(3)
def test_the_modifier_may_enter_an_inner_block_alone(check_ranks):
    model, reference = twins()
    with GatheredParameters(model, modifier_rank=1, check_ranks=check_ranks):
        if on(1):
            with GatheredParameters(model[0], 1, check_ranks=check_ranks):
                model[0].bias.data.zero_()
            with GatheredParameters(model[1], check_ranks=check_ranks):
                model[1].bias.data.zero_()
            with contextlib.suppress(Planted), GatheredParameters(model[2], 1, check_ranks=check_ranks):
                model[2].bias.data.zero_()
                raise Planted
    reference[0].bias.data.zero_()
    reference[1].bias.data.zero_()
    assert_sound(model, reference)


@on_ranks(2)
def test_any_other_block_that_one_rank_enters_alone_is_an_error_on_all():
    model, reference = twins()
    for loner, layer in ((1, 0), (0, 1)):
        with pytest.raises(GatherError, match=f"rank {loner} entered another"), GatheredParameters(model[0], 0):
            model[0].bias.data.zero_()
            if on(loner):
                with GatheredParameters(model[layer]):
                    pytest.fail("the body ran")
        assert_sound(model, reference)


@on_ranks(2)
def test_an_inner_writer_does_not_commit_the_undeclared_writes_around_it():
    model, reference = twins()
    weight = model[0].weight
    with pytest.warns(ZeroExtWarning, match="discarded"), GatheredParameters(model):
        weight.data[:2] += dist.get_rank() + 1
        with GatheredParameters(model), GatheredParameters(weight, modifier_rank=1):
            weight.data[1:3] = 7
        assert weight[1:3].eq(7).all()
    reference[0].weight.data[1:3] = 7
    assert_stored(model, reference)


@on_ranks(2)
def test_readers_report_only_their_own_writes():
    model, reference = twins()
    reference[0].bias.data.zero_()
    with no_warning(), GatheredParameters(model):
        with GatheredParameters(model[0], modifier_rank=0):
            model[0].bias.data.zero_()
        with GatheredParameters(model[1], undeclared_writes="ignore"):
            model[1].bias.data.zero_()
        assert_whole(model, reference)


@on_ranks(2)
def test_blocks_may_end_in_the_order_in_which_they_began():
    model, reference = twins()
    first, second = GatheredParameters(model[:2]), GatheredParameters(model[1:3], modifier_rank=0)
    first.__enter__()
    second.__enter__()
    first.__exit__(None, None, None)
    assert resident(model) == {"1.weight", "1.bias", "2.weight", "2.bias"}
    for each in (model, reference):
        each[1].bias.data.zero_()
    second.__exit__(None, None, None)
    assert_sound(model, reference)


@on_ranks(2)
def test_it_nests_with_stock_blocks():
    model, reference = twins()
    reference[0].bias.data.zero_()
    with no_warning(), GatheredParameters(model):
        with deepspeed.zero.GatheredParameters(model.parameters(), modifier_rank=1):
            if on(1):
                model[0].bias.data.zero_()
        assert_whole(model, reference)
    assert_sound(model, reference)
    if not compat.has("deepspeed.runtime.zero.partition_parameters:DS_Z3_GATHERED_PARAM_CONTEXT_DEPTH_ATTR"):
        pytest.skip("this DeepSpeed does not mark the parameters of an open block")
    with deepspeed.zero.GatheredParameters(model.parameters()):
        with GatheredParameters(model):
            pass
        assert_whole(model, reference)
