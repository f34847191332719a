"""Small sharded models and engines, their plain twins, and readers that bypass the code under test."""

import contextlib
import copy
import runpy
import sys
import warnings

import deepspeed
import pytest
import torch
import torch.distributed as dist
from torch import nn

from tests.harness import ROOT, device
from zero_ext import GatheredParameters, ZeroExtWarning
from zero_ext.gather import GatherError

WIDTH = 13  # no world size from 2 to 4 divides this or its square
RATE = 0.05
PREFETCH = {"stage3_prefetch_bucket_size": 2 * WIDTH**2}
PERSISTENT_BIASES = {"stage3_param_persistence_threshold": WIDTH}
CACHE = {"stage3_max_reuse_distance": 10**9}
BF16 = {"bf16": {"enabled": True}}
FP16 = {"fp16": {"enabled": True, "loss_scale": 8}}
CPU = {"device": "cpu"}


class Planted(Exception):
    pass


class Stack(nn.Sequential):
    def __init__(self, depth=4, width=WIDTH):
        super().__init__(*(nn.Linear(width, width) for _ in range(depth)))

    def __getitem__(self, index):
        layers = list(self)[index]
        return nn.ModuleList(layers) if isinstance(index, slice) else layers

    def forward(self, x, stop=None):
        for layer in list(self)[:stop]:
            x = layer(x).sin()
        return x.float().square().mean()


def plain(factory=Stack):
    torch.manual_seed(1)
    return factory().to(device())


def config(zero=(), **top):
    lean = dict.fromkeys(("stage3_param_persistence_threshold", "stage3_max_reuse_distance"), 0)
    zero = {"stage": 3, **lean, "stage3_prefetch_bucket_size": 0, "reduce_bucket_size": 2000, **dict(zero)}
    return {"train_micro_batch_size_per_gpu": 3, "gradient_clipping": 0.0, "zero_optimization": zero, **top}


def shard(model, group=None, zero=(), **top):
    """A sharded copy of ``model``."""
    model = copy.deepcopy(model)
    deepspeed.zero.Init(module=model, data_parallel_group=group, config_dict_or_path=config(zero, **top))
    return model


def twins(factory=Stack):
    reference = plain(factory)
    return shard(reference), reference


def engine_for(model, zero=(), trains=True, **top):
    """A stock engine over a copy of ``model``, with plain SGD."""
    model = copy.deepcopy(model)
    optimizer = torch.optim.SGD([p for p in model.parameters() if p.requires_grad], lr=RATE) if trains else None
    settings = config(zero, zero_allow_untested_optimizer=True, zero_force_ds_cpu_optimizer=False, **top)
    return deepspeed.initialize(model=model, optimizer=optimizer, config=settings)[0]


def inputs(model, seed=0, rank=None):
    generator = torch.Generator().manual_seed(100 * seed + (dist.get_rank() if rank is None else rank))
    return torch.randn(3, WIDTH, generator=generator).to(device(), next(model.parameters()).dtype)


def step(engine, seed=0):
    loss = engine(inputs(engine, seed))
    engine.backward(loss)
    engine.step()
    return loss.item()


def warmed_up(engine):
    """After three steps the engine has its trace, and prefetches and caches by it."""
    for seed in range(3):
        step(engine, seed)
    return engine


def plain_step(model, seed=0):
    """What ``step`` should do, in one process."""
    ranks = range(dist.get_world_size())
    loss = sum(model(inputs(model, seed, rank)) for rank in ranks) / len(ranks)
    params = [p for p in model.parameters() if p.requires_grad]
    for param, gradient in zip(params, torch.autograd.grad(loss, params), strict=True):
        param.data -= RATE * gradient


def in_shards(param):
    own = param.ds_tensor.detach().to(device())
    parts = [torch.empty_like(own) for _ in range(dist.get_world_size(param.ds_process_group))]
    dist.all_gather(parts, own, group=param.ds_process_group)
    return torch.cat(parts)[: param.ds_numel].view(param.ds_shape)


def assert_stored(model, reference, atol=0.0):
    for param, expected in zip(model.parameters(), reference.parameters(), strict=True):
        torch.testing.assert_close(in_shards(param), expected.detach(), rtol=0, atol=atol)


def assert_whole(model, reference, atol=0.0):
    torch.testing.assert_close(list(model.parameters()), list(reference.parameters()), rtol=0, atol=atol)


def assert_sound(model, reference):
    assert not resident(model)
    assert_stored(model, reference)
    with GatheredParameters(model, modifier_rank=0):
        assert_whole(model, reference)


def failure_of(culprit):
    return pytest.raises(Planted) if on(culprit) else pytest.raises(GatherError, match=f"rank {culprit} raised Planted")


def resident(model):
    return {name for name, param in model.named_parameters() if param.numel()}


def run_example(name, *arguments):
    sys.argv = [name, *map(str, arguments)]
    runpy.run_path(str(ROOT / "examples" / name), run_name="__main__")


def on(rank):
    return dist.get_rank() == rank


def last_rank():
    return dist.get_world_size() - 1


@contextlib.contextmanager
def no_warning():
    with warnings.catch_warnings():
        warnings.simplefilter("error", ZeroExtWarning)
        yield
