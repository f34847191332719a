"""The demo's language model, which predicts words, and its data."""

import itertools
import re
from collections import Counter
from collections.abc import Iterator

import torch
import torch.nn.functional as F
from torch import nn

WIDTH, HEADS, BLOCKS, LENGTH, MICRO_BATCH, VOCABULARY = 64, 4, 4, 64, 4, 4000


class Embedding(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.words, self.places = nn.Embedding(VOCABULARY, WIDTH), nn.Embedding(LENGTH, WIDTH)

    def forward(self, ids: torch.Tensor) -> torch.Tensor:
        return self.words(ids) + self.places(torch.arange(ids.shape[1]))


class Block(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.project = nn.Sequential(nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 3 * WIDTH))
        self.merge = nn.Linear(WIDTH, WIDTH)
        self.mix = nn.Sequential(
            nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 4 * WIDTH), nn.GELU(), nn.Linear(4 * WIDTH, WIDTH)
        )

    def forward(self, hidden: torch.Tensor) -> torch.Tensor:
        heads = self.project(hidden).unflatten(-1, (3 * HEADS, -1)).transpose(1, 2).chunk(3, dim=1)
        attended = F.scaled_dot_product_attention(heads[0], heads[1], heads[2], is_causal=True)
        hidden = hidden + self.merge(attended.transpose(1, 2).flatten(2))
        return hidden + self.mix(hidden)


def layers(blocks: int = BLOCKS) -> list[nn.Module]:
    """The same weights on every call."""
    torch.manual_seed(0)
    head = nn.Sequential(nn.LayerNorm(WIDTH), nn.Linear(WIDTH, VOCABULARY))
    return [Embedding(), *(Block() for _ in range(blocks)), head]


def next_word_loss(logits: torch.Tensor, labels: torch.Tensor) -> torch.Tensor:
    return F.cross_entropy(logits.flatten(0, 1), labels.flatten())


def word_ids(text: str) -> torch.Tensor:
    """Words outside the vocabulary share the id 0. A short text is repeated to fill a sequence."""
    words = re.findall(r"[a-z]+|\S", text.lower()) or [" "]
    ids = {word: index for index, (word, _) in enumerate(Counter(words).most_common(VOCABULARY - 1), 1)}
    return torch.tensor([ids.get(word, 0) for word in words]).repeat(1 + 2 * LENGTH // len(words))


def micro_batches(ids: torch.Tensor, seed: int) -> Iterator[tuple[torch.Tensor, torch.Tensor]]:
    generator = torch.Generator().manual_seed(seed)

    def micro_batch() -> tuple[torch.Tensor, torch.Tensor]:
        places = torch.randint(len(ids) - LENGTH, (MICRO_BATCH, 1), generator=generator) + torch.arange(LENGTH)
        return ids[places], ids[places + 1]

    return (micro_batch() for _ in itertools.count())
