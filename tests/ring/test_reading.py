"""What scripts do with a model between calls and after training, each as its ZeRO stage allows."""

import copy
import os
import subprocess
import sys
import time

import deepspeed
import pytest
import torch
import torch.distributed as dist
import transformers
from deepspeed.runtime.zero.partition_parameters import ZeroParamStatus
from deepspeed.utils.zero_to_fp32 import get_fp32_state_dict_from_zero_checkpoint

import zero_ext
from tests.harness import on_ranks, run_ranks
from tests.harness.ranks import RankFailure
from tests.hf.pretrained import in_files, stored, with_lora
from tests.hf.ring.support import (
    USUAL,
    assert_trains_alike,
    config_for,
    masters_of,
    own_batches,
    ring,
    step_ring,
    weights_of,
)
from tests.hf.ring.test_training import llama
from tests.hf.split.support import zero
from tests.hf.split.tiny_models import tiny

BF16 = {"bf16": {"enabled": True}}


def assert_same(found, expected):
    found = {name: value.detach().float().cpu() for name, value in found.items()}
    torch.testing.assert_close(found, expected, rtol=0, atol=0)


def trained(model, config, **pipeline):
    step_ring(engine := ring(model, config, **pipeline), own_batches())
    return engine


@pytest.mark.any_device
@on_ranks(2, timeout=240)
def test_below_zero_3_one_rank_alone_reads_any_weight(tmp_path):
    engine = trained(model := llama(), zero(2, **BF16))
    expected = weights_of(model)
    assert not torch.equal(expected["lm_head.weight"], llama().lm_head.weight.bfloat16().float())
    if dist.get_rank() == 1:
        assert_same(model.state_dict(), expected)
        assert_same(dict(copy.deepcopy(model).named_parameters()), expected)
        torch.save(model.state_dict(), tmp_path / "state.pt")
        assert_same(torch.load(tmp_path / "state.pt", map_location="cpu"), expected)
    else:
        model.save_pretrained(tmp_path / "saved")
        assert_same(in_files(tmp_path / "saved"), expected)
    held = zero_ext.memory_stats(engine)["parameters_bytes"]
    model.to(engine.device)
    step_ring(engine, own_batches())
    assert zero_ext.memory_stats(engine)["parameters_bytes"] == held < 0.8 * 2 * model.num_parameters()


def save_on_rank_0_and_exit_at_once(folder):
    trained(model := llama(), zero(1))
    torch.save(weights_of(model), folder / f"gathered on {dist.get_rank()}.pt")
    rank = dist.get_rank()
    dist.destroy_process_group()
    if rank == 0:
        time.sleep(1)
        model.save_pretrained(folder / "saved")
    os._exit(0)


def test_an_owner_that_skips_the_exit_handlers_stays_until_rank_0_has_saved(tmp_path):
    with pytest.raises(RankFailure, match="its process died"):
        run_ranks(2, save_on_rank_0_and_exit_at_once, tmp_path)
    assert_same(in_files(tmp_path / "saved"), torch.load(tmp_path / "gathered on 0.pt"))


@on_ranks(2, timeout=240)
def test_a_penalty_on_every_weight_trains_alike():
    def penalized(model, batch):
        return model(**batch).loss + sum(weight.square().sum() for weight in model.parameters()) / 100

    for move in ("activations", "weights"):
        assert_trains_alike(llama, zero(1), loss_of=penalized, move=move)


@on_ranks(2, timeout=240)
def test_adapters_are_merged_on_one_rank_or_within_a_gather():
    def merged(weights):
        (whole := with_lora(llama())).load_state_dict(weights)
        return whole.merge_and_unload().state_dict()

    trained(model := with_lora(llama()), zero(2))
    expected = merged(weights_of(model))
    if dist.get_rank() == 0:
        plain = model.merge_and_unload()
        torch.testing.assert_close(plain.state_dict(), expected)
        assert any(weight.is_meta for weight in plain.parameters())
        (whole := llama()).load_state_dict(expected)
        torch.testing.assert_close(*(each(**own_batches()[0]).loss for each in (plain, whole)))
    dist.barrier()

    trained(model := with_lora(llama()), zero(3))
    with deepspeed.zero.GatheredParameters(list(model.parameters()), modifier_rank=0):
        torch.testing.assert_close(model.merge_and_unload().state_dict(), expected)


@pytest.mark.any_device
@on_ranks(2, timeout=240)
def test_a_zero_3_script_finds_what_it_asks_for(tmp_path):
    engine = trained(model := llama(), USUAL)
    expected, masters = weights_of(model), masters_of(model)
    assert engine.zero_optimization_stage() == 3

    def read(weight):
        is_absent = weight.ds_status == ZeroParamStatus.NOT_AVAILABLE
        with deepspeed.zero.GatheredParameters([weight] * is_absent, enabled=hasattr(weight, "ds_id")):
            return weight.data.cpu().clone()

    assert_same({name: read(weight) for name, weight in model.named_parameters()}, expected)
    with deepspeed.zero.GatheredParameters(list(model.parameters())):
        assert_same(model.state_dict(), expected)
    consolidated = engine._zero3_consolidated_16bit_state_dict()
    engine.save_checkpoint(tmp_path)
    if dist.get_rank() == 0:
        assert_same(consolidated, expected)
        assert_same(get_fp32_state_dict_from_zero_checkpoint(tmp_path), masters)
    if dist.get_rank() == 1 and engine.device.type == "cpu":
        subprocess.run([sys.executable, tmp_path / "zero_to_fp32.py", tmp_path, tmp_path / "out"], check=True)
        assert_same(torch.load(tmp_path / "out" / "pytorch_model.bin"), masters)


@on_ranks(2)
def test_a_model_that_was_loaded_in_shards_is_saved_under_the_names_of_its_files(tmp_path):
    folder = stored(tmp_path / "base", tiny("bert"))
    shards = transformers.integrations.HfDeepSpeedConfig(config_for(USUAL))
    trained(model := transformers.AutoModelForCausalLM.from_pretrained(folder), shards.config)
    if dist.get_rank() == 0:
        model.save_pretrained(tmp_path / "saved")
        assert in_files(tmp_path / "saved").keys() == in_files(folder).keys()


@on_ranks(2)
def test_a_split_model_stays_split_under_a_config_without_the_section(tmp_path):
    zero_ext.install()
    engine = trained(model := llama(), zero(2))
    engine.save_checkpoint(tmp_path)
    expected = weights_of(model)
    step_ring(engine, own_batches())
    validating = deepspeed.initialize(model=model, config={"train_micro_batch_size_per_gpu": 1})[0]
    validating.load_checkpoint(tmp_path)
    assert validating.schedule_name == "ring"
    assert_same(model.state_dict(), expected)


@on_ranks(2)
def test_trl_takes_the_hooks_off_and_puts_them_back():
    utils = pytest.importorskip("trl.models.utils")
    engine, usual = (trained(llama(), USUAL, move="activations") for _ in range(2))
    utils.remove_hooks(engine)
    utils.add_hooks(engine)
    assert step_ring(engine, own_batches()) == step_ring(usual, own_batches())
