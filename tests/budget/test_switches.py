"""A recomputation sees the settings of the call that it repeats."""

import cProfile
from contextlib import contextmanager
from types import SimpleNamespace
from unittest import mock

import peft
import pytest
import torch
from peft.helpers import rescale_adapter_scale
from torch import nn

from zero_ext.budget import allocator
from zero_ext.budget.recompute import recompute
from zero_ext.budget.switches import as_switched_now
from zero_ext.collector import without_collections


class Layer(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second = nn.Linear(8, 8), nn.Linear(8, 8)
        self.config, self.gains, self.calls = SimpleNamespace(gain=1), [1.0], 0

    def forward(self, hidden):
        self.calls += 1
        gain = self.config.gain * self.gains[0] * getattr(self, "extra", 1) * self.calls
        return self.second((self.first(hidden) * gain).tanh()).tanh()


def adapted():
    torch.manual_seed(0)
    config = peft.LoraConfig(r=2, target_modules=["first", "second"], init_lora_weights=False)
    return peft.inject_adapter_in_model(config, Layer())


@contextmanager
def scaled_in_place(layer):
    layer.first.scale_layer(0.25)
    yield
    layer.first.unscale_layer(0.25)


@contextmanager
def with_item(layer):
    layer.gains[0] = 3.0
    yield
    layer.gains[0] = 1.0


FOR_ONE_CALL = {
    "a new dict of scales": lambda layer: rescale_adapter_scale(layer, 0.25),
    "a scale in the same dict": scaled_in_place,
    "an item of a list": with_item,
    "the config": lambda layer: mock.patch.object(layer.config, "gain", 2),
    "a new attribute": lambda layer: mock.patch.object(layer, "extra", 2, create=True),
    "a tensor": lambda layer: mock.patch.object(layer, "extra", torch.arange(8.0), create=True),
    "a hook": lambda layer: layer.first.register_forward_hook(lambda *call: call[2] * 2),
}


@pytest.mark.parametrize("name", FOR_ONE_CALL)
def test_a_setting_for_one_call_reaches_its_recomputation_and_no_further(name):
    def outcome(run):
        layer, hidden = adapted(), torch.randn(4, 8)
        with FOR_ONE_CALL[name](layer):
            first = run(layer, hidden)
        (first.sum() + run(layer, hidden).sum()).backward()
        return [weight.grad for weight in layer.parameters() if weight.requires_grad], layer(hidden), layer.calls

    found = outcome(lambda layer, hidden: recompute(as_switched_now(layer, layer), hidden))
    torch.testing.assert_close(found, outcome(lambda layer, hidden: layer(hidden)), rtol=0, atol=0)


def test_a_first_call_that_comes_late_sees_the_settings_and_keeps_what_it_assigns():
    layer, hidden = adapted(), torch.randn(4, 8)
    with mock.patch.object(layer, "extra", 0, create=True):
        call = as_switched_now(layer, layer)
    torch.testing.assert_close(call(hidden), layer.second(hidden * 0).tanh())
    assert layer.calls == 1 and not hasattr(layer, "extra")


def test_unchanged_settings_cost_no_more_calls_for_more_modules():
    def calls(count):
        layer = nn.Sequential(*(nn.Linear(2, 2) for _ in range(count)))
        with without_collections(), cProfile.Profile() as profile:  # a collection's callbacks would be counted
            as_switched_now(layer, int)()
        return sum(entry.callcount for entry in profile.getstats())

    assert calls(100) == calls(2) < 60


def test_the_allocators_peak_leaves_out_blocks_that_wait_for_a_stream(monkeypatch):
    """A mock of a GPU's statistics."""
    statistics = {}

    def hold(allocated, waiting):
        for kind, size in ("allocated", allocated), ("active", allocated + waiting):
            statistics[f"{kind}_bytes.all.current"] = statistics[f"{kind}_bytes.all.peak"] = size

    device = SimpleNamespace(memory_stats=lambda: statistics, reset_peak_memory_stats=lambda: None)
    monkeypatch.setattr(allocator, "get_accelerator", lambda: device)
    for before, after in (0, 0), (64, 0), (64, 64), (0, 64):
        hold(100, before)
        meter = allocator.AllocatorPeak(0)
        hold(132, after)
        assert meter.peak == 32
