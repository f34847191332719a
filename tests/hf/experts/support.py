"""Tiny models with experts, and their references: plain Transformers and PEFT, on weights rounded to four bits."""

import zlib

import peft
import torch
import transformers

from tests.hf.pretrained import stored
from tests.hf.split.tiny_models import WORDS
from zero_ext import hf, quantized

NF4 = {"load_in_4bit": True, "bnb_4bit_quant_type": "nf4"}
STACKS = ["experts.gate_up_proj", "experts.down_proj"]
KINDS = "qwen3_moe", "gpt_oss"  # the second has transposed stacks, biases and its own gate


def build(kind, experts=8, width=64, inner=32, layers=2, seed=0, spread=0.1):
    sizes = {"vocab_size": WORDS, "hidden_size": width, "num_hidden_layers": layers, "num_experts_per_tok": 2}
    sizes |= {"num_attention_heads": 2, "num_key_value_heads": 1, "head_dim": 16, "initializer_range": spread}
    sizes |= {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2, "intermediate_size": inner}
    if kind == "qwen3_moe":
        sizes |= {"num_experts": experts, "moe_intermediate_size": inner}
    else:
        sizes |= {"num_local_experts": experts}
    torch.manual_seed(seed)
    model = transformers.AutoModelForCausalLM.from_config(transformers.AutoConfig.for_model(kind, **sizes))
    for name, weight in model.named_parameters():
        if name.endswith("proj_bias"):
            torch.nn.init.normal_(weight, std=spread)
    return model


def folder_of(path, kind, **sizes):
    return stored(path / kind, build(kind, **sizes))


def in_four_bits(folder, dtype="auto", **settings):
    config = transformers.BitsAndBytesConfig(**NF4 | settings)
    return hf.from_pretrained(folder, dtype=dtype, quantization_config=config)


def rounded(folder, dtype="auto", nested=False):
    from bitsandbytes import functional

    model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=dtype)
    linear = {layer.weight for layer in model.model.layers.modules() if type(layer) is torch.nn.Linear}
    for weight in model.parameters():
        if weight in linear or weight.dim() == 3:
            packed, state = functional.quantize_4bit(weight.data, quant_type="nf4", compress_statistics=nested)
            state.shape = torch.Size((weight.numel() // 64, 64))
            weight.data = functional.dequantize_4bit(packed, state).view(weight.shape)
    return model


def on_plain_kernels(model):
    """In evaluation, bitsandbytes would give the linear layers a kernel that rounds its inputs."""
    for layer in filter(quantized.is_layer, model.modules()):
        layer.support_avx512bf16_for_cpu = False
    return model


def lora_config(**options):
    return peft.LoraConfig(**{"r": 3, "target_modules": ["q_proj"], "target_parameters": STACKS, **options})


def with_lora(model, **options):
    return seeded(peft.get_peft_model(model, lora_config(**options))).train()


def seeded(model):
    """Each adapter's values depend only on its name."""
    for name, weight in model.named_parameters():
        if "lora_" in name:
            generator = torch.Generator().manual_seed(zlib.crc32(name.encode()))
            weight.data = 0.05 * torch.randn(weight.shape, generator=generator)
    return model


def loss_and_gradients(model, batch):
    model.zero_grad()
    loss = model(**batch, use_cache=False).loss
    loss.backward()
    return loss.detach(), {name: weight.grad for name, weight in model.named_parameters() if weight.grad is not None}


def assert_same_pass(model, reference, batch):
    expected = loss_and_gradients(reference, batch)
    assert any("experts" in name and gradient.any() for name, gradient in expected[1].items())
    torch.testing.assert_close(loss_and_gradients(model, batch), expected, rtol=1e-4, atol=1e-5)
