"""ZeRO-2 and ZeRO-3 under the pipeline engine."""

from unittest import mock

import deepspeed
import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from deepspeed.pipe import LayerSpec, TiedLayerSpec
from torch import nn

import zero_ext
from tests.harness import on_ranks
from tests.pipe.trial import (
    VOCAB,
    WIDTH,
    Block,
    Trial,
    adam,
    initialize,
    language_layers,
    module_for,
    project,
    token_loss,
    tokens,
    whole,
)
from zero_ext.pipe.runtime import split

stages = pytest.mark.parametrize("zero", [2, 3])
schedules = pytest.mark.parametrize("schedule", ["1f1b", "interleaved", "dualpipev"])
OFFLOAD = {"zero_optimization": {"offload_optimizer": {"device": "cpu"}}}


@pytest.mark.any_device
@stages
@schedules
@on_ranks(4)
def test_adam_steps_equal_the_unsplit_models(schedule, zero):
    trial = Trial(schedule, ranks=2, zero=zero, tied=True, clip=0.3, optimizer=adam, overlap=schedule != "1f1b")
    trial.run(4)
    assert float(trial.engine.get_global_grad_norm()) == pytest.approx(trial.reference_norm.item(), rel=1e-3)


@pytest.mark.slow
@stages
@on_ranks(6)
def test_three_replicas(zero):
    Trial(ranks=2, zero=zero, tied=True, clip=0.3, optimizer=adam).run(3)


@pytest.mark.slow
@stages
@pytest.mark.parametrize(
    ("schedule", "precision"),
    [("interleaved", "fp16"), ("dualpipev", "bf16"), ("1f1b", "bf16_wide")],
)
@on_ranks(4)
def test_precisions(schedule, precision, zero):
    Trial(schedule, ranks=2, zero=zero, precision=precision, tied=True, clip=1.0).run()


@pytest.mark.slow
@stages
@pytest.mark.parametrize(("schedule", "reentrant"), [("1f1b", False), ("interleaved", False), ("dualpipev", True)])
@on_ranks(4)
def test_checkpointing(schedule, reentrant, zero):
    config = {"pipeline": {"use_reentrant": reentrant, "activation_checkpoint_interval": 1}}
    Trial(schedule, ranks=2, zero=zero, tied=True, config=config).run()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("schedule", "zero"),
    [("zb1p", 1), ("interleaved", 2), ("zbv", 2), ("dualpipev", 3)],
)
@on_ranks(4)
def test_optimizer_offload(schedule, zero):
    Trial(schedule, ranks=2, zero=zero, tied=True, clip=0.3, optimizer=adam, config=OFFLOAD).run(3)


@on_ranks(4)
def test_parameter_offload_and_no_reuse():
    sharding = {"offload_param": {"device": "cpu"}, "stage3_max_reuse_distance": 0, "sub_group_size": 200}
    config = {"zero_optimization": {**OFFLOAD["zero_optimization"], **sharding}}
    Trial(ranks=2, count=6, zero=3, tied=True, clip=0.3, optimizer=adam, config=config).run(3)


@on_ranks(2)
def test_a_reduce_setting_that_cannot_apply_is_refused():
    with pytest.raises(zero_ext.ZeroExtError, match='reduce to "step"|lacks'):
        Trial("zb1p", zero=3, reduce="micro_batch")
    with pytest.raises(zero_ext.ConfigError, match="needs ZeRO-2 or ZeRO-3"):
        Trial(zero=1, reduce="micro_batch")


@stages
@on_ranks(4)
def test_with_reduce_step_the_collectives_do_not_grow_with_the_micro_batches(zero):
    def collectives(reduce, count):
        config = {"zero_optimization": {"stage3_max_reuse_distance": 0}}
        trial = Trial(ranks=2, count=count, zero=zero, reduce=reduce, tied=True, clip=0.3, config=config)
        group = trial.engine.grid.get_data_parallel_group()
        data, before = trial.data(), group._get_sequence_number_for_group()
        trial.engine.train_batch(iter(data[trial.replica]))
        used = group._get_sequence_number_for_group() - before
        trial.step_reference(data)
        trial.check_weights()
        return used

    assert collectives("step", 2) == collectives("step", 8) < collectives("micro_batch", 8) / 3


@on_ranks(2)
def test_with_reduce_micro_batch_a_layer_is_whole_only_near_its_use():
    def deep(stages):
        return language_layers(4 * stages)

    sharding = {"stage3_max_reuse_distance": 0, "stage3_param_persistence_threshold": 0}
    trial, seen = Trial(ranks=1, zero=3, layers=deep, config={"zero_optimization": sharding}), []

    def look(*_):
        gathered = sum(any(parameter.numel() for parameter in layer.parameters()) for layer in trial.layers)
        seen.append((gathered, len(trial.engine._sharded.stash.sums)))

    for block in trial.layers[1:-1]:
        block.up.register_forward_hook(look)
        block.up.register_full_backward_hook(look)
    trial.step()
    layers, gradients = map(max, zip(*seen, strict=True))
    assert layers == 2 and 0 < gradients <= len(list(trial.layers[1].parameters()))


@on_ranks(4)
def test_evaluation_between_steps():
    trial = Trial("interleaved", ranks=2, zero=3, tied=True)
    for _ in range(2):
        trial.step()
        data = trial.data(7)
        loss = trial.engine.eval_batch(iter(data[trial.replica]))
        assert loss.item() == pytest.approx(trial.reference_loss(data).item(), rel=1e-4)


SHARDED = {"train_micro_batch_size_per_gpu": 2, "gradient_accumulation_steps": 4, "zero_optimization": {"stage": 3}}


def specs():
    table = TiedLayerSpec("table", nn.Embedding, VOCAB, WIDTH)
    head = TiedLayerSpec("table", nn.Embedding, VOCAB, WIDTH, forward_fn=project)
    return [table, *(LayerSpec(Block) for _ in range(5)), head]


@schedules
@on_ranks(4)
def test_built_under_zero_init(schedule):
    def losses(sharded):
        options = {"loss_fn": token_loss, "seed_layers": True, "partition_method": "parameters"}
        options["seed_fn"] = lambda seed: torch.manual_seed(int(seed))
        with zero_ext.zero.Init(config_dict_or_path=SHARDED, dtype=torch.float32, enabled=sharded):
            module = module_for(schedule, specs(), ranks=2, **options)
        assert all(hasattr(parameter, "ds_id") == sharded for parameter in module.parameters())
        config = {**SHARDED, "zero_optimization": {"stage": 3 if sharded else 0}}
        engine = initialize(model=module, optimizer=adam(module.parameters()), config=config)
        replica = engine.grid.data_parallel_id
        return [engine.train_batch(iter(tokens(4, 10 * step + replica))).item() for step in range(3)]

    expected = losses(sharded=False)
    assert losses(sharded=True) == pytest.approx(expected, rel=1e-4)


@on_ranks(4)
def test_layers_sharded_across_stages_are_refused():
    with zero_ext.zero.Init(config_dict_or_path=SHARDED):
        layers = [Block(), Block()]
    module = deepspeed.PipelineModule([*layers, torch.relu, torch.relu], num_stages=2, partition_method="uniform")
    with pytest.raises(zero_ext.ConfigError, match="LayerSpec|refuses its layers"):
        initialize(model=module, config=SHARDED)


@on_ranks(4)
def test_gathers_stay_within_a_stage():
    trial = Trial(ranks=2, zero=3)
    trial.step()
    if trial.engine.stage_id == 0:  # the other stage takes no part
        for group in zero_ext.iter_gathered(trial.engine.module, max_bytes=2000, modifier_rank=1):
            for _, parameter in group:
                parameter.data.mul_(0.5 if trial.replica == 1 else 7)
    for layer in trial.reference[:2]:
        for parameter in layer.parameters():
            parameter.data.mul_(0.5)
    trial.step()


@on_ranks(4)
def test_a_stage_holds_only_its_shards_between_steps():
    trial = Trial(ranks=2, zero=3, tied=True, config={"zero_optimization": {"stage3_param_persistence_threshold": 0}})
    trial.step()
    parameters = list(trial.engine.module.parameters())
    assert sum(parameter.numel() for parameter in parameters) == 0
    assert all(parameter.ds_tensor.numel() == -(-whole(parameter).numel() // 2) for parameter in parameters)
    assert dist.get_world_size() == 2 * trial.replicas


@on_ranks(2)
def test_small_weights_come_back_from_the_update_in_one_gather():
    trial = Trial(ranks=1, zero=3, reduce="step", optimizer=adam, layers=lambda _: language_layers(3))
    trial.run()
    engine, backend, counts = trial.engine, deepspeed.comm.comm.cdb, []
    update = engine._exec_optimizer_step

    def counted_update():
        with mock.patch.object(backend, "all_gather_into_tensor", wraps=backend.all_gather_into_tensor) as gather:
            update()
        counts.append(gather.call_count)

    engine._exec_optimizer_step = counted_update
    trial.step()
    resident = [parameter for parameter in engine.module.parameters() if parameter.numel()]
    assert counts == [1] and len(resident) > 1, (counts, len(resident))


@pytest.mark.parametrize("schedule", ["zb1p", "dualpipev"])
@on_ranks(4)
def test_backward_passes_split_under_zero_3(schedule):
    trial = Trial(schedule, ranks=2, zero=3, reduce="step", tied=True, clip=0.3, optimizer=adam)
    linear = F.linear
    with mock.patch.object(split, "_run_fork", wraps=split._run_fork) as weight_pass:
        trial.run()
    assert weight_pass.called or trial.engine.stage_id == 0
    assert F.linear is linear
