"""QLoRA with the real bitsandbytes, against the same quantized model whole."""

import copy
from functools import partial
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
import transformers

import zero_ext
from tests.harness import allocations, device, on_ranks
from tests.hf.pretrained import build, in_files, stored, with_lora
from tests.hf.ring import support as ring
from tests.hf.ring.test_trainers import assert_same_logs, by_trl, lora, pair, prompt
from tests.hf.split.support import assert_trains_alike, case, everyones, split, weights_of, zero
from tests.hf.split.tiny_models import WORDS, micro_batches
from tests.test_manual import snippets
from zero_ext import hf, quantized
from zero_ext.checkpoint.export import export

NF4 = {"load_in_4bit": True, "bnb_4bit_quant_type": "nf4", "bnb_4bit_use_double_quant": True}
FP4 = {"load_in_4bit": True, "bnb_4bit_quant_storage": "float32"}
INT8 = {"load_in_8bit": True}
BF16 = {"bf16": {"enabled": True}}
assert_equal = partial(torch.testing.assert_close, rtol=0, atol=0, equal_nan=True)


def folder_of(path, kind="llama", **changes):
    return stored(path, build(kind, vocab_size=WORDS, hidden_size=64, intermediate_size=128, **changes))


def load(folder, settings, deferred=False):
    options = {"quantization_config": transformers.BitsAndBytesConfig(**settings)} if settings else {}
    if deferred:
        return hf.from_pretrained(folder, **options)
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, **options)  # on the host, as there is no GPU
    for layer in quantized.layers_of(model).values():
        layer.support_avx512bf16_for_cpu = False  # or evaluating would give it another kernel than the split model's
    return model


def adapted(*arguments, deferred=False, **options):
    return with_lora(load(*arguments, deferred), init_lora_weights=False, **options).train()


@pytest.mark.slow
@pytest.mark.hf_releases
@on_ranks(1)
def test_an_unread_model_has_the_weights_and_scales_that_transformers_gives(tmp_path):
    llama, gpt2 = folder_of(tmp_path / "llama"), folder_of(tmp_path / "gpt2", "gpt2", n_inner=96)
    for number, (folder, settings) in enumerate([(llama, NF4), (llama, FP4), (llama, INT8), (gpt2, NF4), (gpt2, INT8)]):
        expected = load(folder, settings)
        for source in [(folder, settings), (stored(tmp_path / str(number), expected), None)]:
            with case(str(source)):
                models = []
                left = allocations(lambda: models.append(with_lora(load(*source, deferred=True)))).left  # noqa: B023
                adapters = sum(weight.nbytes for weight in models[0].parameters() if weight.requires_grad)
                assert left - adapters < 0.45 * sum(tensor.nbytes for tensor in quantized.tensors_of(expected))
                model = load(*source, deferred=True)
                assert_equal(copy.deepcopy(model).state_dict(), expected.state_dict())
                zero_ext.initialize(model=model, config={"train_batch_size": 1})  # with no stages
                assert list(map(type, model.parameters())) == list(map(type, expected.parameters()))
                ids = micro_batches(1)[0]["input_ids"]
                assert torch.equal(model(ids).logits, expected(ids).logits)

    def after_dora(deferred):
        import peft

        model = with_lora(peft.prepare_model_for_kbit_training(load(llama, NF4, deferred)), use_dora=True)
        return model.state_dict(), model.merge_and_unload().state_dict()

    assert_equal(after_dora(True), after_dora(False))


@pytest.mark.slow
@on_ranks(2, timeout=240)
def test_every_schedule_gives_the_update_of_the_whole_model(tmp_path):
    folder = folder_of(tmp_path)
    for name, (settings, config, options) in {
        "zbv": (NF4, None, {"schedule": "zbv"}),
        "8 bits under a budget": (INT8, None, {"memory_budget": "1GB"}),
        "ZeRO-3 with bytes": (NF4, zero(3), {}),
        "ZeRO-3 among replicas": (NF4, zero(3), {"stages": 1}),
        "bf16, which must not round packed floats": (FP4, zero(1, **BF16), {"tolerance": 0.2}),
    }.items():
        with case(name):
            model = adapted(folder, settings, deferred=True)
            engine = assert_trains_alike(partial(adapted, folder, settings), config, model=model, **options)
            held = sum(tensor.nbytes for tensor in quantized.tensors_of(model))
            assert zero_ext.memory_stats(engine)["parameters_bytes"] > held > 0
            engine.destroy()
    for settings, config, options in [(NF4, zero(3), {}), (INT8, None, {"memory_budget": "1GB"})]:
        with case(f"the ring, {settings}"):
            ring.assert_trains_alike(partial(adapted, folder, settings), config, **options).destroy()


@pytest.mark.slow
@on_ranks(2)
def test_training_after_an_evaluation_and_recomputing_8_bits(tmp_path):
    folder, batches = folder_of(tmp_path), micro_batches(4)

    def losses(evaluates):
        engine = split(adapted(folder, NF4, deferred=True))
        if evaluates:
            engine.eval_batch(iter(batches))
        return [engine.train_batch(iter(batches)).item() for _ in range(2)]

    assert losses(True) == losses(False)

    def held_after_forward(depth):
        model = adapted(folder_of(tmp_path / str(depth), num_hidden_layers=depth), INT8, deferred=True)
        model.gradient_checkpointing_enable()
        engine, outputs = ring.ring(model), []
        return allocations(lambda: outputs.append(engine(input_ids=torch.ones(1, 512, dtype=torch.long)))).left

    one_input = 512 * 64 * 4
    assert held_after_forward(6) - held_after_forward(2) < 2 * 4 * one_input  # whole, it would be five a layer


@pytest.mark.slow
@on_ranks(2, stand_in=True, timeout=240)
def test_no_device_ever_holds_the_whole_model(tmp_path):
    torch.compiler.set_stance("force_eager")  # bitsandbytes compiles its kernels for a device that it does not know
    folder = folder_of(tmp_path, num_hidden_layers=40)
    for settings, deferred, start in [(NF4, False, split), (INT8, False, ring.ring), (INT8, True, split)]:
        with case(f"{settings}, {deferred}"):
            whole, engines = load(folder, settings), []
            size = sum(tensor.nbytes for tensor in {*whole.parameters(), *quantized.tensors_of(whole)})
            model = adapted(folder, settings, deferred=deferred, r=1, target_modules=["q_proj"])
            peak = allocations(lambda: engines.append(start(model))).peak  # noqa: B023
            assert 0.4 * size < peak < 0.8 * size, (peak, size)
            assert {tensor.device for tensor in quantized.tensors_of(model)} == {device()}
            engines[0].destroy()
    small = folder_of(tmp_path / "small")
    assert_trains_alike(partial(adapted, small, NF4), model=adapted(small, NF4, deferred=True), tolerance=5e-3)


@pytest.mark.slow
@on_ranks(2, timeout=240)
def test_checkpoints_resume_strictly_in_any_layout_and_bring_their_scales(tmp_path):
    folder, other = folder_of(tmp_path / "base"), folder_of(tmp_path / "other", initializer_range=0.3)
    batch = {key: value[:1] for key, value in micro_batches(1)[0].items()}

    def plain(model):
        config = {"train_micro_batch_size_per_gpu": 1, "zero_allow_untested_optimizer": True, **zero(1)}
        return zero_ext.initialize(model=model, optimizer=ring.sgd(model), config=config)[0]

    def loss_of(engine):
        with torch.no_grad():
            if getattr(engine, "schedule_name", "ring") == "ring":
                return engine.module.eval()(**batch).loss.item()
            return engine.eval_batch(iter([batch]), num_micro_batches=1).item()

    layouts = [split, partial(split, config=zero(3), partition=[1, 3]), ring.ring, plain]
    for number, (settings, saves) in enumerate([(NF4, split), (INT8, split), (NF4, ring.ring), (NF4, plain)]):
        engine = saves(adapted(folder, settings))
        engine.save_checkpoint(saved := tmp_path / str(number))
        expected = loss_of(engine)
        engine.destroy()
        for start in layouts if number < 2 else layouts[::3]:
            with case(f"{number} into {start}"):
                engine = start(adapted(other, settings))
                assert abs(loss_of(engine) - expected) > 0.01
                engine.load_checkpoint(saved)
                assert loss_of(engine) == pytest.approx(expected, rel=1e-5)
                engine.destroy()

    engine = split(adapted(folder, NF4))
    engine.save_checkpoint(tmp_path / "adapter", exclude_frozen_parameters=True)
    export(tmp_path / "adapter", out := tmp_path / f"out{dist.get_rank()}")
    assert all("lora_" in name for name in in_files(out))
    for settings in (INT8, FP4, None):
        engine = split(model := adapted(folder, settings))
        before = weights_of(model)
        with pytest.raises(zero_ext.CheckpointError, match="base_layer.weight has the shape"):
            engine.load_checkpoint(tmp_path / "0")
        assert_equal(weights_of(model), before)


@pytest.mark.slow
@pytest.mark.hf_releases
@on_ranks(2, timeout=240)
def test_a_merged_model_is_dequantized_and_computes_what_the_adapter_did(tmp_path):
    llama, gpt2 = folder_of(tmp_path / "llama"), folder_of(tmp_path / "gpt2", "gpt2")
    packed, ids = stored(tmp_path / "packed", load(llama, NF4)), micro_batches(1)[0]["input_ids"]
    for number, (source, options, start) in enumerate(
        [
            ((packed, None), {"target_modules": ["q_proj", "down_proj"]}, split),
            ((llama, FP4), {"use_dora": True}, ring.ring),
            ((gpt2, {**INT8, "llm_int8_threshold": 0.0}), {"target_modules": ["c_fc"]}, split),
        ]
    ):
        with case(str(source)):
            whole = adapted(*source, **options).eval()
            for layer in quantized.layers_of(whole).values():
                layer.train()  # in which 8-bit layers do not round their inputs on a CPU
            engine = start(adapted(*source, deferred=True, **options))
            hf.save_pretrained(engine, out := tmp_path / str(number), merge_adapters=True)
            merged, report = transformers.AutoModelForCausalLM.from_pretrained(out, output_loading_info=True)
            assert not any(report.values()) and not quantized.layers_of(merged)
            torch.testing.assert_close(merged(ids).logits, whole(ids).logits, rtol=1e-3, atol=1e-3)
            engine.destroy()


@pytest.mark.slow
@on_ranks(2, timeout=400)
def test_dpo_and_grpo_run_unchanged_under_the_ring(tmp_path):
    sampling = {"num_generations": 2, "max_completion_length": 4, "per_device_train_batch_size": 2}

    def rewarded():
        return lora() | {"reward_funcs": lambda completions, **_: [float(len(text)) for text in completions]}

    model = partial(load, settings=NF4)
    assert_same_logs(
        {
            "DPO": by_trl(tmp_path, "DPO", pair, model, lora),
            "GRPO": by_trl(tmp_path, "GRPO", prompt, model, rewarded, evaluates=False, **sampling),
        }
    )


@on_ranks(2)
def test_the_manuals_snippet(tmp_path):
    (snippet,) = snippets("docs/qlora.md", "python")
    exec(snippet, {"name": folder_of(tmp_path)})
    assert in_files(Path("out/merged")).keys() == in_files(tmp_path).keys()


@on_ranks(2)
def test_other_methods_are_refused_by_name(tmp_path):
    import bitsandbytes

    folder = folder_of(tmp_path / "base")
    with pytest.raises(zero_ext.ConfigError, match="quantized with hqq"):
        hf.from_pretrained(folder, quantization_config={"quant_method": "hqq"})
    gptq = folder_of(tmp_path / "gptq", quantization_config={"quant_method": "gptq", "bits": 4})
    with pytest.raises(zero_ext.ConfigError, match="quantized with gptq"):
        hf.from_pretrained(gptq)
    claimed = folder_of(tmp_path / "claimed", quantization_config={"quant_method": "bitsandbytes", **NF4})
    with pytest.raises(zero_ext.ZeroExtError, match="files lack the absmax"):
        hf.from_pretrained(claimed)

    model = adapted(folder, NF4)
    model.hf_quantizer.quantization_config = transformers.FineGrainedFP8Config()  # whose kernels need a GPU
    for start in (split, ring.ring):
        with pytest.raises(zero_ext.ConfigError, match="quantized with fp8"):
            start(model)
    model = adapted(folder, NF4)
    model.set_input_embeddings(bitsandbytes.nn.Embedding4bit(WORDS, 64).to("cpu"))
    with pytest.raises(zero_ext.ConfigError, match="embed_tokens is a quantized Embedding4bit"):
        split(model)
    assert not any(everyones(any(weight.is_meta for weight in model.parameters())))
