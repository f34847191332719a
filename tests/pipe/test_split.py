"""A backward pass in two parts gives the gradients of a whole one, on any graph."""

import pytest
import torch
import torch.nn.functional as F
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

from tests.harness import Storages
from zero_ext import ZeroExtWarning
from zero_ext.budget.meter import ByteMeter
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


def doubled_by_node_hook(x, a, b):
    hidden = x @ a
    hidden.grad_fn.register_hook(lambda results, _: tuple(2 * result for result in results))
    return hidden @ b


def added_to_a_view(x, a, b):
    hidden = x.clone()
    hidden[:2].addmm_(x[2:], a)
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
    "node_hook": (doubled_by_node_hook, "b"),
    "in_place_on_a_view": (added_to_a_view, "ab"),
    "broadcast_weight": (lambda x, a, b: F.linear(x.expand(3, 4, 4) * a, b, b[0]), "ab"),
    "broadcast_bias": (lambda x, a, b: F.linear(x, a, b[0]), "ab"),
    "weight_of_another_type": (lambda x, a, b: (x * a.float()) @ b, "ab"),
    "weight_twice_in_one_node": (lambda x, a, b: torch.addmm(a, x, a) @ b, "ab"),
    "weight_beside_a_shared_one": (lambda x, a, b: torch.addmm(b, x, a) @ b, "a"),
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


def nodes_below(roots):
    roots = roots if isinstance(roots, list) else [roots]
    stack, seen = [root.grad_fn if torch.is_tensor(root) else root.node for root in roots], set()
    while stack:
        if (node := stack.pop()) is not None and node not in seen:
            seen.add(node)
            stack += [child for child, _ in node.next_functions]
    return len(seen)


def test_the_weight_pass_of_a_deep_stage_costs_each_layer_the_same(monkeypatch):
    """Every autograd call walks all the nodes below its roots, whatever it is asked for."""
    walked = []

    def counted(call):
        return lambda roots, *args, **kwargs: walked.append(nodes_below(roots)) or call(roots, *args, **kwargs)

    def cost(depth):
        layers = torch.nn.Sequential(*(torch.nn.Linear(4, 4) for _ in range(depth)))
        graph = input_pass(lambda x, *_: layers(x), torch.ones(4, 4), None, None)
        walked.clear()
        with FlopCounterMode(display=False) as flops:
            graph.backward_to_weights()
        assert flops.get_total_flops() == depth * 2 * 4**3  # one product for each layer, and none for its input
        return sum(walked)

    for name in ("backward", "grad"):
        monkeypatch.setattr(torch.autograd, name, counted(getattr(torch.autograd, name)))
    assert 100 <= cost(100) <= 10 * cost(10)
