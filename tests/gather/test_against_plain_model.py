"""A seeded random walk over nested reads, writes, failures and training steps.

Every rank draws the same walk. A dict of plain tensors says what must be stored, and what must be visible.
"""

import contextlib
import random

import pytest
import torch
import torch.distributed as dist

from tests.gather.support import (
    CACHE,
    PERSISTENT_BIASES,
    PREFETCH,
    WIDTH,
    Planted,
    assert_stored,
    engine_for,
    inputs,
    on,
    plain,
    plain_step,
    step,
)
from tests.harness import Storages, on_ranks
from zero_ext import GatheredParameters
from zero_ext.gather import GatherError

CLOSE = {"rtol": 0, "atol": 1e-4}


class Walk:
    def __init__(self, seed):
        self.random = random.Random(seed)
        options = [option for option in (PREFETCH, PERSISTENT_BIASES, CACHE) if self.random.random() < 0.7]
        self.reference = plain()
        self.engine = engine_for(self.reference, {key: value for option in options for key, value in option.items()})
        self.params = dict(self.engine.module.named_parameters())
        self.stored = {name: param.data for name, param in self.reference.named_parameters()}
        self.storages = Storages()

    def run(self, moves):
        for _ in range(moves):
            self.random.choice([self.train, self.evaluate, self.outermost_block, self.outermost_block])()
            assert_stored(self.engine, self.reference, atol=CLOSE["atol"])
        assert self.storages.settled_bytes() == 0

    def train(self):
        seed = self.random.randrange(1000)
        step(self.engine, seed)
        plain_step(self.reference, seed)

    @torch.no_grad()
    def evaluate(self, visible=None):
        x, stop = inputs(self.engine), self.random.choice([None, 1, 3])
        expected = torch.func.functional_call(self.reference, visible or {}, (x, stop))
        torch.testing.assert_close(self.engine(x, stop), expected, **CLOSE)

    def outermost_block(self):
        self.block({}, set(), depth=0)

    def block(self, outer, pending, depth):
        """``outer`` has the values that the blocks around this one see, and ``pending`` those they will commit."""
        names = self.random.sample(list(self.params), self.random.randint(1, 6))
        modifier = self.random.choice([None, *range(dist.get_world_size())])
        fails = self.random.random() < 0.25
        culprit = None if modifier is None else self.random.randrange(dist.get_world_size())
        entry = {name: outer.get(name, self.stored[name]).clone() for name in names}
        visible = {**outer, **{name: value.clone() for name, value in entry.items()}}
        inner_pending = pending if modifier is None else pending | set(names)
        committed_before = {name: self.stored[name].clone() for name in names}

        block = GatheredParameters([self.params[name] for name in names], modifier, undeclared_writes="ignore")
        with pytest.raises((Planted, GatherError)) if fails else contextlib.nullcontext(), block:
            self.check(visible)
            for name in names:
                self.storages.watch(self.params[name])
            for _ in range(self.random.randint(0, 4)):
                self.act(names, visible, inner_pending, depth)
            if fails and (culprit is None or on(culprit)):
                raise Planted

        for name in names:
            kept = not fails and name in inner_pending
            if kept and name not in pending:
                written = visible[name] != entry[name]
                self.stored[name][written] = visible[name][written]
            if name in outer:
                committed = self.stored[name] != committed_before[name]
                outer[name].copy_(visible[name] if kept else torch.where(committed, self.stored[name], entry[name]))
        self.check(outer)

    def act(self, names, visible, pending, depth):
        action = self.random.choice(["write", "write", "nest", "nest", "forward"])
        if action == "write":
            name, row, value = self.random.choice(names), self.random.randrange(WIDTH), self.random.uniform(-0.3, 0.3)
            self.params[name].data[row] = visible[name][row] = value
        elif action == "forward":
            self.evaluate(visible)
        elif depth < 3:
            self.block(visible, pending, depth + 1)
        self.check(visible)

    def check(self, visible):
        torch.testing.assert_close({name: self.params[name].data for name in visible}, visible, **CLOSE)


@pytest.mark.slow
@pytest.mark.any_device
@on_ranks(1, 2, 3, 4)
def test_a_random_walk_matches_the_plain_model():
    for seed in range(2):
        Walk(10 * dist.get_world_size() + seed).run(moves=25)
