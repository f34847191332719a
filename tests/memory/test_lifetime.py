import contextlib
import gc
import sys
import weakref
from unittest import mock

import deepspeed
import pytest
import torch
import torch.distributed as dist
from torch.utils.checkpoint import checkpoint

import zero_ext
from tests.harness import Storages, device, on_ranks
from tests.memory.engines import (
    Model,
    batches,
    build,
    build_pipeline,
    clears,
    collector_off,
    plugin_warnings,
    step,
    train,
    train_pipeline,
)

STAGES = [0, 1, 2, 3]
FP16 = {"fp16": {"enabled": True, "loss_scale": 128}}
BF16 = {"bf16": {"enabled": True}}
BF16_OPTIMIZER = {"bf16": {"enabled": True, "immediate_grad_update": True}, "data_types": {"grad_accum_dtype": "fp32"}}


def live_tensors():
    return [thing for thing in gc.get_objects() if issubclass(type(thing), torch.Tensor)]


def gathered_elements(engine):
    return sum(parameter.numel() for parameter in engine.module.parameters())


def assert_freed_at_next_collection(make_engine):
    with collector_off():
        before = {id(tensor) for tensor in live_tensors()}
        alive = weakref.ref(make_engine())
        storages = Storages(tensor for tensor in live_tensors() if id(tensor) not in before)
        assert storages.live_bytes() > 4000
        gc.collect()
        assert alive() is None
        assert storages.settled_bytes() == 0


@pytest.mark.quick
@pytest.mark.parametrize("stage", [0, 1, 2, pytest.param(3, marks=pytest.mark.any_device)])
@on_ranks(2)
def test_a_dropped_engine_is_freed_at_the_next_collection(stage):
    def trained():
        engine = build({}, stage)
        train(engine, 4)
        return engine

    assert_freed_at_next_collection(trained)


@on_ranks(1)
def test_a_dying_engine_imports_nothing():
    """The collector may run in the middle of an import, which a second one breaks before Python 3.12."""
    with collector_off():
        alive, loaded = weakref.ref(build({}, 1)), set(sys.modules)
        gc.collect()
    assert alive() is None and set(sys.modules) == loaded


@pytest.mark.parametrize(
    ("stage", "keys"), [(0, BF16), (1, BF16_OPTIMIZER), (2, BF16), (3, BF16), (0, FP16), (1, FP16)]
)
@on_ranks(1)
def test_a_dropped_engine_is_freed_in_half_precision_with_the_watch_on(stage, keys):
    if keys == BF16_OPTIMIZER and deepspeed.__version__.startswith("0.18"):
        pytest.skip("0.18 keeps a scalar for each parameter in a cache of its own")

    def trained():
        engine = build({"watch": True}, stage, **keys)
        train(engine, 3)
        return engine

    assert_freed_at_next_collection(trained)


class Checkpointed(Model):
    def forward(self, tokens):
        return (
            checkpoint(super().forward, tokens, use_reentrant=False)
            + checkpoint(self.head, self.embedding(tokens), use_reentrant=False).mean()
        )


@pytest.mark.parametrize("history", ["sharded at birth", "checkpointed", "failed in forward", "no optimizer"])
@on_ranks(1)
def test_a_dropped_zero3_engine_is_freed_whatever_it_did(history):
    def used():
        if history == "no optimizer":
            config = {"train_micro_batch_size_per_gpu": 2, "zero_optimization": {"stage": 3}}
            engine = zero_ext.initialize(model=Model(), config=config)[0]
            with torch.no_grad():
                engine(next(batches(1)))
            return engine
        with deepspeed.zero.Init(dtype=torch.float32, enabled=history == "sharded at birth"):
            model = Checkpointed() if history == "checkpointed" else Model()
        engine = build({}, 3, model)
        train(engine, 3)
        if history == "failed in forward":
            with contextlib.suppress(RuntimeError):
                engine(torch.ones(2, 2))
        return engine

    assert_freed_at_next_collection(used)


@pytest.mark.parametrize("own_engine", [True, False])
@on_ranks(2)
def test_a_dropped_pipeline_engine_with_zero1_is_freed(own_engine):
    def trained():
        engine = build_pipeline({"pipeline": own_engine}, stage=1)
        train_pipeline(engine, 2)
        return engine

    assert_freed_at_next_collection(trained)


@pytest.mark.parametrize("stage", STAGES)
@on_ranks(1)
def test_ten_rounds_leave_no_tensor_bytes(stage):
    before = {id(tensor) for tensor in live_tensors()}
    for _ in range(10):
        train(build({}, stage), 2)
    gc.collect()
    assert Storages(tensor for tensor in live_tensors() if id(tensor) not in before).settled_bytes() == 0


@on_ranks(2)
def test_one_rank_can_collect_alone():
    with collector_off():
        old = [weakref.ref(build({}, stage)) for stage in STAGES]
        current = build({}, 3)
        train(current, 1)
        if dist.get_rank() == 0:
            gc.collect()
            assert not any(reference() for reference in old)
        train(current, 2)  # a collective in a finalizer would have been paired with one of these steps'


@pytest.mark.quick
@pytest.mark.parametrize("stage", [1, 2, pytest.param(3, marks=pytest.mark.any_device)])
@on_ranks(2)
def test_training_equals_stock_across_collections_and_releases(stage):
    stock = build(None, stage)
    stock.step = torch.no_grad()(stock.step)  # without this, stock 0.18 cannot step at stages 1 and 2 over gloo
    expected = train(stock, 5)
    engine, losses = build({"cache": {"every": 1, "gc_every": 1}}, stage), []
    for tokens in batches(5):
        loss = engine(tokens)
        zero_ext.release_memory(engine)
        engine.backward(loss)
        engine.step()
        losses.append(loss.item())
    assert losses == pytest.approx(expected, rel=0 if device().type == "cpu" else 1e-5)


@on_ranks(1)
def test_a_model_that_is_kept_keeps_its_engine():
    torch.manual_seed(0)
    model = Model()
    alive = weakref.ref(build({}, 3, model))
    gc.collect()
    assert train(alive(), 3) == train(build(None, 3), 3)


@on_ranks(1)
def test_a_parameter_that_is_kept_keeps_its_gradient_hook():
    engine = build({}, 2)
    optimizer, parameter = weakref.ref(engine.optimizer), engine.module.head.weight
    vars(parameter).pop("_zero_optimizer", None)  # as when a newer engine takes the parameter over
    del engine
    gc.collect()
    assert optimizer() is not None


@on_ranks(1)
def test_destroy_leaves_no_cycle_or_hook_of_ours():
    engine = build({"watch": True}, 2)
    train(engine, 2)
    engine.destroy()
    assert not [name for name, value in vars(engine).items() if getattr(value, "__self__", None) is engine]
    for parameter in engine.module.parameters():
        assert not parameter._post_accumulate_grad_hooks and not parameter._zero_ext_gradient_hooks
    assert zero_ext.memory_stats(engine)["steps"] == 2


@on_ranks(1)
def test_an_engine_whose_end_is_collective_waits_for_destroy():
    from deepspeed.runtime.checkpoint_engine.torch_checkpoint_engine import TorchCheckpointEngine

    # A mock: the real decoupled writer needs a compiled op.
    with mock.patch.object(TorchCheckpointEngine, "is_decoupled", return_value=True):
        alive = weakref.ref(build({}, 2))
    gc.collect()
    assert alive() is not None


@pytest.mark.quick
@pytest.mark.parametrize("section", [{}, None], ids=["plugin", "stock"])
@on_ranks(2)
def test_release_memory_drops_the_parameters_that_evaluation_left(section):
    engine = build(section, 3)
    train(engine, 3)
    tokens = next(batches(1))
    engine.eval()
    with torch.no_grad():
        before = engine(tokens)
    cached = Storages(engine.module.parameters())
    assert cached.live_bytes() == zero_ext.memory_stats(engine)["gathered_parameters_bytes"] > 10_000

    zero_ext.release_memory(engine)

    assert gathered_elements(engine) == cached.settled_bytes() == 0
    assert clears(engine) == (section is not None)
    engine.train()
    assert step(engine, tokens).item() == pytest.approx(before.item())


@pytest.mark.parametrize("own_gather", [True, False])
@on_ranks(2)
def test_release_memory_leaves_an_open_gather_alone(own_gather):
    if not own_gather and deepspeed.__version__.startswith("0.18"):
        pytest.skip("before 0.19, a stock block leaves no mark on its parameters")
    engine = build({"gather": own_gather}, 3)
    weight = engine.module.head.weight
    with plugin_warnings() as warnings, deepspeed.zero.GatheredParameters(weight, modifier_rank=0):
        weight.data.fill_(7)
        zero_ext.release_memory(engine)
        assert weight.numel() == weight.ds_numel
    assert ["drops no parameter" in warning for warning in warnings] == [True] * (not own_gather)
    with zero_ext.GatheredParameters(weight):
        assert (weight == 7).all()


@on_ranks(1)
def test_a_model_in_place_of_the_engine_is_refused():
    for function in (zero_ext.memory_stats, zero_ext.release_memory):
        with pytest.raises(zero_ext.ZeroExtError, match=f"{function.__name__} takes the engine, not a Model"):
            function(Model())
