"""The job that wrote this folder, by calling ``write`` on two ranks, with zero_ext 0.1.0 and DeepSpeed 0.20.4.

That release quantized the linear layers and left the experts in bf16. ``losses.json`` holds the losses with which
each rank went on after the saves.
"""

import json

import peft
import torch
import torch.distributed as dist
import transformers

import zero_ext
from tests.hf.split.support import everyones

WORDS = 16


def base_model(seed):
    sizes = {"hidden_size": 16, "moe_intermediate_size": 8, "num_hidden_layers": 2, "vocab_size": WORDS}
    heads = {"num_attention_heads": 2, "num_key_value_heads": 1}
    config = transformers.Qwen3MoeConfig(num_experts=4, num_experts_per_tok=2, initializer_range=0.3, **sizes, **heads)
    torch.manual_seed(seed)
    return transformers.AutoModelForCausalLM.from_config(config).bfloat16()


def build(base, seed, skipped=None):
    four_bits = transformers.BitsAndBytesConfig(
        load_in_4bit=True, bnb_4bit_quant_type="nf4", llm_int8_skip_modules=skipped
    )
    model = zero_ext.hf.from_pretrained(base, quantization_config=four_bits)
    torch.manual_seed(seed)
    lora = peft.LoraConfig(r=2, target_modules=["q_proj"], target_parameters=["experts.down_proj"])
    model = peft.get_peft_model(model, lora).train()
    config = {
        "train_micro_batch_size_per_gpu": 2,
        "gradient_accumulation_steps": 1,
        "bf16": {"enabled": True},
        "zero_optimization": {"stage": 3, "reduce_bucket_size": 500},
        "zero_ext": {"pipeline": {"stages": 2, "schedule": "ring"}},
    }
    optimizer = torch.optim.Adam([weight for weight in model.parameters() if weight.requires_grad], lr=0.02, eps=1e-3)
    return zero_ext.initialize(model=model, optimizer=optimizer, config=config)[0]


def train(engine, steps):
    tokens = (torch.arange(32).view(2, 16) + 5 * dist.get_rank()) ** 2 // 3 % WORDS
    losses = []
    for _ in range(steps):
        loss = engine(input_ids=tokens, labels=tokens).loss
        engine.backward(loss)
        engine.step()
        losses.append(loss.item())
    return losses


def write(folder):
    base_model(seed=0).save_pretrained(folder / "base")
    dist.barrier()
    engine = build(folder / "base", seed=0)
    train(engine, 4)
    engine.save_checkpoint(str(folder), "whole", save_latest=False)
    engine.save_checkpoint(str(folder), "adapters", save_latest=False, exclude_frozen_parameters=True)
    losses = everyones(train(engine, 3))
    if dist.get_rank() == 0:
        (folder / "losses.json").write_text(json.dumps(losses, indent=2) + "\n")
        for script in folder.glob("zero_to_*.py"):
            script.unlink()
