"""A model with Llama 3's proportions, and examples of varying length whose prompts carry no loss."""

from typing import Any, NamedTuple

import torch
import torch.distributed as dist

Batch = dict[str, torch.Tensor]

MICRO_BATCHES_PER_RANK = 4
LAYERS_PER_STAGE = 3  # at least
_SHORT = 16


class Shape(NamedTuple):
    layers: int
    width: int
    words: int
    length: int


class Workload:
    """``batches`` are one step's micro-batches for the whole job, of one example each."""

    def __init__(self, shape: Shape) -> None:
        self.shape, world = shape, dist.get_world_size()
        self.stages = max(count for count in range(1, shape.layers // LAYERS_PER_STAGE + 1) if not world % count)
        with torch.device("meta"):
            self.weights = sum(parameter.numel() for parameter in self.model().parameters())
        generator = torch.Generator().manual_seed(0)
        self.batches = [_example(shape.words, shape.length, generator) for _ in range(MICRO_BATCHES_PER_RANK * world)]
        self.short_batches = [_example(shape.words, _SHORT, generator) for _ in self.batches]
        self.name = f"Llama, {self.weights / 1e6:.0f}M"
        self.description = (
            f"{shape.layers} layers of width {shape.width} and {shape.words} words, in fp32 with a fused AdamW. "
            f"A step has {len(self.batches)} examples of {shape.length // 2} to {shape.length} tokens, of which about "
            f"half carry a loss. The pipeline has {self.stages} stages."
        )

    def model(self) -> Any:
        import transformers

        layers, width, words, _ = self.shape
        heads = {"num_attention_heads": width // 64, "num_key_value_heads": max(width // 192, 1)}
        sizes = {"hidden_size": width, "intermediate_size": width * 7 // 2, "num_hidden_layers": layers}
        torch.manual_seed(0)
        return transformers.LlamaForCausalLM(
            transformers.LlamaConfig(vocab_size=words, use_cache=False, **heads, **sizes)
        )


def _example(words: int, longest: int, generator: torch.Generator) -> Batch:
    length = int(torch.randint(longest // 2, longest + 1, (), generator=generator))
    tokens = torch.randint(words, (1, length), generator=generator)
    prompt = int(torch.randint(1, length - 1, (), generator=generator))
    return {"input_ids": tokens, "labels": tokens.masked_fill(torch.arange(length) < prompt, -100)}


def targets_in(batches: list[Batch]) -> int:
    return sum(int((batch["labels"][:, 1:] != -100).sum()) for batch in batches)
