"""Folders in MXFP4 and FP8, against the values that they encode."""

import json
from unittest import mock

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

import zero_ext
from tests.hf.experts.support import build, in_four_bits, with_lora
from tests.hf.pretrained import assert_loads_as, stored
from zero_ext import hf
from zero_ext.hf.loading import read_whole
from zero_ext.hf.stored import StoredFile

E2M1 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6, 0, -0.5, -1, -1.5, -2, -3, -4, -6])


def as_mxfp4(name, tensor):
    """Random entries in place of a stack, and the values that they stand for."""
    if tensor.dim() != 3:
        return {name: tensor}, tensor
    experts, inputs, outputs = tensor.shape
    codes = torch.randint(16, (experts, outputs, inputs // 32, 32))
    exponents = torch.randint(-7, -4, codes.shape[:3])
    values = (E2M1[codes] * 2.0 ** exponents[..., None]).flatten(2).mT
    blocks = codes[..., ::2] + 16 * codes[..., 1::2]
    return {f"{name}_blocks": blocks.byte(), f"{name}_scales": (exponents + 127).byte()}, values


def as_fp8(block):
    def encode(name, tensor):
        if "proj" not in name:
            return {name: tensor}, tensor
        rows, columns = (torch.arange(size) // (block or size) for size in tensor.shape[-2:])
        scales = 0.01 + 0.01 * torch.rand(*tensor.shape[:-2], rows[-1] + 1, columns[-1] + 1)
        codes = (tensor.float() * 60).to(torch.float8_e4m3fn)
        entries = {name: codes, f"{name}_scale_inv": scales if block else scales.squeeze()}
        if not block:
            entries[name.replace("weight", "activation_scale")] = torch.ones(())
        return entries, codes.float() * scales[..., rows[:, None], columns]

    return encode


def folders(path, kind, encode, settings, fused=False):
    """An encoded one, and one with the same values in bf16."""
    model = build(kind).bfloat16()
    encoded, plain = (stored(path / name, model, save_original_format=not fused) for name in ("encoded", "plain"))
    tensors = {name: encode(name, tensor.clone()) for name, tensor in load_file(plain / "model.safetensors").items()}
    entries = {key: entry for own, _ in tensors.values() for key, entry in own.items()}
    save_file(entries, encoded / "model.safetensors", {"format": "pt"})
    values = {name: value.bfloat16().contiguous() for name, (_, value) in tensors.items()}
    save_file(values, plain / "model.safetensors", {"format": "pt"})
    config = json.loads((encoded / "config.json").read_text())
    (encoded / "config.json").write_text(json.dumps(config | {"quantization_config": settings}))
    return encoded, plain


def fp8(block):
    return {"quant_method": "fp8", "weight_block_size": block and [block, block]}


def state_of(model):
    read_whole(model)
    return model.state_dict()


@pytest.mark.hf_releases
@pytest.mark.parametrize(
    ("kind", "encode", "settings", "fused"),
    [
        ("gpt_oss", as_mxfp4, {"quant_method": "mxfp4"}, False),
        ("qwen3_moe", as_fp8(16), fp8(16), False),
        ("qwen3_moe", as_fp8(24), fp8(24), True),  # the last blocks are cut short
        ("mixtral", as_fp8(None), fp8(None), False),
    ],
)
def test_they_load_into_bf16_or_four_bits_and_are_saved_plain(tmp_path, kind, encode, settings, fused):
    encoded, plain = folders(tmp_path, kind, encode, settings, fused)
    with mock.patch.object(StoredFile, "_unchanged", side_effect=AssertionError("a weight was read")):
        model, report = hf.from_pretrained(encoded, output_loading_info=True)
    assert not any(report.values())
    expected = transformers.AutoModelForCausalLM.from_pretrained(plain)
    hf.save_pretrained(model, tmp_path / "saved")
    assert_loads_as(tmp_path / "saved", expected, rtol=0, atol=0)
    torch.testing.assert_close(state_of(model), expected.state_dict(), rtol=0, atol=0)

    packed = [state_of(with_lora(in_four_bits(folder))) for folder in (encoded, plain)]
    torch.testing.assert_close(*packed, rtol=0, atol=0)


def test_the_values_are_those_that_transformers_decodes(tmp_path):
    for kind, encode, settings, config in [
        ("gpt_oss", as_mxfp4, {"quant_method": "mxfp4"}, transformers.Mxfp4Config(dequantize=True)),
        ("llama", as_fp8(16), fp8(16), transformers.FineGrainedFP8Config(dequantize=True)),
    ]:
        encoded, _ = folders(tmp_path / kind, kind, encode, settings)
        stock = transformers.AutoModelForCausalLM.from_pretrained(encoded, quantization_config=config).bfloat16()
        model = hf.from_pretrained(encoded, quantization_config=config)
        torch.testing.assert_close(state_of(model), stock.state_dict(), rtol=0, atol=0)


@pytest.mark.hf_releases
def test_missing_or_unsuited_scales_are_refused(tmp_path):
    def without_scales(name, tensor):
        entries, values = as_fp8(16)(name, tensor)
        return {name: entries[name]}, values

    with pytest.raises(zero_ext.ZeroExtError, match="lack its scales"):
        hf.from_pretrained(folders(tmp_path / "lacking", "qwen3_moe", without_scales, fp8(16))[0])
    encoded, _ = folders(tmp_path / "unsuited", "qwen3_moe", as_fp8(16), fp8(8))
    with pytest.raises(zero_ext.ZeroExtError, match="do not cover it in blocks of"):
        hf.from_pretrained(encoded)
    with pytest.raises(zero_ext.ConfigError, match="quantized with fp8"):
        hf.from_pretrained(encoded, quantization_config=transformers.FineGrainedFP8Config())
