"""A run that changes its layout at every step trains as one that never does."""

import deepspeed
import pytest
import torch
import torch.distributed as dist
from deepspeed.utils import safe_get_full_optimizer_state
from safetensors.torch import load_file
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper

from tests.checkpoint.runs import Run, Unsplit, model
from tests.harness import on_ranks
from zero_ext.checkpoint.export import export

V_SHAPED = [{"stages": 2, "zero": 1, "schedule": "zbv"}] if hasattr(deepspeed.pipe, "DualPipeVModule") else []
ROUTES = {
    "pipelines": [
        {"stages": 2, "zero": 3},
        {"stages": 4},
        *V_SHAPED,
        {"stages": 2, "zero": 2, "schedule": "interleaved"},
        {"stages": 1, "zero": 3},
        {"stages": 2, "zero": 1, "module": {"partition_method": "parameters"}},
        {"zero": 3},
        {"stages": 4, "zero": 1},
    ],
    "plain": [
        {"zero": 2, "stock": True, "sharding": {"round_robin_gradients": True}},
        {"zero": 3, "sharding": {"sub_group_size": 10}},
        {"zero": 0},
        {"zero": 1, "sharding": {"offload_optimizer": {"device": "cpu"}}},
        {"zero": 2, "sharding": {"round_robin_gradients": True}},
        {"zero": 3, "sharding": {"offload_optimizer": {"device": "cpu"}, "offload_param": {"device": "cpu"}}},
        {"stages": 2},
    ],
}


def exported(tag=None):
    export("saved", folder := f"export{dist.get_rank()}", tag, overwrite=True)
    return load_file(f"{folder}/model.safetensors")


@pytest.mark.slow
@pytest.mark.any_device
@pytest.mark.parametrize("route", ROUTES)
@on_ranks(4)
def test_every_step_in_another_layout(route):
    """Each engine starts from other weights, buffers and learning rates. All reuse one tag."""
    unsplit = Unsplit()
    for number, layout in enumerate(ROUTES[route]):
        run = Run(seed=number, **layout)
        if number:
            assert run.engine.load_checkpoint("saved")[1]["number"] == number - 1
        assert run.step() == pytest.approx(unsplit.step(), rel=1e-5), layout
        run.engine.save_checkpoint("saved", "last", {"number": number})
        torch.testing.assert_close(exported(), dict(unsplit.layers.state_dict()), atol=2e-5, rtol=0)
        run.engine.destroy()


def loss_scale(engine):
    scaler = getattr(engine.optimizer, "loss_scaler", None) or engine.optimizer.loss_scale_config
    return scaler.cur_scale, scaler.cur_iter


@pytest.mark.slow
@pytest.mark.any_device
@pytest.mark.parametrize("precision", ["fp16", "bf16"])
@on_ranks(4)
def test_master_weights_and_the_loss_scale_follow(precision):
    keys = {"fp16": {"enabled": True, "initial_scale_power": 2, "loss_scale_window": 1}} if precision == "fp16" else {}
    route = [{"stages": 2}, {"stages": 2, "zero": 3}, {"zero": 1}, {"zero": 0}, {"stages": 4, "zero": 2}]
    scale = next_loss = None
    for number, layout in enumerate(route):
        run = Run(seed=number, precision=precision, **layout, **keys)
        if number:
            run.engine.load_checkpoint("saved")
            run.engine.save_checkpoint("saved", "again")
            torch.testing.assert_close(exported("again"), masters := exported("step"), atol=0, rtol=0)
            assert not masters["0.weight"].equal(masters["0.weight"].half().float())
            assert not keys or loss_scale(run.engine) == scale != (4, 0)
        loss = run.step()
        assert not number or loss == pytest.approx(next_loss, rel=1e-5), layout
        run.engine.save_checkpoint("saved", "step")
        scale, next_loss = keys and loss_scale(run.engine), run.step()


@pytest.mark.quick
@on_ranks(2)
def test_weights_alone_survive_the_next_step():
    saver = Run(2, 1, seed=0, precision="fp16")
    saver.step()
    saver.engine.save_checkpoint("saved")
    saved = exported()
    for layout in ({"stages": 2, "schedule": "interleaved"}, {"stages": 1, "zero": 3}, {"zero": 1}, {"zero": 0}):
        for option in ({"load_module_only": True}, {"load_optimizer_states": False, "load_lr_scheduler_states": False}):
            run = Run(precision="fp16", optimizer=lambda groups: torch.optim.SGD(groups), **layout)
            run.engine.load_checkpoint("saved", **option)
            assert run.engine.global_steps == ("load_module_only" not in option)
            for group in run.engine.optimizer.param_groups:
                group["lr"] = 0.0
            run.step()
            assert all(weight.equal(saved[name].half()) for name, weight in run.weights().items()), (layout, option)


def wrapped(seed):
    """Torch's wrapper renames its layer's entries in the state dict, but not its parameters."""
    layers = model(seed)
    layers[3] = checkpoint_wrapper(layers[3], checkpoint_fn=lambda layer, x: layer(x))
    return layers


@pytest.mark.skipif(not deepspeed.__version__.startswith("0.20."), reason="needs DeepSpeed's parameter_alignment")
@on_ranks(2)
def test_state_dict_hooks_and_other_flat_layouts():
    unsplit, aligned = Unsplit(), {"parameter_alignment": True}
    route = [{"zero": 3}, {"zero": 3}, {"zero": 2, "sharding": aligned}, {"zero": 2}, {"zero": 0}, {"zero": 0}]
    for number, layout in enumerate(route):
        run = Run(seed=number, model=wrapped, **layout)
        if number:
            run.engine.load_checkpoint("saved")
        assert run.step() == pytest.approx(unsplit.step(), rel=1e-5), layout
        run.engine.save_checkpoint("saved")


@on_ranks(2)
def test_an_elastic_checkpoint_and_one_in_torchs_older_format():
    """An elastic one holds no group options, so the first step after it has the new engine's rates."""
    options = {"sharding": {"elastic_checkpoint": True}, "checkpoint": {"checkpoint_serialization": False}}
    (saver := Run(zero=1, seed=0, **options)).step()
    saver.engine.save_checkpoint("saved")
    (run := Run(zero=3)).engine.load_checkpoint("saved")
    for name in ("exp_avg", "exp_avg_sq"):
        moments = [safe_get_full_optimizer_state(each.layers[0].weight, name) for each in (saver, run)]
        assert moments[0].any() and moments[0].equal(moments[1])
