"""Fine-tunes a GPT-2 model from Hugging Face as a pipeline: tied embeddings, attention masks, any lengths.

deepspeed --num_accelerators 2 examples/pipeline_gpt2.py [--schedule zb1p] [--compare]
"""

import argparse
import copy
import itertools
from collections.abc import Iterator
from typing import Any

import torch
import torch.nn.functional as F
from torch import nn
from transformers import AutoModelForCausalLM, AutoTokenizer

import zero_ext as deepspeed
from zero_ext.pipe import PipelineModule, TiedLayerSpec

MICRO_BATCHES, LEARNING_RATE, CLIP = 4, 1e-4, 1.0
SENTENCES = [
    "A pipeline gives each rank a few layers.",
    "Micro-batches keep the ranks busy, because one can go forward while another comes back.",
    "Masks hide the padding.",
    "The first and the last layer share one table of embeddings, so their gradients are added up.",
    "Lengths may change at any time.",
]


class Embedding(nn.Module):
    """Both ends of the model. They share ``weight``, the table of words."""

    def __init__(self, transformer: nn.Module) -> None:
        super().__init__()
        self.weight = transformer.wte.weight

    def forward(self, batch: dict[str, torch.Tensor]) -> dict[str, torch.Tensor]:
        return {"hidden": F.embedding(batch["input_ids"], self.weight), "mask": batch["attention_mask"].bool()}


class Positions(nn.Module):
    def __init__(self, transformer: nn.Module) -> None:
        super().__init__()
        self.table, self.dropout = transformer.wpe, transformer.drop

    def forward(self, state: dict[str, torch.Tensor]) -> dict[str, torch.Tensor]:
        positions = torch.arange(state["mask"].shape[1], device=state["mask"].device)
        return {**state, "hidden": self.dropout(state["hidden"] + self.table(positions))}


class Block(nn.Module):
    def __init__(self, block: nn.Module) -> None:
        super().__init__()
        self.block = block

    def forward(self, state: dict[str, torch.Tensor]) -> dict[str, torch.Tensor]:
        length = state["mask"].shape[1]
        visible = state["mask"][:, None, None, :] & state["mask"].new_ones(length, length).tril()
        hidden = self.block(state["hidden"], attention_mask=visible)
        return {**state, "hidden": hidden[0] if isinstance(hidden, tuple) else hidden}


def as_layers(transformer: nn.Module) -> list[Any]:
    return [
        TiedLayerSpec("words", Embedding, transformer),
        Positions(transformer),
        *map(Block, transformer.h),
        lambda state: state["hidden"],
        transformer.ln_f,
        TiedLayerSpec("words", Embedding, transformer, forward_fn=lambda words, hidden: F.linear(hidden, words.weight)),
    ]


def next_token_loss(logits: torch.Tensor, labels: torch.Tensor) -> torch.Tensor:
    return F.cross_entropy(logits[:, :-1].flatten(0, 1), labels[:, 1:].flatten())


def micro_batches(tokenizer: Any) -> Iterator[tuple[Any, torch.Tensor]]:
    """Each is padded to its own longest sentence."""
    for pair in itertools.cycle(itertools.combinations(SENTENCES, 2)):
        batch = tokenizer(list(pair), padding=True, return_tensors="pt")
        yield batch, batch.input_ids.masked_fill(batch.attention_mask == 0, -100)


def train_unsplit(model: nn.Module, data: Iterator[Any], steps: int) -> Iterator[float]:
    optimizer = torch.optim.AdamW(model.parameters(), lr=LEARNING_RATE)
    for _ in range(steps):
        losses = [model(**batch, labels=labels).loss for batch, labels in itertools.islice(data, MICRO_BATCHES)]
        (loss := torch.stack(losses).mean()).backward()
        nn.utils.clip_grad_norm_(model.parameters(), CLIP)
        optimizer.step()
        optimizer.zero_grad()
        yield loss.item()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="distilbert/distilgpt2")
    parser.add_argument("--schedule", default="1f1b", choices=["1f1b", "zb1p"])
    parser.add_argument("--steps", type=int, default=3)
    parser.add_argument("--compare", action="store_true", help="also train the unsplit model, both without dropout")
    parser.add_argument("--local_rank", type=int, help=argparse.SUPPRESS)
    args = parser.parse_args()

    deepspeed.init_distributed()
    tokenizer = AutoTokenizer.from_pretrained(args.model)
    tokenizer.pad_token = tokenizer.eos_token
    dropout = dict.fromkeys(["attn_pdrop", "embd_pdrop", "resid_pdrop"], 0.0) if args.compare else {}
    model = AutoModelForCausalLM.from_pretrained(args.model, attn_implementation="sdpa", **dropout)
    unsplit = copy.deepcopy(model).train() if args.compare and torch.distributed.get_rank() == 0 else None

    ranks = torch.distributed.get_world_size()
    module = PipelineModule(as_layers(model.transformer), ranks, loss_fn=next_token_loss, partition_method="uniform")
    config = {
        "train_micro_batch_size_per_gpu": 2,
        "gradient_accumulation_steps": MICRO_BATCHES,
        "gradient_clipping": CLIP,
        "zero_ext": {"pipeline": {"schedule": args.schedule}},
    }
    optimizer = torch.optim.AdamW(module.parameters(), lr=LEARNING_RATE)
    engine = deepspeed.initialize(model=module, optimizer=optimizer, config=config)[0]
    data = micro_batches(tokenizer)
    losses = [engine.train_batch(data).item() for _ in range(args.steps)]

    if engine.global_rank == 0:
        print("pipeline losses:", losses)
    if unsplit is not None:
        print("unsplit losses:", list(train_unsplit(unsplit, micro_batches(tokenizer), args.steps)))


if __name__ == "__main__":
    main()
