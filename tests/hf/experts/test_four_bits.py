"""Experts in four bits, on one process, against plain Transformers with the same rounded weights."""

import copy
import pickle
from unittest import mock

import pytest
import torch
import transformers
from bitsandbytes import functional

import zero_ext
from tests.harness import allocations
from tests.hf.experts.support import (
    KINDS,
    NF4,
    assert_same_pass,
    build,
    folder_of,
    in_four_bits,
    lora_config,
    loss_and_gradients,
    on_plain_kernels,
    rounded,
    with_lora,
)
from tests.hf.pretrained import assert_loads_as, in_files, stored
from tests.hf.split.tiny_models import micro_batches
from zero_ext import expert_stacks, hf, quantized
from zero_ext.errors import ZeroExtWarning
from zero_ext.hf.loading import materialize, read_whole
from zero_ext.hf.stored import StoredFile

pytestmark = pytest.mark.hf_releases
(BATCH,) = micro_batches(1)


@pytest.fixture(autouse=True)
def small_pieces(monkeypatch):
    monkeypatch.setattr(expert_stacks, "PIECE_ELEMENTS", 3 * 64 * 64)


def stacks_of(model):
    layers = quantized.layers_of(model).items()
    return {name: layer for name, layer in layers if isinstance(layer, expert_stacks.Stack)}


def loaded(model):
    read_whole(model)
    return on_plain_kernels(model)


@pytest.mark.parametrize(("kind", "fused"), [("qwen3_moe", False), ("qwen3_moe", True), ("mixtral", False)])
def test_pieces_give_the_bytes_of_the_whole_stack_under_either_names(tmp_path, kind, fused):
    whole = build(kind, experts=11)
    stored(tmp_path, whole, save_original_format=not fused)
    for settings in ({}, {"bnb_4bit_use_double_quant": True, "bnb_4bit_quant_storage": "bfloat16"}):
        with mock.patch.object(StoredFile, "_unchanged", side_effect=AssertionError("a weight was read")):
            model = in_four_bits(tmp_path, torch.bfloat16, **settings)
            with_lora(copy.deepcopy(model))
        stacks = stacks_of(loaded(model))
        assert len(stacks) == 4
        for name, stack in stacks.items():
            values = whole.get_parameter(name).data.bfloat16()
            packed, state = functional.quantize_4bit(values, quant_type="nf4", compress_statistics=bool(settings))
            assert torch.equal(stack.weight.data.view(torch.uint8).view(-1, 1), packed)
            assert stack.weight.quant_state == state
            assert stack.weight.dtype == (torch.bfloat16 if settings else torch.uint8)


@pytest.mark.parametrize("kind", KINDS)
def test_neither_loading_nor_a_pass_holds_a_stack_unpacked(tmp_path, kind):
    model = with_lora(in_four_bits(folder_of(tmp_path, kind, experts=256, inner=64)), r=1)
    stack = 256 * 128 * 64 * 4
    name = next(name for name in stacks_of(model) if "gate_up" in name)
    with mock.patch.object(StoredFile, "read", autospec=True, side_effect=StoredFile.read) as whole_reads:
        assert allocations(lambda: materialize(model, [name], "cpu")).peak < 0.4 * stack
    assert not any(call.args[1].endswith("gate_up_proj") for call in whole_reads.call_args_list)
    loaded(model)
    assert allocations(lambda: loss_and_gradients(model, BATCH)).peak < 0.3 * stack


@pytest.mark.parametrize("kind", KINDS)
def test_passes_generation_and_copies_match_the_rounded_model(tmp_path, kind):
    folder = folder_of(tmp_path, kind, experts=16)
    model = on_plain_kernels(with_lora(in_four_bits(folder, bnb_4bit_use_double_quant=True)))
    reference = with_lora(rounded(folder, nested=True))
    assert_same_pass(model, reference, BATCH)  # while it is still unread
    for each in (loaded(model), copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
        assert_same_pass(each, reference, BATCH)
    options = {"input_ids": BATCH["input_ids"], "max_new_tokens": 5, "do_sample": False}
    assert torch.equal(model.eval().generate(**options), reference.eval().generate(**options))
    with model.disable_adapter(), reference.disable_adapter():
        torch.testing.assert_close(model(**BATCH).logits, reference(**BATCH).logits, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("kind", KINDS)
def test_in_bf16_the_experts_are_as_close_to_fp32_as_pefts_are(tmp_path, kind):
    """Whole models would differ by more, since rounding sends some tokens to other experts."""
    folder = stored(tmp_path, build(kind).bfloat16())
    hidden, routing = torch.randn(40, 64).bfloat16(), torch.rand(40, 8).bfloat16().topk(2)

    def results(model, dtype):
        experts = with_lora(model).base_model.model.model.layers[0].mlp.experts
        inputs = hidden.to(dtype, copy=True).requires_grad_()
        output = experts(inputs, routing.indices, routing.values.to(dtype))
        assert output.dtype == dtype
        trained = [inputs, *(weight for weight in experts.parameters() if weight.requires_grad)]
        return [output, *torch.autograd.grad(output.square().sum(), trained)]

    exact, pefts = (results(rounded(folder, dtype), dtype) for dtype in (torch.float32, torch.bfloat16))
    ours = results(in_four_bits(folder, bnb_4bit_compute_dtype="bfloat16"), torch.bfloat16)
    for wanted, theirs, found in zip(exact, pefts, ours, strict=True):
        assert (found - wanted).norm() < 1.5 * (theirs - wanted).norm() < 0.05 * wanted.norm()


def test_the_backward_pass_reads_the_weight_and_scales_where_they_are_by_then(tmp_path):
    folder = folder_of(tmp_path, "qwen3_moe")
    model = loaded(with_lora(in_four_bits(folder)))
    expected = loss_and_gradients(model, BATCH)[1]
    model.zero_grad()
    loss = model(**BATCH).loss
    for stack in stacks_of(model).values():
        old = stack.weight.data, stack.weight.quant_state.absmax
        stack.weight.data = old[0].clone()
        stack.weight.quant_state = copy.deepcopy(stack.weight.quant_state)
        for tensor in old:
            tensor.zero_()
    loss.backward()
    torch.testing.assert_close({name: model.get_parameter(name).grad for name in expected}, expected)


@pytest.mark.parametrize("kind", KINDS)
def test_a_merged_folder_has_the_rounded_weights_plus_the_adapters(tmp_path, kind):
    folder = folder_of(tmp_path, kind)
    options = {"target_parameters": ["experts.gate_up_proj", "experts.down_proj", "experts.down_proj_bias"]}
    model = loaded(with_lora(in_four_bits(folder), **options))
    hf.save_pretrained(model, tmp_path / "merged", merge_adapters=True)
    assert_loads_as(tmp_path / "merged", with_lora(rounded(folder), **options).merge_and_unload())


def test_pefts_own_merge_quantizes_again_and_cannot_be_saved(tmp_path):
    folder = folder_of(tmp_path, "qwen3_moe")
    model = loaded(with_lora(in_four_bits(folder), lora_alpha=60)).merge_and_unload()
    expected = with_lora(rounded(folder), lora_alpha=60).merge_and_unload()
    for name, stack in stacks_of(model).items():
        wanted = expected.get_parameter(name)
        assert (stack.dequantized(torch.float32) - wanted).norm() < 0.15 * wanted.norm()
    with pytest.raises(zero_ext.ZeroExtError, match="merge_adapters=True"):
        model.save_pretrained(tmp_path / "unloadable")


def test_all_linear_adapts_what_it_does_in_the_unquantized_model(tmp_path):
    folder = folder_of(tmp_path, "qwen3_moe")
    options = {"target_modules": "all-linear", "target_parameters": None}
    models = (with_lora(model, **options) for model in (loaded(in_four_bits(folder)), rounded(folder)))
    torch.testing.assert_close(*(loss_and_gradients(model, BATCH) for model in models), rtol=1e-4, atol=1e-5)


def test_an_adapter_that_transformers_added_is_saved_by_it(tmp_path):
    pytest.importorskip("peft", "0.18.2", reason="Transformers refuses to add an adapter with an older PEFT")
    model = in_four_bits(folder_of(tmp_path, "qwen3_moe"))
    model.add_adapter(lora_config())
    model.save_pretrained(tmp_path / "adapter")
    names = in_files(tmp_path / "adapter")
    assert len(names) == 12 and all("lora_" in name for name in names)


def test_what_is_skipped_stays_and_eight_bits_are_refused(tmp_path):
    folder = folder_of(tmp_path, "qwen3_moe")

    def packed(*skipped):
        model = in_four_bits(folder, llm_int8_skip_modules=[*skipped, "lm_head"])
        return {name.removeprefix("model.layers.") for name in stacks_of(model)}

    assert not packed("experts")
    assert packed("model.layers.0") == {"1.mlp.experts.gate_up_proj", "1.mlp.experts.down_proj"}
    assert packed("down_proj") == {"0.mlp.experts.gate_up_proj", "1.mlp.experts.gate_up_proj"}
    reference = rounded(folder)
    original = build("qwen3_moe").state_dict()
    reference.load_state_dict({name: original[name] for name in original if "down_proj" in name}, strict=False)
    half = in_four_bits(folder, llm_int8_skip_modules=["down_proj", "lm_head"])
    assert_same_pass(loaded(with_lora(half)), with_lora(reference), BATCH)

    with pytest.raises(zero_ext.ConfigError, match="not to eight.*llm_int8_skip_modules"):
        in_four_bits(folder, load_in_4bit=False, load_in_8bit=True)
    in_four_bits(folder, load_in_4bit=False, load_in_8bit=True, llm_int8_skip_modules=["experts", "lm_head"])


def test_experts_that_cannot_be_packed_are_named_and_a_quantized_folder_stays_as_stored(tmp_path):
    with pytest.warns(ZeroExtWarning, match="layers.0.mlp.experts and the like stay unquantized"):
        assert not stacks_of(in_four_bits(folder_of(tmp_path, "qwen3_moe", width=24, inner=4)))
    config = transformers.BitsAndBytesConfig(**NF4)
    stock = transformers.AutoModelForCausalLM.from_pretrained(
        folder_of(tmp_path, "mixtral"), quantization_config=config
    )
    model = loaded(hf.from_pretrained(stored(tmp_path / "packed", stock)))
    torch.testing.assert_close(model.state_dict(), stock.state_dict(), rtol=0, atol=0)
