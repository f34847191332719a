"""The job that wrote the ``ring_*`` checkpoints, by calling ``write`` with zero_ext 0.1.0 and DeepSpeed 0.20.4.

Each folder also has ``expected.safetensors``: the weights at the save, the next losses, and the weights after those.
"""

import torch
import torch.distributed as dist
import transformers
from safetensors.torch import save_file

import zero_ext

WORDS = 16
RANKS = {"ring_bf16_tied": 2, "ring_replicas": 4, "ring_qlora": 2}


def llama(width, layers, tied=False):
    shape = transformers.LlamaConfig(
        vocab_size=WORDS,
        hidden_size=width,
        intermediate_size=width,
        num_hidden_layers=layers,
        num_attention_heads=2,
        initializer_range=0.3,
        tie_word_embeddings=tied,
    )
    return transformers.LlamaForCausalLM(shape)


def qlora():
    import peft

    four_bits = transformers.BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4")
    folder = f"base_{torch.initial_seed()}"
    llama(width=16, layers=2).save_pretrained(folder)
    dist.barrier()
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, quantization_config=four_bits, device_map="cpu")
    return peft.get_peft_model(model, peft.LoraConfig(r=2, target_modules=["q_proj", "down_proj"])).train()


def build(name, seed, stages=2, zero=3):
    """``stages=None`` is plain ZeRO."""
    torch.manual_seed(seed)
    model = qlora() if name == "ring_qlora" else llama(width=8, layers=4, tied=name == "ring_bf16_tied")
    config = {
        "train_micro_batch_size_per_gpu": 2,
        "gradient_accumulation_steps": 1,
        "train_batch_size": 2 * dist.get_world_size(),
        "gradient_clipping": 0.0,
        "bf16": {"enabled": name == "ring_bf16_tied"},
        "zero_optimization": {"stage": zero, "reduce_bucket_size": 5000},
        "zero_ext": {"pipeline": {"stages": stages}} if stages else {},
    }
    trained = [weight for weight in model.parameters() if weight.requires_grad]
    groups = [{"params": trained[::2], "weight_decay": 0.5}, {"params": trained[1::2], "lr": 0.01}]
    optimizer = torch.optim.AdamW(groups, lr=0.02, eps=1e-3)
    scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)
    return zero_ext.initialize(model=model, optimizer=optimizer, lr_scheduler=scheduler, config=config)[0]


def train(engine, steps):
    """All ranks get the same data, so that every layout gives the same losses."""
    losses = []
    for _ in range(steps):
        start = torch.arange(16, device=engine.device).view(2, 8) + engine.global_steps
        tokens = start * start // 3 % WORDS
        loss = engine(input_ids=tokens, labels=tokens).loss
        engine.backward(loss)
        engine.step()
        losses.append(loss.item())
    return torch.tensor(losses)


def weights(engine):
    """All of them in one vector, in the order of their names."""
    named = {key: value.cpu().clone() for key, value in zero_ext.hf.iter_weights(engine, merge_adapters=True)}
    return torch.cat([named[key].flatten() for key in sorted(named)])


def write(folder, name):
    engine = build(name, seed=0)
    train(engine, 2)
    engine.save_checkpoint(str(folder), name, {"epoch": 3}, save_latest=False)
    expected = {"saved": weights(engine), "losses": train(engine, 3), "trained": weights(engine)}
    if dist.get_rank() == 0:
        save_file(expected, folder / name / "expected.safetensors")
        for script in folder.glob("zero_to_*.py"):
            script.unlink()
