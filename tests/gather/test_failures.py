"""Whatever goes wrong on one rank, all ranks raise, the shards are intact, and the next block works."""

from datetime import timedelta
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch import nn

from tests.comm.test_groups import without_direct_connections
from tests.gather.support import (
    PERSISTENT_BIASES,
    Planted,
    Stack,
    assert_sound,
    assert_whole,
    engine_for,
    failure_of,
    on,
    plain,
    shard,
    step,
    twins,
    warmed_up,
)
from tests.harness import Storages, on_ranks
from zero_ext import GatheredParameters
from zero_ext.comm import Group, job
from zero_ext.gather import GatherError, buckets


@pytest.mark.quick
@pytest.mark.any_device
@pytest.mark.parametrize("direct", [True, False], ids=["tcp", "store"])
@on_ranks(3)
def test_a_body_that_raises_on_any_rank_commits_nothing(direct):
    if not direct:
        without_direct_connections()
    model, reference = twins()
    for culprit in range(3):
        with failure_of(culprit), GatheredParameters(model, modifier_rank=1):
            storages = Storages(model.parameters())
            model[0].weight.data.zero_()
            if on(culprit):
                raise Planted("bad file")
        assert storages.settled_bytes() == 0
        assert_sound(model, reference)
    with pytest.raises(GatherError, match="rank 2 listed 4 parameters"), GatheredParameters(model[: 1 + on(2)]):
        pass


@on_ranks(2)
def test_a_failed_write_leaves_training_as_it_was():
    engine, control = (warmed_up(engine_for(plain(), PERSISTENT_BIASES)) for _ in range(2))
    with failure_of(1), GatheredParameters(engine, modifier_rank=0):
        for param in engine.parameters():
            param.data.zero_()
        if on(1):
            raise Planted
    assert [step(engine, seed) for seed in (3, 4)] == [step(control, seed) for seed in (3, 4)]


@on_ranks(2)
def test_ranks_that_disagree_are_refused_before_the_body():
    model, reference = twins()
    rank = dist.get_rank()
    disagreements = {
        "rank 1 listed 4 parameters and rank 0 listed 2": GatheredParameters(model[: rank + 1]),
        "rank 1 listed other parameters": GatheredParameters(model[rank].weight, 0),
        "other parameters than rank 0": GatheredParameters(model[0].bias if rank else model[0].weight),
        "rank 1 gave modifier_rank=1 and rank 0 gave modifier_rank=0": GatheredParameters(model, rank),
        "rank 1 gave modifier_rank=None": GatheredParameters(model, None if rank else 0),
        "rank 1 gave modifier_rank=2. Give None, or a rank from 0 to 1": GatheredParameters(model, 2 * rank),
        "modifier_rank=-1": GatheredParameters(model, -1, check_ranks=False),
        "modifier_rank='0'": GatheredParameters(model, "0"),
        "modifier_rank=True": GatheredParameters(model, True),
        "same options": GatheredParameters(model, undeclared_writes="error" if rank else "warn"),
    }
    for message, block in disagreements.items():
        with pytest.raises(GatherError, match=message), block:
            pytest.fail("the body ran")
        assert_sound(model, reference)


@on_ranks(2)
def test_a_replacement_of_the_wrong_shape_is_refused_on_every_rank():
    model, reference = twins()
    for culprit in range(2):
        with pytest.raises(GatherError, match=rf"rank {culprit} replaced .* \(13,\) .* \(1,\)"):
            with GatheredParameters(model, modifier_rank=0):
                model[0].weight.data.zero_()
                if on(culprit):
                    model[3].bias.data = model[3].bias.data[:1]
        assert_sound(model, reference)


@on_ranks(2)
def test_a_rank_that_has_no_memory_to_enter_tells_the_others():
    model, reference = twins(lambda: Stack(2, 300))
    # A mock for a full device.
    reserve = mock.Mock(side_effect=torch.OutOfMemoryError("full")) if on(1) else buckets.reserve
    expected = pytest.raises(torch.OutOfMemoryError) if on(1) else pytest.raises(GatherError, match="rank 1 raised Out")
    with mock.patch.object(buckets, "reserve", reserve), expected, GatheredParameters(model):
        pytest.fail("the body ran")
    assert_sound(model, reference)


@on_ranks(2)
def test_the_failing_rank_raises_while_the_others_wait_for_it_in_the_body():
    model, reference = twins()
    with failure_of(0), GatheredParameters(model, modifier_rank=0):
        if on(0):
            raise Planted
        dist.barrier()
    if on(0):
        dist.barrier()
    assert_sound(model, reference)


@on_ranks(2)
def test_a_rank_that_never_comes_or_has_gone_is_named():
    group = dist.new_group(timeout=timedelta(seconds=30))
    model = shard(plain(), group)
    with GatheredParameters(model):
        pass
    if on(0):
        group.set_timeout(timedelta(seconds=0.1))
        with pytest.raises(GatherError, match=r"timed out after 0\.1 s waiting for rank 1"), GatheredParameters(model):
            pass
    dist.barrier()
    if on(1):
        job._jobs[0]._finalizer()  # what the interpreter runs at exit
        return
    group.set_timeout(timedelta(seconds=30))
    with pytest.raises(GatherError, match=r"rank 1 has exited"), GatheredParameters(model):
        pass


@on_ranks(2)
def test_without_check_ranks_only_a_write_votes():
    model, reference = twins()
    with mock.patch.object(Group, "distinct", autospec=True, side_effect=Group.distinct) as send:
        for check_ranks, modifier_rank, messages in ((False, None, 0), (False, 0, 1), (True, None, 1), (True, 0, 2)):
            send.reset_mock()
            with GatheredParameters(model, modifier_rank, check_ranks=check_ranks):
                assert_whole(model, reference)
            assert send.call_count == messages
    for _ in range(400):  # more votes than a socket's buffer holds
        with pytest.raises(Planted), GatheredParameters(model[0].bias, 0, check_ranks=False):
            raise Planted
    with failure_of(1), GatheredParameters(model, 0, check_ranks=False):
        model[0].bias.data.zero_()
        if on(1):
            raise Planted
    assert_sound(model, reference)


@pytest.mark.any_device
@on_ranks(3)
def test_a_sub_group_needs_no_other_rank():
    group = dist.new_group([1, 2])
    if on(0):
        return
    reference = plain()
    model = shard(reference, group)
    with GatheredParameters(model, modifier_rank=1):  # counted within the group
        model[0].bias.data.fill_(dist.get_rank())
    reference[0].bias.data.fill_(2)
    with failure_of(2), GatheredParameters(model, modifier_rank=0):
        if on(2):
            raise Planted
    assert_sound(model, reference)


@on_ranks(4)
def test_one_block_spans_nested_groups_and_fails_on_all_of_them():
    pair = dist.new_subgroups(2)[0]
    reference = nn.ModuleList([plain(), plain()])
    model = nn.ModuleList([shard(reference[0]), shard(reference[1], pair)])
    with GatheredParameters(model, modifier_rank=1):
        for half in model:
            half[0].bias.data.fill_(dist.get_rank())
    reference[0][0].bias.data.fill_(1)
    reference[1][0].bias.data.fill_(dist.get_rank() | 1)
    with failure_of(3), GatheredParameters(model, modifier_rank=0):
        model[1][0].bias.data.zero_()
        if on(3):
            raise Planted
    with pytest.raises(GatherError, match="rank 3 listed"), GatheredParameters([model[0], model[1][: 1 + on(3)]]):
        pass
    assert_sound(model, reference)

    crossing = shard(plain(), dist.new_subgroups_by_enumeration([[0, 2], [1, 3]])[0])
    with pytest.raises(GatherError, match="its own block"), GatheredParameters([model[1], crossing], 0):
        pass
