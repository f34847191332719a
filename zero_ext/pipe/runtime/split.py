"""Splits a backward pass into the part that the previous stage waits for and the weight gradients.

The *spine* is every autograd node between the root and the stage's inputs. A *fork* is a spine node
with a side branch to parameters, such as a matrix product. The input pass runs the spine and notes
the gradient that reaches each fork. The weight pass runs each fork again, for its side branch alone.
Whatever cannot be put off exactly and cheaply is done in the input pass.
"""

import functools
from collections import defaultdict, deque
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
import torch.nn.functional as F
from deepspeed.runtime.zero.linear import zero3_linear_wrap
from torch.autograd.function import BackwardCFunction
from torch.autograd.graph import GradientEdge

from zero_ext.errors import warn
from zero_ext.patching import overridden
from zero_ext.pipe.runtime.saved_tensors import free_saved, saved_by, saved_names

_NOW = object()
# These run a backward pass of their own, or reuse their saved buffers, and refuse a partial pass.
_INDIVISIBLE = ("Checkpoint", "CompiledFunction")
# These recompute a layer whenever one of its saved tensors is read in a new autograd call.
_RECOMPUTING = ("torch.utils.checkpoint", "deepspeed.runtime.activation_checkpointing.checkpointing")

# What is left for the weight pass, in the order in which a whole backward pass would have done it.
WeightPass = deque[Callable[[], None]]


def plain_linear() -> AbstractContextManager[None]:
    """For a step in which the weights stay whole.

    ZeRO-3 replaces ``F.linear``, for the whole process, with an autograd function that no pass can split.
    """
    return overridden(F, linear=torch._C._nn.linear) if F.linear is zero3_linear_wrap else nullcontext()


def _run_fork(fork: Any, gradients: tuple[Any, ...], parameters: list[torch.Tensor]) -> None:
    edges = [GradientEdge(fork, index) for index, gradient in enumerate(gradients) if gradient is not None]
    if edges:
        # The noted gradients have been through the user's tensor hooks, which are about to run again.
        with fork.register_prehook(lambda _: gradients):
            torch.autograd.backward(edges, [gradients[edge.output_nr] for edge in edges], inputs=parameters)


def run_input_pass(root: torch.Tensor, seed: torch.Tensor, inlet: Any, weight_pass: WeightPass) -> None:
    children, spine = _walk(root.grad_fn, inlet)
    now, deferred = _sort_parameters(children, spine)
    if obstacle := _obstacle(children, spine, now, deferred):
        warn(
            f"a stage's backward pass cannot be split because of {obstacle}, so it runs whole. "
            "The gradients are exact, but the schedule keeps some of its bubble."
        )
    if obstacle or not deferred:
        torch.autograd.backward(root, seed)
        return

    def note(fork: Any, gradients: tuple[Any, ...]) -> None:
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
    return not _recomputes(fork) and any(parameter.dim() > 1 for parameter in parameters)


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
