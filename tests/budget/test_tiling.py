"""Which parts of a layer are tiled, and that tiles give the whole layer's outputs, gradients and random state."""

from contextlib import nullcontext

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.flop_counter import FlopCounterMode

from tests.harness import allocations, device, on_ranks
from tests.hf.split.support import case
from tests.hf.split.tiny_models import tiny
from zero_ext import ZeroExtError
from zero_ext.budget.offload import Offload
from zero_ext.budget.recompute import recompute
from zero_ext.budget.tiling import Tiling

WIDTH = 16


class Part(nn.Module):
    """An MLP, with ``twist(self, inner)`` applied to its wide activations."""

    def __init__(self, twist=lambda self, inner: inner):
        super().__init__()
        self.up, self.down, self.twist = nn.Linear(WIDTH, 8 * WIDTH), nn.Linear(8 * WIDTH, WIDTH), twist
        self.gate = nn.Parameter(torch.zeros(()))
        self.register_buffer("seen", torch.zeros(()))

    def forward(self, hidden):
        return self.down(self.twist(self, F.gelu(self.up(hidden))))


class Layer(nn.Module):
    def __init__(self, part):
        super().__init__()
        self.parts = nn.ModuleList([part])

    def forward(self, hidden):
        return hidden + self.parts[0](hidden.tanh())


def remembers(self, inner):
    self.penalty = inner.square().mean()
    return inner


def counts(self, inner):
    self.seen += 1
    return inner


def with_capacity(self, inner):
    chosen = inner[..., :1] > 0
    return inner * (chosen & (chosen.cumsum(-2) <= 64))


def best_tokens(self, inner):
    scores = inner[..., :1]
    chosen = scores.topk(min(200, inner.shape[-2]), dim=-2).indices
    return inner * torch.zeros_like(scores).scatter(-2, chosen, 1.0)


def first_tokens(self, inner):
    kept = torch.zeros_like(inner[..., :1])
    kept[:, :300] = 1
    return inner * kept


def with_counted_capacity(self, inner):
    count = int(inner[..., 0].isfinite().sum())
    return inner * min(1, 100 / count)


def positions_of(inner):
    return torch.arange(inner.shape[-2], device=inner.device)[:, None]


TOKENWISE = {
    "a check for empty rows": lambda self, inner: inner.view(inner.shape) if inner.shape[1] > 0 else None,
    "plain": lambda self, inner: inner,
    "dropout, twice": lambda self, inner: F.dropout(F.dropout(inner, 0.3) * 2, 0.2, inplace=True),
    "a choice for each token": lambda self, inner: inner * (inner >= inner.topk(9).values[..., -1:]),
}
NOT_TOKENWISE = {
    "a faint shift": lambda self, inner: inner + 1e-6 * inner.roll(1, -2),
    "a shift behind a gate that is still shut": lambda self, inner: inner + self.gate * inner.roll(1, -2),
    "a mean over the batch, with no gradient": lambda self, inner: inner - inner.detach().mean((0, 1)),
    "positions": lambda self, inner: inner * torch.arange(inner.shape[-2], device=inner.device)[:, None],
    "noise": lambda self, inner: inner * torch.rand_like(inner) * torch.rand_like(inner),
    "an expert's capacity": with_capacity,
    "the best 200 tokens": best_tokens,
    "the best 200 tokens, by their ranks": lambda self, inner: inner * (inner.argsort(1).argsort(1) < 200),
    "the first 300 tokens": first_tokens,
    "the first 300 positions": lambda self, inner: inner * (positions_of(inner) < 300),
    "another path for long rows": lambda self, inner: inner.flip(1) if inner.size(1) > 300 else inner,
    "another path for large batches": lambda self, inner: inner * (1 + (len(inner.flatten(0, 1)) > 900)),
    "a capacity that is counted in Python": with_counted_capacity,
    "an attribute": remembers,
    "a buffer": counts,
}


def outcome(twist, tiling=None, run=lambda call, hidden: call(hidden), prepare=lambda layer: None, tokens=333):
    torch.manual_seed(0)
    layer, hidden = Layer(Part(twist)).to(device()), torch.randn(3, tokens, WIDTH, device=device(), requires_grad=True)
    prepare(layer)
    output = run(tiling.around(layer, layer) if tiling else layer, hidden)
    spared, next_random = tiling and tiling.spared, torch.rand(1, device=device())
    output.square().mean().backward()
    gradients = [tensor.grad for tensor in (hidden, *layer.parameters()) if tensor.grad is not None]
    return [output, next_random, layer.parts[0].seen, *gradients], spared


@pytest.mark.any_device
@on_ranks(1)
def test_only_parts_that_treat_each_token_by_itself_are_tiled_and_nothing_changes():
    for name, twist in (TOKENWISE | NOT_TOKENWISE).items():
        with case(name):
            expected = outcome(twist)[0]
            for run in [lambda call, hidden: call(hidden), recompute]:
                found, spared = outcome(twist, Tiling(), run)
                assert bool(spared) == (name in TOKENWISE)
                if not (name == "a buffer" and run is recompute):  # the budget never recomputes such a layer
                    torch.testing.assert_close(found, expected, rtol=1e-4, atol=1e-6)


@on_ranks(1)
def test_hooks_never_see_tiles():
    plain, lengths = TOKENWISE["plain"], []

    def hook(name):
        return lambda layer: layer.get_submodule(name).register_forward_hook(
            lambda *call: lengths.append(call[2].shape[1])
        )

    assert outcome(plain, Tiling(), prepare=hook("parts.0"))[1]
    assert not outcome(plain, Tiling(), prepare=hook("parts.0.up"))[1]
    assert lengths == [333, 333]


@on_ranks(1)
def test_tiles_take_a_fraction_of_the_memory_and_no_more_products_than_recomputing():
    plain, tokens, tiling, rows = TOKENWISE["plain"], 1024, Tiling(), []
    whole = allocations(lambda: outcome(plain, None, recompute, tokens=tokens)).peak
    assert allocations(lambda: outcome(plain, tiling, recompute, tokens=tokens)).peak < 0.4 * whole
    assert tiling.spared == 2 * 3 * tokens * 8 * WIDTH * 4

    with FlopCounterMode(display=False) as counter:
        for each in (None, Tiling()):
            outcome(plain, each, recompute, tokens=tokens)
            rows.append(counter.get_total_flops() - sum(rows))
    assert rows[1] == rows[0]


@on_ranks(1)
def test_a_mode_that_is_switched_before_the_backward_pass_does_not_reach_the_tiles():
    def dropping(self, inner):
        return F.dropout(inner, 0.5, self.training)

    layers = []

    def then_evaluate(call, hidden):
        output = call(hidden)
        layers[-1].eval()
        return output

    found, spared = outcome(dropping, Tiling(), then_evaluate, layers.append)
    assert spared
    torch.testing.assert_close(found, outcome(dropping)[0], rtol=1e-4, atol=1e-6)


@on_ranks(1)
def test_randomness_that_begins_after_the_trial_is_exact_or_raises():
    for noise, is_exact in [(F.dropout, True), (lambda inner, rate: inner * torch.rand_like(inner), False)]:
        torch.manual_seed(0)
        rates, tiling, hidden = [0], Tiling(), torch.randn(1, 512, WIDTH)
        layer = Layer(Part(lambda self, inner, rates=rates, noise=noise: noise(inner, rates[0]) if rates[0] else inner))

        def gradient(call, layer=layer, hidden=hidden):
            torch.manual_seed(1)
            return torch.autograd.grad(call(hidden).square().mean(), layer.parts[0].up.weight)

        gradient(tiling.around(layer, layer))
        rates[0] = 0.5
        with nullcontext() if is_exact else pytest.raises(ZeroExtError, match="draws random numbers"):
            torch.testing.assert_close(gradient(tiling.around(layer, layer)), gradient(layer))
            assert tiling.spared


@on_ranks(1, stand_in=True)
def test_offloaded_inputs_leave_the_device_and_come_back_one_ahead():
    layers = [nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.Tanh()).to(device()) for _ in range(8)]
    start, held, peaks = torch.randn(4096, WIDTH, device=device()), {}, {}

    def gradient(offload):
        outputs = [start]

        def forward():
            for layer in layers:
                with offload.around_layer() if offload else torch.enable_grad():
                    outputs[0] = recompute(layer, outputs[0])

        held[bool(offload)] = allocations(forward).left / start.nbytes
        found = []
        peak = allocations(lambda: found.extend(torch.autograd.grad(outputs.pop().sum(), layers[0][0].weight))).peak
        peaks[bool(offload)] = held[bool(offload)] + peak / start.nbytes
        return found

    torch.testing.assert_close(gradient(Offload()), gradient(None), rtol=0, atol=0)
    assert (round(held[False]), round(held[True])) == (8, 1) and peaks[True] < peaks[False] - 3, (held, peaks)


@on_ranks(1)
def test_experts_without_a_capacity_are_tiled():
    for implementation in "eager", "grouped_mm":
        for dtype in torch.float32, torch.bfloat16:
            with case(f"{implementation}, {dtype}"):
                model = tiny("mixtral", intermediate_size=256, experts_implementation=implementation).to(dtype)
                layer, tiling = Layer(model.model.layers[0].mlp), Tiling()
                hidden = torch.randn(1, 512, model.config.hidden_size, dtype=dtype, requires_grad=True)
                torch.testing.assert_close(tiling.around(layer, layer)(hidden), layer(hidden))
                assert tiling.spared
