"""Whole weights out of a ring's model, through GatheredParameters and through TRL's sync to an inference server."""

import http.server
import threading
import urllib.request
import warnings
from functools import partial
from types import SimpleNamespace
from unittest import mock

import deepspeed
import pytest
import safetensors.torch
import torch
import torch.distributed as dist

import zero_ext
from tests.harness import device, on_ranks
from tests.hf.pretrained import in_files, with_lora
from tests.hf.ring.support import own_batches, ring, step_ring
from tests.hf.split.support import case, zero
from tests.hf.split.tiny_models import tiny
from zero_ext import holdings

tied = partial(tiny, "llama", tie_word_embeddings=True)
same = partial(torch.testing.assert_close, rtol=0, atol=0, check_device=False)


def gathered(model):
    with deepspeed.zero.GatheredParameters(model.parameters()):
        return {name: weight.detach().clone() for name, weight in model.named_parameters()}


def absent(model):
    return [name for name, weight in model.named_parameters() if weight.is_meta]


@torch.no_grad()
def halve(model):
    for weight in model.parameters():
        weight.mul_(0.5)


def check_gathering(config, folder):
    engine, rank = ring(model := tied(), config), dist.get_rank()
    dtype, lacking = model.dtype, absent(model)
    same(gathered(model), start := {name: weight.detach() for name, weight in tied().to(dtype).named_parameters()})

    with pytest.raises(ValueError if rank == 1 else zero_ext.ZeroExtError, match="on purpose"):
        with deepspeed.zero.GatheredParameters(model.parameters(), modifier_rank=1):
            halve(model)
            if rank == 1:
                raise ValueError("on purpose")
    with deepspeed.zero.GatheredParameters(model.parameters()):
        if rank == 0:
            model.save_pretrained(folder, state_dict={key: value.cpu() for key, value in model.state_dict().items()})
            same({key: value for key, value in in_files(folder).items() if key != "lm_head.weight"}, start)

    # A write reaches the owners, the slices and the master weights, so training goes on from it.
    with deepspeed.zero.GatheredParameters(model.parameters(), modifier_rank=1):
        if rank == 1:
            halve(model)
    halve(halved := tied())
    step_ring(engine, own_batches())
    step_ring(ring(halved, config), own_batches())
    same(gathered(model), gathered(halved))
    assert absent(model) == lacking != []
    return engine


@pytest.mark.any_device
@on_ranks(2, timeout=240)
def test_a_gather_reads_and_writes_all_layers_or_is_refused(tmp_path):
    check_gathering(zero(3, bf16={"enabled": True}), tmp_path)
    model = (engine := check_gathering(zero(0), tmp_path)).module
    with pytest.raises(zero_ext.ZeroExtError, match="differ in .* modifier_rank"):
        with zero_ext.GatheredParameters(model, modifier_rank=dist.get_rank()):
            pass
    with pytest.raises(zero_ext.ZeroExtError, match="iter_weights"):
        zero_ext.iter_gathered(model)
    before = gathered(model)
    engine.destroy()
    same(gathered(model), before)


@on_ranks(4, timeout=240)
def test_a_gather_also_joins_the_shards_of_replicas(tmp_path):
    check_gathering(zero(3, bf16={"enabled": True}), tmp_path)


class StandInServer(http.server.BaseHTTPRequestHandler):
    """Stands in for vLLM's server, which needs a GPU. It keeps the weights that are posted to it."""

    def do_POST(self):
        self.server.weights.update(safetensors.torch.load(self.rfile.read(int(self.headers["Content-Length"]))))
        self.send_response(200)
        self.end_headers()

    def log_message(self, *_):
        pass


class StandInClient:
    """Stands in for TRL's client, which sends through vLLM's NCCL group."""

    def __init__(self, base_url, **_):
        self.post = partial(urllib.request.build_opener(urllib.request.ProxyHandler({})).open, base_url)

    def update_named_params(self, metadata, weights):
        for (name, _, shape), (given, weight) in zip(metadata, weights, strict=True):
            assert (name, shape) == (given, list(weight.shape))
            self.post(safetensors.torch.save({name: weight.cpu()})).close()

    def get_server_info(self):
        return {"lora_config": None}

    _check_weight_transfer = init_communicator = reset_prefix_cache = reset_encoder_cache = lambda *_, **__: None


def has_older_vllm(min_version="0", **_):
    """From 0.33 on, vLLM's own code sends the weights that TRL yields."""
    return min_version < "0.33"


def synced(model):
    from trl.generation import vllm_generation

    state = SimpleNamespace(deepspeed_plugin=None)
    accelerator = SimpleNamespace(
        state=state, is_main_process=dist.get_rank() == 0, device=device(), wait_for_everyone=dist.barrier
    )
    stand_ins = mock.patch.multiple(vllm_generation, VLLMClient=StandInClient, is_vllm_available=has_older_vllm)
    with http.server.HTTPServer(("127.0.0.1", 0), StandInServer) as server, stand_ins:
        server.weights, url = {}, f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        vllm_generation.VLLMGeneration(model, accelerator, None, mode="server", server_base_url=url).sync_weights()
        server.shutdown()
    return server.weights


@on_ranks(2, timeout=240)
def test_trl_sends_the_server_what_it_would_send_of_a_whole_model():
    pytest.importorskip("trl.generation.vllm_generation")
    models = {
        "tied": tied,
        "LoRA": lambda: with_lora(tiny("llama"), init_lora_weights=False, modules_to_save=["lm_head"]),
        "DoRA on a tied model": lambda: with_lora(tied(), init_lora_weights=False, use_dora=True),
    }
    for name, make in models.items():
        with case(name):
            step_ring(ring(model := make()), own_batches())
            (whole := make()).load_state_dict(gathered(model), strict=False)
            torch.testing.assert_close(received := synced(model), synced(whole))
            assert len(received) >= (38 if dist.get_rank() == 0 else 0)


@pytest.mark.any_device
@on_ranks(2)
def test_a_write_without_a_modifier_is_discarded_as_under_zero_3(tmp_path):
    config = zero(3, bf16={"enabled": True})
    engine = ring(model := with_lora(tiny("llama"), init_lora_weights=False), config)
    start, embedding = gathered(model), model.get_input_embeddings()
    with warnings.catch_warnings():
        warnings.simplefilter("error", zero_ext.ZeroExtWarning)
        with zero_ext.GatheredParameters(model):  # as TRL syncs a server. Each time would round the frozen weights.
            model.merge_adapter()
            model.unmerge_adapter()
        with zero_ext.GatheredParameters(model, undeclared_writes="ignore"):
            halve(model)
    with pytest.warns(zero_ext.ZeroExtWarning, match="was discarded") as caught:
        with zero_ext.GatheredParameters(embedding):
            embedding.weight.data = embedding.weight.data * 2
        holdings.after_step()  # on a device, the warning may wait for this
    assert caught[0].filename == __file__
    with pytest.raises(zero_ext.GatherError, match="rank 1 changed a parameter"):
        with zero_ext.GatheredParameters(model, undeclared_writes="error"):
            if dist.get_rank() == 1:
                halve(model.get_decoder().layers[0])  # which lies on rank 0
    same(gathered(model), start)

    # What is committed within a reading block stays.
    with zero_ext.GatheredParameters(embedding), zero_ext.GatheredParameters(embedding, modifier_rank=0):
        halve(embedding)
    assert torch.equal(embedding.weight * 2, next(value for name, value in start.items() if "embed" in name))

    # Either would be overwritten by the block's end, or missing from the layers that it has brought.
    with zero_ext.GatheredParameters(model):
        engine.save_checkpoint(tmp_path)
    with zero_ext.GatheredParameters(model, 0), pytest.raises(zero_ext.GatherError, match="cannot save"):
        engine.save_checkpoint(tmp_path)
    start = gathered(model)
    for modifier_rank in (None, 0):
        with zero_ext.GatheredParameters(model, modifier_rank):
            with pytest.raises(zero_ext.GatherError, match="Leave that block first"):
                engine.load_checkpoint(tmp_path)
            with pytest.raises(zero_ext.GatherError, match="Leave that block first"):
                step_ring(engine, own_batches())
    same(gathered(model), start)
    engine.step()
    assert any(not torch.equal(weight, start[name]) for name, weight in gathered(model).items())
    engine.load_checkpoint(tmp_path)
    same(gathered(model), start)
