"""Models that do not fit the device. The stand-in accelerator takes the place of a GPU, and counts the bytes."""

from functools import partial
from unittest import mock

import pytest
import torch

import zero_ext
from tests.harness import allocations, device, on_ranks
from tests.hf.pretrained import with_lora
from tests.hf.ring.support import USUAL, assert_trains_alike, masters_of, own_batches, ring, step_ring
from tests.hf.ring.test_training import adam
from tests.hf.split.support import case, everyones, zero
from tests.hf.split.tiny_models import tiny
from zero_ext.memory.host import HostMemory

llama = partial(tiny, "llama", depth=24, intermediate_size=1024)
WEIGHTS = 3_700_000  # of that model, about
NO_CPU_ADAM = {"zero_force_ds_cpu_optimizer": False}  # compiling it takes a minute


def offloading(config, *kinds):
    keys = {f"offload_{kind}": {"device": "cpu"} for kind in kinds}
    return {**config, **NO_CPU_ADAM, "zero_optimization": config["zero_optimization"] | keys}


@on_ranks(1, 2, timeout=400, stand_in=True)
def test_a_budget_below_the_weights_is_kept_from_initialize_to_a_resumed_step(tmp_path):
    stages = torch.distributed.get_world_size()
    budget, config = int(0.8 * 2 * WEIGHTS / stages), USUAL | NO_CPU_ADAM
    pipeline = {"stages": "auto" if stages == 1 else stages, "move": "activations"}
    prompt = own_batches()[0]["input_ids"][:, :3].repeat(2, 1)
    for name, make in {"full": llama, "LoRA": lambda: with_lora(llama())}.items():
        with case(name):
            engines, losses = [], []

            def train(make=make, engines=engines, losses=losses, folder=tmp_path / name):
                engines.append(engine := ring(make(), config, adam, **pipeline, memory_budget=budget))
                losses.append(step_ring(engine, own_batches()))
                engine.save_checkpoint(folder)
                step_ring(engine, own_batches(2))
                engine.load_checkpoint(folder)
                engine.module.generate(prompt, max_new_tokens=2, pad_token_id=0)
                losses.append(step_ring(engine, own_batches(1)))

            assert max(everyones(allocations(train).peak)) <= budget
            streamed = masters_of(engines[0].module)
            engines.pop().destroy()

            (resident := ring(make(), config, adam, **pipeline)).load_checkpoint(tmp_path / name)
            before = masters_of(resident.module)
            torch.testing.assert_close(step_ring(resident, own_batches(1)), losses[1], rtol=2e-3, atol=0)
            for key, weight in masters_of(resident.module).items():
                assert (streamed[key] - weight).norm() <= 0.05 * (weight - before[key]).norm(), key


@pytest.mark.slow
@on_ranks(2, 4, timeout=400, stand_in=True)
def test_offload_keys_ask_for_the_same_and_change_no_update():
    small = partial(tiny, "llama", depth=6, tie_word_embeddings=True)
    for kinds in (["optimizer"], ["param"], ["optimizer", "param"]):
        for move, config in (("activations", USUAL), ("weights", zero(3))):
            with case(f"{kinds}, {move}"):
                config = offloading(config | {"gradient_clipping": 0.3}, *kinds)
                engine = assert_trains_alike(small, config, optimizer=adam, move=move)
                states = [value for state in engine.optimizer.state.values() for value in state.values() if value.dim()]
                assert {state.device.type for state in states} == {"cpu" if "optimizer" in kinds else device().type}
                assert all(weight.is_meta for weight in engine.module.model.layers.parameters()) or "param" not in kinds


@on_ranks(2, timeout=240, stand_in=True)
def test_a_model_that_the_host_cannot_hold_is_refused_with_the_figures():
    """The node's free memory is mocked."""
    model = llama()
    with mock.patch.object(HostMemory, "headroom", return_value=(10 * 2**20, 2**30)):
        with pytest.raises(zero_ext.ConfigError, match=r"would keep \d+.* MiB in host memory, and 10.* MiB are free"):
            ring(model, USUAL, adam, memory_budget="3MB")
    assert all(type(weight) is torch.nn.Parameter and weight.is_cpu for weight in model.parameters())


@on_ranks(2, timeout=240, stand_in=True)
def test_a_checkpoints_inputs_wait_on_the_host_when_the_script_asks():
    def peak(offloads, move):
        model = tiny("llama", depth=24)
        model.gradient_checkpointing_enable({"use_reentrant": False})
        engine, ids = ring(model, USUAL, move=move), torch.ones(16, 32, dtype=torch.long, device=device())

        def call():
            with torch.autograd.graph.save_on_cpu() if offloads else torch.enable_grad():
                return engine(ids, use_cache=False).logits.sum()

        for _ in range(2):
            engine.backward(call())
        kept = []
        return allocations(lambda: kept.append(call())).left

    for move in ("activations", "weights"):
        assert peak(True, move) < peak(False, move) / 3
