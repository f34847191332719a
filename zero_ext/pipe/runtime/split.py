"""Splits a backward pass into the part that the previous stage waits for and the weight gradients.

The *spine* is every autograd node between the root and the stage's inputs. A *fork* is a spine node
with a side branch to parameters, such as a matrix product. The input pass runs the spine and notes
the gradient that reaches each fork. The weight pass runs each fork again, for its side branch alone.
Whatever cannot be put off exactly and cheaply is done in the input pass.
"""

import functools
from collections import defaultdict
from typing import Any

import torch
from torch.autograd.function import BackwardCFunction
from torch.autograd.graph import GradientEdge

from zero_ext.errors import warn
from zero_ext.pipe.runtime.recompute import Recomputed

_NOW = object()
# These run a backward pass of their own, or reuse their saved buffers, and refuse a partial pass.
_INDIVISIBLE = ("Checkpoint", "CompiledFunction")


class WeightPass:
    def __init__(self) -> None:
        self.forks: list[tuple[Any, tuple[Any, ...], list[torch.Tensor]]] = []

    def run(self) -> None:
        self.forks.reverse()
        while self.forks:
            _run_fork(*self.forks.pop())


def _run_fork(fork: Any, gradients: tuple[Any, ...], parameters: list[torch.Tensor]) -> None:
    edges = [GradientEdge(fork, index) for index, gradient in enumerate(gradients) if gradient is not None]
    if edges:
        # The noted gradients have been through the user's tensor hooks, which are about to run again.
        with fork.register_prehook(lambda _: gradients):
            torch.autograd.backward(edges, [gradients[edge.output_nr] for edge in edges], inputs=parameters)


def run_input_pass(root: torch.Tensor, inlet: Any) -> WeightPass:
    weight_pass = WeightPass()
    children, spine = _walk(root.grad_fn, inlet)
    now, deferred = _sort_parameters(children, spine)
    if not deferred or _is_indivisible(children):
        torch.autograd.backward(root, torch.ones_like(root))
        return weight_pass

    def note(fork: Any, gradients: tuple[Any, ...]) -> None:
        weight_pass.forks.append((fork, gradients, deferred[fork]))

    hooks = [fork.register_prehook(functools.partial(note, fork)) for fork in deferred]
    # The graph is retained for the forks' sake. Every other spine node is done with its tensors once it has run.
    finished = (node for node in spine if node not in deferred and _saved_names(node.__class__))
    hooks += [node.register_hook(functools.partial(_free_saved, node)) for node in finished]
    try:
        torch.autograd.backward(root, torch.ones_like(root), retain_graph=True, inputs=now)
    finally:
        for hook in hooks:
            hook.remove()
    return weight_pass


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


def _sort_parameters(children: dict[Any, list[Any]], spine: set[Any]) -> tuple[list[Any], dict[Any, list[Any]]]:
    """The leaves to serve now, and those of each fork that can wait."""
    owners: dict[Any, Any] = {}
    leaves = defaultdict(list)
    for node, below in children.items():
        owner = node if node in spine else owners.get(node, _NOW)
        if isinstance(node, BackwardCFunction):  # it computes all its gradients on every call, side effects too
            owner = _NOW
        if hasattr(node, "variable"):
            leaves[owner].append(node.variable)
        for child in below:
            # A second run of one of two forks with a common branch would reach it through the other as well.
            if child not in spine and owners.setdefault(child, owner) is not owner:
                owners[child] = _NOW
    now = leaves.pop(_NOW, [])
    for fork in [fork for fork in leaves if not _worth_deferring(fork, leaves[fork])]:
        now += leaves.pop(fork)
    return now, dict(leaves)


def _worth_deferring(fork: Any, parameters: list[torch.Tensor]) -> bool:
    """Not for norms and biases alone, nor where each run would repeat another library's recomputation."""
    hooked = any(saved.unpack_hook and not isinstance(saved.data, Recomputed) for saved in _saved_by(fork))
    return not hooked and any(parameter.dim() > 1 for parameter in parameters)


def _is_indivisible(nodes: dict[Any, list[Any]]) -> bool:
    for node in nodes:
        if isinstance(node, BackwardCFunction) and any(word in type(node).__name__ for word in _INDIVISIBLE):
            warn(
                f"a stage's backward pass holds {type(node).__name__}, which cannot be split, so it runs whole. "
                "The gradients are exact, but the schedule keeps some of its bubble."
            )
            return True
    return False


@functools.cache
def _saved_names(kind: Any) -> tuple[str, ...]:
    return tuple(name for name in dir(kind) if name.startswith("_raw_saved_"))


def _saved_by(node: Any) -> list[Any]:
    saved = [getattr(node, name) for name in _saved_names(node.__class__)]
    return [item for group in saved for item in (group if isinstance(group, tuple) else [group])]


def _free_saved(node: Any, *_: Any) -> None:
    for saved in _saved_by(node):
        if isinstance(saved.data, Recomputed):
            saved.data.tensor = None
        # Scalars stay: a dispatch mode, such as a FLOP counter, fails on one that wraps a Python number.
        elif saved.unpack_hook is None and saved.data is not None and saved.data.dim():
            saved.register_hooks(_forget, _forget)


def _forget(_: Any) -> None:
    return None
