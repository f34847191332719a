import pytest
import torch
from torch import nn

from tests.gather.support import Planted, Stack, assert_sound, assert_stored, no_warning, on, resident, twins
from tests.harness import Storages, allocations, on_ranks
from zero_ext import ConfigError, ZeroExtWarning, iter_gathered
from zero_ext.gather import GatherError

LAYER_BYTES = 4 * 13 * 14


def tied():
    model = Stack()
    model[3].weight = model[0].weight
    return model


@pytest.mark.quick
@pytest.mark.any_device
@on_ranks(1, 3)
def test_it_yields_each_parameter_once_whole_and_in_order():
    model, reference = twins(tied)
    expected = dict(reference.named_parameters())
    for source in (model, model.named_parameters(remove_duplicate=False), model.state_dict(keep_vars=True)):
        names = []
        for batch in iter_gathered(source, LAYER_BYTES):
            assert resident(model) == {name for name, _ in batch}
            assert all(torch.equal(param, expected[name]) for name, param in batch)
            names.append([name for name, _ in batch])
        assert names == [["0.weight", "0.bias"], ["1.weight", "1.bias"], ["2.weight", "2.bias"], ["3.bias"]]
    for batch in iter_gathered(model, "100 B", modifier_rank=0):
        for name, param in batch:
            param.data.mul_(2)
            expected[name].data.mul_(2)
    assert_sound(model, reference)


@on_ranks(2)
def test_the_peak_follows_the_budget_and_not_the_model():
    for depth, width, budget in ((8, 64, 100_000), (64, 64, 100_000), (4, 400, 1000)):
        model = twins(lambda depth=depth, width=width: Stack(depth, width))[0]
        for modifier_rank in (None, 0):

            def walk(model=model, budget=budget, modifier_rank=modifier_rank):
                for _ in iter_gathered(model, budget, modifier_rank):
                    pass

            walk()
            peak, left = allocations(walk)
            assert peak <= 1.25 * max(budget, 4 * width**2)
            assert left == 0


@on_ranks(2)
def test_leaving_a_reading_loop_early_releases_at_once():
    model, reference = twins()
    with no_warning():
        for batch in iter_gathered(model, LAYER_BYTES):
            storages = Storages(param for _, param in batch)
            break
        assert storages.settled_bytes() == 0
        with pytest.raises(Planted):
            for _ in iter_gathered(model, LAYER_BYTES):
                raise Planted
        with iter_gathered(model, LAYER_BYTES) as unused, iter_gathered(model, LAYER_BYTES) as batches:
            next(batches)
    assert list(unused) == list(batches) == []
    assert_sound(model, reference)


def zero_until(batches, stop):
    for number, batch in enumerate(batches):
        for _, param in batch:
            param.data.zero_()
        if number == 1 and stop():
            break


def zero_layers(model, count):
    for param in model[:count].parameters():
        param.data.zero_()


@on_ranks(2)
def test_break_commits_the_batch_in_hand_only_under_with():
    model, reference = twins()
    with pytest.warns(ZeroExtWarning, match="not committed"):
        zero_until(iter_gathered(model, LAYER_BYTES, modifier_rank=0), lambda: True)
    zero_layers(reference, 1)
    assert_sound(model, reference)
    with no_warning(), iter_gathered(model, LAYER_BYTES, modifier_rank=0) as batches:
        zero_until(batches, lambda: True)
    zero_layers(reference, 2)
    assert_sound(model, reference)


@on_ranks(2)
def test_a_rank_that_fails_or_stops_in_a_writing_loop_stops_all():
    model, reference = twins()
    zero_layers(reference, 1)

    def fail_on_rank_1():
        if on(1):
            raise Planted

    with pytest.raises(Planted if on(1) else GatherError):
        for number, batch in enumerate(iter_gathered(model, LAYER_BYTES, 0)):
            zero_until([batch], None)
            if number == 1:
                fail_on_rank_1()
    assert_sound(model, reference)
    with pytest.raises(Planted if on(1) else GatherError), iter_gathered(model, LAYER_BYTES, 0) as batches:
        zero_until(batches, fail_on_rank_1)
    assert_sound(model, reference)
    with pytest.raises(GatherError, match="rank 1 left a loop"), iter_gathered(model, LAYER_BYTES, 0) as batches:
        zero_until(batches, lambda: on(1))
    assert_sound(model, reference)


@on_ranks(2)
def test_ranks_whose_lists_differ_only_at_the_end_are_refused_at_the_start():
    model, reference = twins()
    with pytest.raises(GatherError, match="other parameters"):
        next(iter_gathered(model[: 3 + on(1)], LAYER_BYTES))
    assert_sound(model, reference)


@on_ranks(2)
def test_two_streams_may_be_zipped():
    (source, reference), target = twins(), twins(lambda: nn.Sequential(*list(Stack(5))[1:]))[0]
    for olds, news in zip(iter_gathered(source, LAYER_BYTES), iter_gathered(target, LAYER_BYTES, 1), strict=True):
        for (_, old), (_, new) in zip(olds, news, strict=True):
            new.data.copy_(old)
    assert_stored(target, reference)


def test_unsharded_models_are_walked_too_and_a_bad_budget_is_refused_at_once():
    assert [len(batch) for batch in iter_gathered(Stack(), 2 * LAYER_BYTES)] == [4, 4]
    with pytest.raises(ConfigError, match="max_bytes=0"):
        iter_gathered(Stack(), 0)
