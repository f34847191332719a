"""Splits a backward pass into the part that the previous stage waits for and the weight gradients.

The *spine* is every autograd node between the root and the stage's inputs. A *fork* is a spine node
with a side branch to parameters, such as a matrix product. The input pass runs the spine and notes
the gradient that reaches each fork. The weight pass calls each fork again, for its side branch alone.
Whatever cannot be put off exactly and cheaply is done in the input pass.
"""

import functools
from collections import defaultdict, deque
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from deepspeed.runtime.zero.linear import zero3_linear_wrap
from torch.autograd.function import BackwardCFunction
from torch.autograd.graph import GradientEdge

from zero_ext.budget.saved_tensors import free_saved, saved_by, saved_names
from zero_ext.errors import warn
from zero_ext.patching import overridden

_NOW = object()
# These run a backward pass of their own, or reuse their saved buffers, and refuse a partial pass.
_INDIVISIBLE = ("Checkpoint", "CompiledFunction")
# These recompute a layer whenever one of its saved tensors is read in a new autograd call.
_RECOMPUTING = ("torch.utils.checkpoint", "deepspeed.runtime.activation_checkpointing.checkpointing")

# What is left for the weight pass, in the order in which a whole backward pass would have done it.
WeightPass = deque[Callable[[], None]]


class _Branch(NamedTuple):
    """What a fork leaves for the weight pass."""

    parameters: list[torch.Tensor]
    edges: dict[int, GradientEdge]  # those of the fork's edges that lead to them, by position


def plain_linear() -> AbstractContextManager[None]:
    """For a step in which the weights stay whole.

    ZeRO-3 replaces ``F.linear``, for the whole process, with an autograd function that no pass can split.
    """
    return overridden(F, linear=torch._C._nn.linear) if F.linear is zero3_linear_wrap else nullcontext()


def run_weight_pass(weight_pass: WeightPass, side_edges: list[GradientEdge]) -> None:
    """An autograd call that began at a fork would walk all of the graph below it: quadratic work over a deep stage.

    So the forks are called directly. A node computes only what the running autograd call asks for, and they are
    called within one that has no graph and asks for ``side_edges``.
    """

    def run(_: torch.Tensor) -> None:
        while weight_pass:
            weight_pass.popleft()()

    token = torch.empty(0, device="cpu", requires_grad=True)
    wanted: Any = [token, *side_edges]
    with token.register_hook(run):
        torch.autograd.grad(token, wanted, token.detach(), allow_unused=True)


def _run_fork(fork: Any, gradients: tuple[Any, ...], branch: _Branch) -> None:
    results = fork(*gradients)
    free_saved(fork)
    if found := [(edge, results[index]) for index, edge in branch.edges.items() if results[index] is not None]:
        edges, fitted = [edge for edge, _ in found], [_fitted(*pair) for pair in found]
        torch.autograd.backward(edges, fitted, inputs=branch.parameters)


def _fitted(edge: GradientEdge, gradient: torch.Tensor) -> torch.Tensor:
    """Nodes leave it to the engine to undo broadcasting, as of a bias."""
    shape = tuple(edge.node._input_metadata[edge.output_nr].shape)
    return gradient if gradient.shape == shape else gradient.sum_to_size(shape)


def run_input_pass(root: torch.Tensor, seed: torch.Tensor, inlet: Any, weight_pass: WeightPass) -> list[GradientEdge]:
    """Fills ``weight_pass``, and returns the edges from the forks into the branches that it serves."""
    children, spine = _walk(root.grad_fn, inlet)
    now, deferred = _sort_parameters(children, spine)
    if obstacle := _obstacle(children, spine, now, deferred):
        warn(
            f"a stage's backward pass cannot be split because of {obstacle}, so it runs whole. "
            "The gradients are exact, but the schedule keeps some of its bubble."
        )
    if obstacle or not deferred:
        torch.autograd.backward(root, seed)
        return []

    def note(fork: Any, gradients: tuple[Any, ...]) -> None:
        if any(gradient is not None for gradient in gradients):
            weight_pass.append(functools.partial(_run_fork, fork, gradients, deferred[fork]))

    hooks = [fork.register_prehook(functools.partial(note, fork)) for fork in deferred]
    # The graph is retained for the forks' sake. Every other spine node is done with its tensors once it has run.
    finished = (node for node in spine if node not in deferred and saved_names(node.__class__))
    hooks += [node.register_hook(functools.partial(free_saved, node)) for node in finished]
    try:
        torch.autograd.backward(root, seed, retain_graph=True, inputs=now)
    finally:
        for hook in hooks:
            hook.remove()
    return [edge for branch in deferred.values() for edge in branch.edges.values()]


def _walk(root: Any, inlet: Any) -> tuple[dict[Any, list[Any]], set[Any]]:
    """Each node's children, with parents before children, and the spine."""
    children: dict[Any, list[Any]] = {}
    finished = []
    stack = [(root, False)]
    while stack:
        node, expanded = stack.pop()
        if expanded:
            finished.append(node)
        elif node not in children:
            children[node] = [child for child, _ in node.next_functions if child is not None]
            stack.append((node, True))
            stack += [(child, False) for child in children[node] if child not in children]
    spine = {inlet}
    for node in finished:
        if not spine.isdisjoint(children[node]):
            spine.add(node)
    return {node: children[node] for node in reversed(finished)}, spine


def _sort_parameters(children: dict[Any, list[Any]], spine: set[Any]) -> tuple[list[Any], dict[Any, _Branch]]:
    """The leaves to serve now, and those of each fork that can wait."""
    owners: dict[Any, Any] = {}
    leaves = defaultdict(list)
    for node, below in children.items():
        owner = node if node in spine else owners.get(node, _NOW)
        if isinstance(node, BackwardCFunction):  # it computes all its gradients on every call, side effects too
            owner = _NOW
        if hasattr(node, "variable"):
            leaves[owner].append(node)
        for child in below:
            # A second run of one of two forks with a common branch would reach it through the other as well.
            if child not in spine and owners.setdefault(child, owner) is not owner:
                owners[child] = _NOW
    parameters = {owner: [node.variable for node in nodes] for owner, nodes in leaves.items()}
    forks = [owner for owner in leaves if owner is not _NOW and _worth_deferring(owner, parameters[owner])]
    waiting = {node for fork in forks for node in leaves[fork]}  # and then each side node that leads to one of them
    for node in reversed(children):
        if node not in spine and not waiting.isdisjoint(children[node]):
            waiting.add(node)
    deferred = {fork: _Branch(parameters.pop(fork), _edges_into(waiting, fork)) for fork in forks}
    return [parameter for group in parameters.values() for parameter in group], deferred


def _edges_into(nodes: set[Any], parent: Any) -> dict[int, GradientEdge]:
    return {position: GradientEdge(*edge) for position, edge in enumerate(parent.next_functions) if edge[0] in nodes}


def _worth_deferring(fork: Any, parameters: list[torch.Tensor]) -> bool:
    """Not for norms and biases alone, nor where each run would repeat another library's recomputation."""
    return any(parameter.dim() > 1 for parameter in parameters) and not (_recomputes(fork) or _has_hooks(fork))


def _has_hooks(node: Any) -> bool:
    """A hook on a node, as from ``Module.register_backward_hook``, may change any of its results."""
    with node.register_hook(lambda *_: None) as probe:
        return len(probe.hooks_dict_ref()) > 1


def _recomputes(node: Any) -> bool:
    return any(getattr(saved.unpack_hook, "__module__", "") in _RECOMPUTING for saved in saved_by(node))


def _obstacle(children: dict[Any, list[Any]], spine: set[Any], now: list[Any], deferred: dict[Any, Any]) -> str | None:
    """What makes a pass run whole although it has weight matrices."""
    custom = [type(node).__name__ for node in children if isinstance(node, BackwardCFunction)]
    if indivisible := [name for name in custom if any(word in name for word in _INDIVISIBLE)]:
        return indivisible[0]
    if deferred or not any(leaf.dim() > 1 for leaf in now):
        return None
    if any(map(_recomputes, spine)):
        return "the layers' own activation checkpoints"
    users = [name for name in custom if not name.startswith("_")]
    return users[0] if users else "weights that are used more than once, or that its input does not reach"
