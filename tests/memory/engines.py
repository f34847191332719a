"""Small real engines, and batches of varying lengths for them."""

import contextlib
import gc
import random
import warnings

import deepspeed
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn

import zero_ext
from tests.harness import device

VOCABULARY = 64


class Model(nn.Module):
    def __init__(self, width=32, depth=2):
        super().__init__()
        self.embedding = nn.Embedding(VOCABULARY, width)
        self.layers = nn.ModuleList(nn.Linear(width, width) for _ in range(depth))
        self.head = nn.Linear(width, VOCABULARY)

    def forward(self, tokens):
        hidden = self.embedding(tokens)
        for layer in self.layers:
            hidden = hidden + layer(hidden).tanh()
        return loss_of(self.head(hidden), tokens)


def loss_of(logits, tokens):
    return F.cross_entropy(logits.flatten(0, 1).float(), tokens.flatten())


def config_for(stage, section=None, **keys):
    buckets = {"reduce_bucket_size": 10_000, "allgather_bucket_size": 10_000}
    return {
        "train_micro_batch_size_per_gpu": 2,
        "optimizer": {"type": "Adam", "params": {"lr": 1e-3, "torch_adam": True}},
        "zero_optimization": {"stage": stage, "stage3_param_persistence_threshold": 0, **buckets},
        **({} if section is None else {"zero_ext": section}),
        **keys,
    }


def build(section=None, stage=0, model=None, **keys):
    """With no section, a stock engine."""
    torch.manual_seed(0)
    model = model or Model()
    initialize = deepspeed.initialize if section is None else zero_ext.initialize
    return initialize(model=model, model_parameters=model.parameters(), config=config_for(stage, section, **keys))[0]


def build_pipeline(section, stage=0, **keys):
    torch.manual_seed(0)
    layers = [nn.Embedding(VOCABULARY, 32), nn.Linear(32, 32), nn.Linear(32, 32), nn.Linear(32, VOCABULARY)]
    module = deepspeed.PipelineModule(layers, dist.get_world_size(), loss_fn=loss_of, partition_method="uniform")
    return build(section, stage, module, gradient_accumulation_steps=2, **keys)


def train_pipeline(engine, steps):
    for _ in range(steps):
        engine.train_batch(iter([(tokens, tokens) for tokens in batches(2, 8, 8)]))


def batches(count, shortest=16, longest=256):
    lengths, generator = random.Random(dist.get_rank()), torch.Generator().manual_seed(dist.get_rank())
    for _ in range(count):
        yield torch.randint(VOCABULARY, (2, lengths.randint(shortest, longest)), generator=generator).to(device())


def step(engine, tokens):
    loss = engine(tokens)
    engine.backward(loss)
    engine.step()
    return loss


def train(engine, steps):
    return [step(engine, tokens).item() for tokens in batches(steps)]


def clears(engine):
    return zero_ext.memory_stats(engine)["cache_clears"]


@contextlib.contextmanager
def plugin_warnings():
    """Yields a list that holds the plugin's warnings, as text, once the block has ended."""
    messages = []
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", zero_ext.ZeroExtWarning)
        yield messages
    messages += [str(warning.message) for warning in caught if warning.category is zero_ext.ZeroExtWarning]


@contextlib.contextmanager
def collector_off():
    gc.collect()
    gc.disable()
    try:
        yield
    finally:
        gc.enable()
