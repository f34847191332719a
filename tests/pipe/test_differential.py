"""Seeded random combinations of features train as the unsplit model does, across a save and a load."""

import functools
import random

import pytest
import torch
import torch.distributed as dist

from tests.harness import on_ranks
from tests.pipe.test_exactness import branching, summed_loss
from tests.pipe.trial import ALL_SCHEDULES, Trial, language_layers, token_loss


def random_layout(chooser):
    zero, schedule = chooser.randrange(4), chooser.choice(ALL_SCHEDULES)
    sharding = {"stage3_max_reuse_distance": chooser.choice([0, 1000, 10**9])}
    return {
        "schedule": schedule,
        "ranks": chooser.choice([1, 2, 2]),
        "zero": zero,
        "reduce": chooser.choice([None, "step"]),
        "overlap": chooser.random() < 0.5,
        "activation_checkpoint_interval": chooser.choice([0, 1, 2]),
        "config": {"zero_optimization": sharding},
    }


def random_model(chooser):
    # Plain SGD with branches: with momentum, a branch that nobody took moves under ZeRO, which gives it zeros.
    layers, momentum = chooser.choice([(branching, 0.0), (language_layers, 0.9)])
    return {
        "layers": lambda stages: layers(4),
        "optimizer": functools.partial(torch.optim.SGD, lr=0.2, momentum=momentum),
        "scheduler": chooser.choice([None, functools.partial(torch.optim.lr_scheduler.ExponentialLR, gamma=0.6)]),
        "loss_fn": chooser.choice([token_loss, summed_loss]),
        "tied": chooser.random() < 0.5,
        "clip": chooser.choice([0.0, 0.3]),
        "count": 4,
    }


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(4))
@on_ranks(4)
def test_random_setups(seed):
    chooser = random.Random(seed)
    for number in range(3):
        model, before, after = random_model(chooser), random_layout(chooser), random_layout(chooser)
        if dist.get_rank() == 0:
            print(model, before, after, sep="\n")
        first = Trial(**model, **before)
        for _ in range(2):
            first.step(first.data(chooser.randrange(99), lengths=[chooser.randint(1, 6) for _ in range(3)]))
        first.engine.save_checkpoint(f"saved{number}")
        second = Trial(**model, **after, seed=1)
        second.engine.load_checkpoint(f"saved{number}")
        second.continue_from(first)
        second.check_weights()
        second.run(2)
