import gc
import weakref

import deepspeed
import pytest
import torch
import torch.distributed as dist
from torch import nn

from tests.gather.support import (
    Planted,
    Stack,
    assert_stored,
    assert_whole,
    in_shards,
    last_rank,
    plain,
    resident,
    shard,
    twins,
)
from tests.harness import Storages, allocations, device, on_ranks
from zero_ext import ConfigError, GatheredParameters, holdings


class Assorted(nn.Module):
    """Fewer elements than ranks, none at all, odd sizes, large ones that travel alone, and four dtypes."""

    def __init__(self):
        super().__init__()
        shapes = [(), (1,), (2, 1), (0, 3), (5, 7), (3, 5, 7), (64,), (257, 513)]
        dtypes = [torch.float32, torch.bfloat16, torch.float16, torch.float64]
        self.weights = nn.ParameterList(torch.randn(shape).to(dtype) for shape in shapes for dtype in dtypes)


@pytest.mark.quick
@pytest.mark.any_device
@on_ranks(1, 2, 3, 4)
def test_every_size_and_dtype_is_read_and_written_exactly():
    model, reference = twins(Assorted)
    for bucket_size in ("64MiB", 300, 1):
        with GatheredParameters(model, modifier_rank=last_rank(), bucket_size=bucket_size), torch.no_grad():
            assert_whole(model, reference)
            storages = Storages(model.parameters())
            for param, twin in zip(model.parameters(), reference.parameters(), strict=True):
                param.add_(dist.get_rank() + 1)
                twin.add_(last_rank() + 1)
        assert_stored(model, reference)
        assert storages.settled_bytes() == 0
        assert [p.dtype for p in model.parameters()] == [p.dtype for p in reference.parameters()]


@on_ranks(2)
def test_any_container_is_gathered():
    model, reference = twins()
    forms = [
        model,
        model.parameters(),
        model.named_parameters(),
        dict(model.named_parameters()),
        model.state_dict(keep_vars=True),
        set(model.parameters()),
        [[model[0], None], {"rest": (layer.parameters() for layer in model)}, torch.ones(2)],
        list(model.parameters())[:: -1 if dist.get_rank() else 1] * 2,
    ]
    for form in forms:
        with GatheredParameters(form):
            assert_whole(model, reference)
        assert not resident(model)
    with GatheredParameters(model[1].bias):
        assert resident(model) == {"1.bias"}
    with GatheredParameters(model, enabled=False):
        assert not resident(model)


def test_a_block_without_sharded_parameters_needs_no_process_group():
    layer = nn.Linear(2, 2)
    for nothing in (None, [], layer):
        with GatheredParameters(nothing, modifier_rank=0) as result:
            layer.bias.data.fill_(3)
        assert result is None
    assert layer.bias.tolist() == [3, 3]


def test_bad_arguments_are_named():
    with pytest.raises(TypeError, match="cannot gather the str 'weight'"):
        GatheredParameters(["weight"])
    with pytest.raises(ConfigError, match="warn, error, ignore"):
        GatheredParameters([], undeclared_writes="shout")


@on_ranks(2)
def test_it_has_the_attributes_of_stock_and_can_be_reentered():
    model, reference = twins()
    ours, stock = (kind(model.parameters(), 1) for kind in (GatheredParameters, deepspeed.zero.GatheredParameters))
    assert list(map(id, ours.params)) == list(map(id, stock.params))
    assert (ours.enabled, ours.src_rank, ours.fwd_module) == (stock.enabled, stock.src_rank, stock.fwd_module)
    for _ in range(2):
        with ours, ours:
            assert_whole(model, reference)
        assert not resident(model)


@on_ranks(3)
def test_an_escaped_alias_stays_valid_and_pins_only_its_parameter():
    model, reference = twins()
    with GatheredParameters(model):
        storages = Storages(model.parameters())
        row = model[2].weight.data[4]
    with GatheredParameters(model, modifier_rank=0):
        model[2].weight.data.zero_()
    assert storages.live_bytes() == reference[2].weight.nbytes
    assert torch.equal(row, reference[2].weight[4])


@pytest.mark.any_device
@on_ranks(1, 3)
def test_the_peak_is_near_what_is_gathered_and_nothing_is_left():
    for depth, width in ((40, 127), (3, 401), (1, 401)):
        model, reference = twins(lambda depth=depth, width=width: Stack(depth, width))
        whole = sum(param.nbytes for param in reference.parameters())
        for modifier_rank in (None, 0):

            def visit(model=model, modifier_rank=modifier_rank):
                with GatheredParameters(model, modifier_rank):
                    pass

            visit()
            peak, left = allocations(visit)
            assert whole <= peak <= 1.25 * whole
            assert left == 0


@on_ranks(3)
def test_small_parameters_share_a_few_collectives():
    model = shard(plain(lambda: Stack(100, 32)))
    for modifier_rank, most in ((None, 3), (0, 10)):
        with torch.profiler.profile() as profiler, GatheredParameters(model, modifier_rank):
            pass
        assert 0 < sum(event.name.startswith("c10d::") for event in profiler.events()) <= most


@on_ranks(2)
def test_bucket_size_caps_the_scratch():
    model, reference = twins(lambda: Stack(40, 64))

    def visit():
        with GatheredParameters(model, modifier_rank=0, bucket_size="20KiB"):
            pass

    visit()
    assert allocations(visit).peak <= sum(param.nbytes for param in reference.parameters()) + 20 * 1024


@on_ranks(2)
def test_a_kept_error_holds_no_memory_and_a_dropped_model_goes():
    model = shard(plain())
    with pytest.raises(Planted) as kept, GatheredParameters(model, modifier_rank=0):
        storages = Storages(model.parameters())
        raise Planted
    assert storages.settled_bytes() == 0
    watched = weakref.ref(model[0].weight)
    del model, kept
    gc.collect()
    assert watched() is None


@on_ranks(1)
def test_open_blocks_are_listed_when_an_error_is_reported():
    model, seen = shard(plain()), []
    holdings.observe_errors(lambda error: seen.append((type(error), holdings.describe()["open gathers"])))
    with pytest.raises(Planted), GatheredParameters(model[0].bias):
        raise Planted
    [(kind, [line])] = seen
    assert kind is Planted
    assert line.startswith(f"52 B for reading, at {__file__}:")
    assert holdings.describe()["open gathers"] == []


@on_ranks(2)
def test_it_works_in_inference_mode_and_inside_zero_init():
    model, reference = twins()
    with torch.inference_mode(), GatheredParameters(model, modifier_rank=0):
        model[0].bias.fill_(2)
    reference[0].bias.data.fill_(2)
    with deepspeed.zero.Init(dtype=torch.float16), GatheredParameters(model):
        assert_whole(model, reference)
        model(torch.ones_like(model[0].weight)).backward()
    assert model[0].weight.grad.abs().sum() > 0


@on_ranks(2)
def test_apply_under_zero_init_keeps_its_write_and_leaves_parameters_whole():
    with deepspeed.zero.Init(dtype=torch.float32):
        layer = nn.Linear(3, 3)
        with GatheredParameters(layer, undeclared_writes="error"):
            layer.apply(lambda module: module.bias.data.fill_(dist.get_rank() + 5))
            assert layer.bias.tolist() == [5, 5, 5]
    assert torch.equal(in_shards(layer.bias), torch.full((3,), 5.0, device=device()))
    assert not resident(layer)
