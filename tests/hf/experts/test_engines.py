"""LoRA and QLoRA on experts under real engines, against the whole model under plain PEFT."""

from functools import partial

import pytest
import torch
import torch.distributed as dist
import transformers

import zero_ext
from tests.harness import allocations, device, on_ranks
from tests.hf.experts.support import KINDS, folder_of, in_four_bits, on_plain_kernels, rounded, with_lora
from tests.hf.pretrained import assert_loads_as, in_files
from tests.hf.split.support import assert_trains_alike, case, everyones, sgd, split, zero
from tests.hf.split.tiny_models import micro_batches
from zero_ext import expert_stacks, hf, quantized
from zero_ext.hf.loading import read_whole

BF16 = {"bf16": {"enabled": True}}
assert_equal = partial(torch.testing.assert_close, rtol=0, atol=0)


def start(model, config=None, **pipeline):
    sizes = {"train_micro_batch_size_per_gpu": 2, "gradient_accumulation_steps": 1, "gradient_clipping": 0.0}
    ring = {"zero_ext": {"pipeline": {"stages": 2, "schedule": "ring", **pipeline}}}
    config = {**sizes, "zero_allow_untested_optimizer": True, **ring, **(config or {})}
    return zero_ext.initialize(model=model, optimizer=sgd(model), config=config)[0]


def own_batch():
    batch = micro_batches(dist.get_world_size())[dist.get_rank()]
    return {key: value.to(device()) for key, value in batch.items()}


def step(engine):
    loss = engine(**own_batch(), use_cache=False).loss
    engine.backward(loss)
    engine.step()
    return loss.item()


def step_whole(model):
    losses = [model(**batch, use_cache=False).loss for batch in micro_batches(dist.get_world_size())]
    (sum(losses) / len(losses)).backward()
    sgd(model).step()
    model.zero_grad()
    return losses[dist.get_rank()].item()


def pair(folder, four_bits, dtype=torch.float32, **options):
    """A model to split, and its reference."""
    if four_bits:
        models = in_four_bits(folder, dtype, bnb_4bit_compute_dtype=dtype), rounded(folder, dtype)
    else:
        models = (load(folder, dtype=dtype) for load in (hf.from_pretrained, stock))
    return [on_plain_kernels(with_lora(model, **options)) for model in models]


def with_four_bits(folder):
    read_whole(model := with_lora(in_four_bits(folder)))
    return model


def stock(folder, **options):
    return transformers.AutoModelForCausalLM.from_pretrained(folder, **options)


def adapters_of(model):
    import peft

    return {name: tensor.clone() for name, tensor in peft.get_peft_model_state_dict(model).items()}


def assert_same_updates(engine, reference, tolerance):
    """After two steps, each tensor of the adapter's file has changed as the reference's has."""
    before = adapters_of(reference)
    for _ in range(2):
        assert step(engine) == pytest.approx(step_whole(reference), rel=tolerance / 10)
    found, expected = dict(hf.iter_weights(engine)), adapters_of(reference)
    assert found.keys() == expected.keys()
    for name, tensor in expected.items():
        assert (found[name].cpu() - tensor).norm() < tolerance * (tensor - before[name]).norm(), name


@on_ranks(2, timeout=400)
def test_the_ring_trains_generates_and_merges_as_peft_does(tmp_path):
    expert_stacks.PIECE_ELEMENTS = 3 * 64 * 64
    for kind, four_bits, pipeline in [
        (KINDS[0], True, {}),
        (KINDS[1], True, {"memory_budget": "1GB"}),
        (KINDS[0], False, {"memory_budget": "1GB"}),
        (KINDS[1], False, {}),
    ]:
        with case(f"{kind}, {four_bits}"):
            model, reference = pair(folder_of(tmp_path, kind), four_bits)
            if not pipeline:
                model.gradient_checkpointing_enable()
            engine = start(model, zero(3), **pipeline)
            assert_same_updates(engine, reference, 1e-3)
            with torch.no_grad(), model.disable_adapter(), reference.disable_adapter():
                torch.testing.assert_close(model(**own_batch()).loss, reference(**own_batch()).loss)
            options = {"input_ids": own_batch()["input_ids"], "max_new_tokens": 4, "do_sample": False}
            assert_equal(model.eval().generate(**options), reference.eval().generate(**options))
            hf.save_pretrained(engine, tmp_path / "merged", merge_adapters=True)
            assert_loads_as(tmp_path / "merged", reference.merge_and_unload(), rtol=1e-4, atol=1e-5)
            engine.destroy()


@on_ranks(4, timeout=400)
def test_rings_with_replicas_under_zero_3(tmp_path):
    folder = folder_of(tmp_path, KINDS[0])
    for four_bits in (True, False):
        model, reference = pair(folder, four_bits)
        assert_same_updates(engine := start(model, zero(3)), reference, 1e-3)
        engine.destroy()


@on_ranks(2, timeout=400)
def test_schedules_and_an_engine_without_stages(tmp_path):
    folder = folder_of(tmp_path, KINDS[0], layers=4)
    model, reference = pair(folder, False)
    assert_trains_alike(lambda: reference, model=model, schedule="zbv").destroy()
    make = partial(with_four_bits, folder)
    for config, pipeline in [(zero(3), {"stages": 1}), (None, {"schedule": "zbv"})]:
        with case(str(pipeline)):
            assert_trains_alike(make, config, **pipeline).destroy()
    model, reference = pair(folder, True)
    assert_same_updates(start(model, zero(2, zero_ext={})), reference, 1e-3)


@on_ranks(2, timeout=400)
def test_checkpoints_bring_the_stacks_and_their_scales_to_any_layout(tmp_path):
    folder, other = folder_of(tmp_path, KINDS[0]), folder_of(tmp_path / "other", KINDS[0], seed=1)

    def model_from(base):
        return with_lora(in_four_bits(base, bnb_4bit_use_double_quant=True))

    step(engine := start(model_from(folder)))
    engine.save_checkpoint(tmp_path / "whole")
    engine.save_checkpoint(tmp_path / "adapters", exclude_frozen_parameters=True)
    hf.save_pretrained(engine, tmp_path / "expected", merge_adapters=True)
    expected = step(engine)
    engine.destroy()
    for path in (tmp_path / "adapters").rglob("*model_states.pt"):
        assert b"absmax" not in path.read_bytes()

    for layout in (start, split, partial(start, config=zero(1, zero_ext={}))):
        with case(str(layout)):
            engine = layout(model_from(other))
            engine.load_checkpoint(tmp_path / "whole")
            hf.save_pretrained(engine, tmp_path / "found", merge_adapters=True)
            assert_equal(in_files(tmp_path / "found"), in_files(tmp_path / "expected"))
            assert layout is split or step(engine) == pytest.approx(expected, rel=1e-5)
            engine.destroy()


@on_ranks(2, stand_in=True, timeout=600)
def test_in_bf16_a_device_holds_and_adds_a_small_share_of_the_model(tmp_path):
    torch.compiler.set_stance("force_eager")  # bitsandbytes compiles its kernels for a device that it does not know
    expert_stacks.PIECE_ELEMENTS = 2 * 256 * 128  # those kernels take several times a piece in scratch memory
    for kind in KINDS:
        folder = folder_of(tmp_path, kind, experts=32, width=128, inner=128, layers=4, spread=0.04)
        size = sum(tensor.nbytes for tensor in in_files(folder).values()) / 2
        for four_bits, most_held in ((True, 0.2), (False, 0.58)):
            with case(f"{kind}, {four_bits}"):
                model, reference = pair(folder, four_bits, torch.bfloat16, r=2)
                engines = []
                made = allocations(lambda: engines.append(start(model, zero(3, **BF16), move="activations")))  # noqa: B023
                assert made.left < most_held * size, made.left / size
                assert {tensor.device for tensor in quantized.tensors_of(model)} <= {device()}
                losses = [[step(engines[0]) for _ in range(2)], [step_whole(reference) for _ in range(2)]]
                falls = [sum(everyones(each[0] - each[1])) for each in losses]
                assert losses[0][0] == pytest.approx(losses[1][0], rel=0.02)  # rounding reroutes a few tokens
                assert falls[0] == pytest.approx(falls[1], rel=0.25) and falls[1] > 0.05, losses
                rise = allocations(partial(step, engines[0])).peak
                assert rise < 0.2 * size, rise / size
                engines[0].destroy()
