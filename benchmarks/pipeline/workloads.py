"""Synthetic models and their data. Every rank builds the same ones."""

import math
from collections.abc import Callable
from typing import NamedTuple

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor, nn

from zero_ext.comm import accelerator_device

DISTINCT_BATCHES = 4


class Workload(NamedTuple):
    """``layers`` are templates: a contender trains its own copies."""

    name: str
    layers: list[nn.Module]
    loss_fn: Callable[[Tensor, Tensor], Tensor]
    batches: list[tuple[Tensor, Tensor]]
    learning_rate: float = 0.1  # high enough that a wrong gradient shows in the next loss

    def micro_batches(self, count: int, first: int = 0) -> list[tuple[Tensor, Tensor]]:
        return [self.batches[(first + index) % len(self.batches)] for index in range(count)]


class Transformer(nn.Module):
    """One pre-norm decoder layer."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.heads = max(width // 64, 1)
        self.attention_in = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, 3 * width))
        self.attention_out = nn.Linear(width, width)
        self.feed_forward = nn.Sequential(
            nn.LayerNorm(width), nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width)
        )

    def forward(self, hidden: Tensor) -> Tensor:
        size, length, _ = hidden.shape
        heads = self.attention_in(hidden).view(size, length, 3 * self.heads, -1).transpose(1, 2)
        mixed = F.scaled_dot_product_attention(*heads.chunk(3, dim=1), is_causal=True)
        hidden = hidden + self.attention_out(mixed.transpose(1, 2).reshape(hidden.shape))
        return hidden + self.feed_forward(hidden)


class Adapter(nn.Module):
    """Cheap, and with little inside it, so that the tensors between layers dominate."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.update = nn.Sequential(nn.Linear(width, 8), nn.SiLU(), nn.Linear(8, width))

    def forward(self, hidden: Tensor) -> Tensor:
        return hidden + self.update(hidden)


class Classifier(nn.Module):
    def __init__(self, width: int, classes: int) -> None:
        super().__init__()
        self.scores = nn.Linear(width, classes)

    def forward(self, hidden: Tensor) -> Tensor:
        return self.scores(hidden.mean(dim=1, keepdim=True))


def cross_entropy(scores: Tensor, labels: Tensor) -> Tensor:
    return F.cross_entropy(scores.flatten(0, 1).float(), labels.flatten())


def squared_error(outputs: Tensor, labels: Tensor) -> Tensor:
    return F.mse_loss(outputs.float(), labels.float())


def batches(make: Callable[[], tuple[Tensor, Tensor]]) -> list[tuple[Tensor, Tensor]]:
    pairs = (make() for _ in range(DISTINCT_BATCHES))
    return [(inputs.to(accelerator_device()), labels.to(accelerator_device())) for inputs, labels in pairs]


def _depth(ranks: int | None = None) -> int:
    """Eight layers or more, which divide evenly among two stages for each rank."""
    torch.manual_seed(0)
    stages = 2 * (ranks or dist.get_world_size())
    return stages * math.ceil(8 / stages)


def equal_layers(name: str, width: int, length: int, ranks: int | None = None) -> Workload:
    layers: list[nn.Module] = [Transformer(width) for _ in range(_depth(ranks))]
    shape = (2, length, width)
    return Workload(name, layers, squared_error, batches(lambda: (torch.randn(shape), torch.randn(shape))))


def large_vocabulary(length: int) -> Workload:
    depth, words, width = _depth(), 32_000, 32
    layers = [nn.Embedding(words, width), *(Transformer(width) for _ in range(depth - 2)), nn.Linear(width, words)]
    data = batches(lambda: (torch.randint(words, (2, length)), torch.randint(words, (2, length))))
    return Workload("large vocabulary", layers, cross_entropy, data)


def large_activations(length: int) -> Workload:
    depth, width = _depth(), 1024
    layers = [nn.Embedding(64, width), *(Adapter(width) for _ in range(depth - 2)), Classifier(width, 8)]
    data = batches(lambda: (torch.randint(64, (16, length)), torch.randint(8, (16, 1))))
    return Workload("large activations", layers, cross_entropy, data)


def large_inputs(length: int) -> Workload:
    depth, features, width = _depth(), 4096, 16
    layers = [nn.Linear(features, width), *(Transformer(width) for _ in range(depth - 2)), Classifier(width, 8)]
    data = batches(lambda: (torch.randn(6, length, features), torch.randint(8, (6, 1))))
    return Workload("large inputs", layers, cross_entropy, data)
