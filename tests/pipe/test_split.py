"""A backward pass in two parts gives the gradients of a whole one, on any graph."""

import pytest
import torch
import torch.nn.functional as F
from torch.utils.checkpoint import checkpoint

from tests.harness import Storages
from zero_ext import ZeroExtWarning
from zero_ext.cli.demo.meter import ByteMeter
from zero_ext.pipe.runtime.backward import StageGraph
from zero_ext.pipe.runtime.wire import StageIO


class Counted(torch.autograd.Function):
    calls = 0

    @staticmethod
    def forward(ctx, x, weight):
        ctx.save_for_backward(x, weight)
        return x @ weight

    @staticmethod
    def backward(ctx, gradient):
        Counted.calls += 1
        x, weight = ctx.saved_tensors
        return gradient @ weight.T, x.T @ gradient


def doubled_by_hook(x, a, b):
    hidden = x @ a
    hidden.register_hook(lambda gradient: 2 * gradient)
    return hidden @ b


def shared_product(x, a, b):
    product = a @ b
    return (x @ product).tanh() @ product


# A graph, and which of its two weights can wait for the second part.
GRAPHS = {
    "chain": (lambda x, a, b: (x @ a).tanh() @ b, "ab"),
    "weight_used_twice": (lambda x, a, b: ((x @ a).tanh() @ a) @ b, "b"),
    "shared_side_branch": (shared_product, ""),
    "side_branch": (lambda x, a, b: x @ (a * b.sigmoid()), "ab"),
    "output_independent_of_input": (lambda x, a, b: (x @ a, b * 2), "a"),
    "parameter_as_output": (lambda x, a, b: (x @ a, b), "a"),
    "input_as_output": (lambda x, a, b: (x, x @ a @ b), "ab"),
    "input_unused": (lambda x, a, b: a @ b, ""),
    "tensor_hook": (doubled_by_hook, "ab"),
    "custom_function": (lambda x, a, b: Counted.apply(x, a) @ b, "b"),
    "many_outputs": (lambda x, a, b: (F.linear(x, a).chunk(2)[0] @ b, torch.cat([x, x]).max(0).values), "ab"),
    "layers_own_checkpoint": (lambda x, a, b: checkpoint(lambda y: (y @ a).tanh(), x, use_reentrant=False) @ b, "b"),
}


def operands():
    torch.manual_seed(0)
    return [torch.randn(4, 4, dtype=torch.double, requires_grad=True) for _ in range(3)]


def listed(outputs):
    return [outputs] if torch.is_tensor(outputs) else list(outputs)


def input_pass(function, x, a, b):
    graph = StageGraph()
    outputs = listed(function(*graph.begin(StageIO(None, [x.detach()], [True])), a, b))
    graph.end_in_outputs(None, outputs)
    graph.give(StageIO(None, [output.detach().cos() for output in outputs], []))
    graph.backward_to_inputs()
    return graph


def assert_exact(function, waiting):
    whole = operands()
    outputs = listed(function(*whole))
    torch.autograd.backward(outputs, [output.detach().cos() for output in outputs])

    x, a, b = operands()
    Counted.calls = 0
    graph = input_pass(function, x, a, b)
    torch.testing.assert_close(graph.take_input_gradients().tensors[0], whole[0].grad)
    assert "".join(name for name, weight in zip("ab", (a, b), strict=True) if weight.grad is None) == waiting
    graph.backward_to_weights()
    torch.testing.assert_close([a.grad, b.grad], [whole[1].grad, whole[2].grad])
    assert Counted.calls <= 1


@pytest.mark.parametrize("name", GRAPHS)
def test_the_two_parts_add_up(name):
    assert_exact(*GRAPHS[name])


def test_under_a_dispatch_mode():
    with ByteMeter():
        assert_exact(*GRAPHS["chain"])


def test_a_reentrant_checkpoint_inside_a_layer_runs_whole():
    with pytest.warns(ZeroExtWarning, match="cannot be split"):
        assert_exact(lambda x, a, b: checkpoint(lambda y: y @ a, x, use_reentrant=True) @ b, "")


def test_only_what_the_weights_need_outlives_the_input_pass():
    for_inputs, for_weights = Storages(), Storages()

    def function(x, a, b):
        return for_weights.watch(for_inputs.watch(x @ a).sin()) @ b

    graph = input_pass(function, *operands())
    assert (for_inputs.live_bytes(), for_weights.live_bytes()) == (0, 128)
    graph.backward_to_weights()
    assert for_weights.live_bytes() == 0
