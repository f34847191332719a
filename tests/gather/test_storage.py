"""Parameters that are stored in more than a plain shard: hpZ, quantized weights and NVMe."""

from types import SimpleNamespace

import deepspeed
import pytest
import torch
from deepspeed.ops.op_builder import AsyncIOBuilder
from deepspeed.utils import safe_get_full_fp32_param

from tests.gather.support import (
    BF16,
    PERSISTENT_BIASES,
    PREFETCH,
    Planted,
    Stack,
    assert_stored,
    assert_whole,
    engine_for,
    inputs,
    plain,
    plain_step,
    resident,
    shard,
    step,
)
from tests.harness import on_ranks
from zero_ext import GatheredParameters, compat


@on_ranks(4)
def test_hpz_computes_with_a_write_and_not_with_its_stale_copy():
    reference = plain()
    reference[1].requires_grad_(False)  # a frozen parameter's secondary copy outlives the optimizer step
    engine = engine_for(reference, {**PREFETCH, "zero_hpz_partition_size": 2})
    for seed in range(4):
        with torch.no_grad():
            engine(inputs(engine))
            assert engine.module[1].weight.ds_secondary_tensor is not None
            with GatheredParameters(engine, modifier_rank=3):
                assert_whole(engine, reference, atol=1e-5)
                for param in [*engine.parameters(), *reference.parameters()]:
                    param.add_(0.1)
        step(engine, seed)
        plain_step(reference, seed)
    assert_stored(engine, reference, atol=1e-5)


class QuantizerKernel:
    """A mock for DeepSpeed's int8 kernel, which needs a GPU."""

    Symmetric = None

    @staticmethod
    def quantize(values, groups, bits, kind):
        rows = values.float().view(groups, -1)
        scales = rows.abs().amax(1, keepdim=True).clamp(min=1e-8) / 127
        return (rows / scales).round().to(torch.int8).view(values.shape), scales.view(-1)

    @staticmethod
    def dequantize(codes, scales, groups, bits, kind):
        return (codes.view(groups, -1) * scales.view(groups, 1)).half().view(codes.shape)


@on_ranks(2)
def test_quantized_weights_are_read_as_stock_reads_them_and_keep_a_write():
    if not compat.has("deepspeed.runtime.zero.weight_quantizer:ZeROWeightQuantizer"):
        pytest.skip("this DeepSpeed has no quantizer whose kernel can be replaced")
    deepspeed.runtime.zero.weight_quantizer.ZeROWeightQuantizer.backend_module = QuantizerKernel
    reference = plain(lambda: Stack(2, 32)).requires_grad_(False)
    model = shard(reference, zero={"zero_quantized_nontrainable_weights": True})
    assert model[0].weight.ds_tensor.dtype == torch.int8
    with deepspeed.zero.GatheredParameters(model.parameters()):
        by_stock = [param.clone() for param in model.parameters()]
    untouched = model[1].weight.ds_tensor.data_ptr()
    with GatheredParameters(model, modifier_rank=1):
        assert all(map(torch.equal, model.parameters(), by_stock))
        for each in (model, reference):
            each[0].weight[-1] = 0.25
    with GatheredParameters(model):
        assert_whole(model, reference, atol=0.005)
    assert model[1].weight.ds_tensor.data_ptr() == untouched
    assert not resident(model)


class FileHandle:
    """A mock for DeepSpeed's compiled NVMe driver, over ordinary files. The swappers above it are the real ones."""

    moved = 0

    def __init__(self, **_):
        self.pending = []

    def async_pread(self, buffer, path, offset):
        self.pending.append((buffer, path, "rb"))
        return 0

    def async_pwrite(self, buffer, path, offset):
        self.pending.append((buffer, path, "wb"))
        return 0

    def wait(self):
        done, self.pending = self.pending, []
        for buffer, path, mode in done:
            FileHandle.moved += buffer.nbytes
            with open(path, mode) as file:
                (file.readinto if mode == "rb" else file.write)(buffer.detach().view(torch.uint8).numpy())
        return len(done)

    def new_cpu_locked_tensor(self, numel, like):
        return like.new_zeros(numel)

    def free_cpu_locked_tensor(self, tensor):
        pass

    def is_pinned(self, tensor):
        return True


@on_ranks(2)
def test_nvme_offload_keeps_a_write_through_a_step(tmp_path):
    if not compat.has("deepspeed.utils.pin_memory"):
        pytest.skip("this DeepSpeed offloads to NVMe only from memory that a GPU has pinned")
    AsyncIOBuilder.load = lambda *_, **__: SimpleNamespace(aio_handle=FileHandle)
    nvme = {"device": "nvme", "nvme_path": str(tmp_path)}
    zero = {
        "offload_param": {**nvme, "buffer_count": 5, "buffer_size": 2**20, "max_in_cpu": 0},
        "offload_optimizer": nvme,
        "sub_group_size": 2**20,
        **PERSISTENT_BIASES,
    }
    reference = plain(lambda: torch.nn.Sequential(torch.nn.Linear(13, 1024), Stack(7, 1024))).bfloat16()
    engine = engine_for(reference, zero, aio={"block_size": 2**16}, **BF16)
    weight = engine.module[1][0].weight
    assert weight.ds_tensor.final_location == "nvme"
    with pytest.raises(Planted), GatheredParameters(engine, modifier_rank=0):  # more parameters than swap buffers
        weight.data.zero_()
        raise Planted
    with GatheredParameters(engine):
        assert_whole(engine, reference)
    step(engine)
    expected = safe_get_full_fp32_param(weight).clone()
    with GatheredParameters(engine, modifier_rank=1):
        weight.data[::2] = expected[::2] = 0.5
    assert torch.equal(safe_get_full_fp32_param(weight), expected)
    step(engine)
    with GatheredParameters(weight):
        assert (weight[::2] - 0.5).abs().max() < 0.1


@on_ranks(2)
def test_nvme_is_touched_only_for_a_change_and_keeps_pending_gradients(tmp_path):
    if not compat.has("deepspeed.utils.pin_memory"):
        pytest.skip("this DeepSpeed offloads to NVMe only from memory that a GPU has pinned")
    AsyncIOBuilder.load = lambda *_, **__: SimpleNamespace(aio_handle=FileHandle)
    # The biases' gradients are too small to swap, so they wait for the step in host memory.
    reference = plain(lambda: torch.nn.Sequential(torch.nn.Linear(13, 1024), Stack(1, 1024))).bfloat16()
    outcomes = []
    for gathers in (False, True):
        zero = {"offload_optimizer": {"device": "nvme", "nvme_path": str(tmp_path / str(gathers))}}
        engine = engine_for(reference, {**zero, "reduce_bucket_size": 2e6}, aio={"block_size": 2**16}, **BF16)
        step(engine)
        engine.backward(engine(inputs(engine)))
        FileHandle.moved = 0
        with GatheredParameters(engine, modifier_rank=0, enabled=gathers):
            pass
        assert not FileHandle.moved
        with GatheredParameters(engine, modifier_rank=0, enabled=gathers):
            engine.module[0].weight.data.fill_(0.5)
        assert bool(FileHandle.moved) == gathers
        engine.step()
        outcomes.append([safe_get_full_fp32_param(param).clone() for param in list(engine.parameters())[1:]])
    assert all(map(torch.equal, *outcomes))


@on_ranks(2)
def test_a_write_waits_for_updates_that_outlast_the_step():
    """A mock for Reflow's workers, which need a GPU: this one writes the masters only when it is waited for."""
    engine = engine_for(plain(), {"offload_optimizer": {"device": "cpu"}}, **BF16)
    masters, bias = engine.optimizer.fp32_partitioned_groups_flat[0].data, engine.module[0].bias
    engine.optimizer._wait_for_pending_state_updates = lambda: masters.fill_(7)
    with GatheredParameters(bias, modifier_rank=0):
        bias.data.fill_(2)
    assert safe_get_full_fp32_param(bias).eq(2).all()
    assert safe_get_full_fp32_param(engine.module[1].bias).eq(7).all()
