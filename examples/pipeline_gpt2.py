"""Fine-tunes GPT-2, or any causal language model, as a pipeline: tied embeddings, padding masks, any lengths.

deepspeed --num_accelerators 2 examples/pipeline_gpt2.py [--schedule zb1p] [--compare] [--out FOLDER]
"""

import argparse
import itertools
from collections.abc import Iterator
from typing import Any

import torch
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer, DataCollatorForLanguageModeling

import zero_ext

MICRO_BATCHES, LEARNING_RATE, CLIP = 4, 1e-4, 1.0
SENTENCES = [
    "A pipeline gives each rank a few layers.",
    "Micro-batches keep the ranks busy, because one can go forward while another comes back.",
    "Masks hide the padding.",
    "The first and the last layer share one table of embeddings, so their gradients are added up.",
    "Lengths may change at any time.",
]


def micro_batches(name: str) -> Iterator[Any]:
    """Pairs of sentences, each pair padded to its own length."""
    tokenizer = AutoTokenizer.from_pretrained(name)
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    collate = DataCollatorForLanguageModeling(tokenizer, mlm=False)
    for pair in itertools.cycle(itertools.combinations(SENTENCES, 2)):
        yield collate([tokenizer(sentence) for sentence in pair])


def train_unsplit(model: torch.nn.Module, data: Iterator[Any], steps: int) -> Iterator[float]:
    """What the pipeline computes: every target token of a step counts the same."""
    optimizer = torch.optim.AdamW(model.parameters(), lr=LEARNING_RATE)
    for _ in range(steps):
        batches = list(itertools.islice(data, MICRO_BATCHES))
        targets = sum((batch["labels"][:, 1:] != -100).sum() for batch in batches)
        loss = torch.stack([model(**batch, num_items_in_batch=targets).loss for batch in batches]).sum()
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), CLIP)
        optimizer.step()
        optimizer.zero_grad()
        yield loss.item()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="distilbert/distilgpt2")
    parser.add_argument("--schedule", default="1f1b")
    parser.add_argument("--steps", type=int, default=3)
    parser.add_argument("--compare", action="store_true", help="also train the unsplit model, both without dropout")
    parser.add_argument("--out", help="a folder for the fine-tuned model")
    parser.add_argument("--local_rank", type=int, help=argparse.SUPPRESS)
    args = parser.parse_args()

    zero_ext.init_distributed()
    settings = AutoConfig.from_pretrained(args.model)
    if args.compare:
        settings.update({key: 0.0 for key in settings.to_dict() if key.endswith(("pdrop", "dropout"))})
    model = zero_ext.hf.from_pretrained(args.model, config=settings, dtype=torch.float32)
    config = {
        "train_micro_batch_size_per_gpu": 2,
        "gradient_accumulation_steps": MICRO_BATCHES,
        "gradient_clipping": CLIP,
        "zero_ext": {"pipeline": {"stages": torch.distributed.get_world_size(), "schedule": args.schedule}},
    }
    optimizer = torch.optim.AdamW(model.parameters(), lr=LEARNING_RATE)
    engine = zero_ext.initialize(model=model, optimizer=optimizer, config=config)[0]
    data = micro_batches(args.model)
    losses = [engine.train_batch(data).item() for _ in range(args.steps)]
    if args.out:
        zero_ext.hf.save_pretrained(engine, args.out)

    if engine.global_rank == 0:
        print("pipeline losses:", losses)
        if args.compare:
            whole = AutoModelForCausalLM.from_pretrained(args.model, config=settings, dtype=torch.float32).train()
            print("unsplit losses:", list(train_unsplit(whole, micro_batches(args.model), args.steps)))


if __name__ == "__main__":
    main()
