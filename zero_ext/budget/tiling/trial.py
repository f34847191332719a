"""Tries a part of a layer on a few made-up tokens, to see whether tiles give what the whole gives and spare memory."""

import functools
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import torch
from torch import nn
from torch.autograd.graph import saved_tensors_hooks
from torch.utils._python_dispatch import _disable_current_modes

from zero_ext.budget.randomness import RandomState
from zero_ext.budget.snapshot import Snapshot, leaving_no_trace
from zero_ext.budget.tiling.limits import has_limit
from zero_ext.budget.tiling.tiles import in_tiles
from zero_ext.tensors import StorageKey, bytes_by_storage

_ROWS, _LENGTH, _TILE = 2, 23, 10  # a prime length, which no other dimension is likely to be a multiple of
_TOLERANCE = 1e-4, 4  # the least relative error that counts, and the same in units of the last place
_REROUTED = 0.02  # the share of tokens that rounding in 16 bits may send to another expert


def try_tiles(part: nn.Module, call: Callable[..., Any], like: list[torch.Tensor], tile: int) -> float | None:
    """The bytes for each token that tiles spare. None for a part that must run whole, or that fails on these inputs."""
    with _disable_current_modes(), leaving_no_trace(part), suppress(Exception):
        try:
            if has_limit(part, functools.partial(_run, call, _made_up(like, _ROWS)), _LENGTH):
                return None
            spared = _try(part, call, like)
            return spared if spared is not None and _is_exact_for(tile, part, call, like) else None
        finally:
            torch.clear_autocast_cache()
    return None


def _is_exact_for(tokens: int, part: nn.Module, call: Callable[..., Any], like: list[torch.Tensor]) -> bool:
    """Finds any limit below the size of a real tile, in less memory than that takes, since there is no graph."""
    inputs = _made_up(like, 1, tokens)
    with torch.no_grad():
        with RandomState().replayed():
            whole = call(*inputs)
        with RandomState().replayed():
            tiled = in_tiles(call, inputs, tokens // 8)
        room = _room([whole, *inputs, *part.parameters()])
        errors = tiled.sub_(whole).norm(dim=-1)
        wrong = int((errors > room * whole.norm(dim=-1).mean()).sum())
    return wrong <= tokens * _REROUTED * (room > _TOLERANCE[0])


def _room(tensors: list[torch.Tensor]) -> float:
    """The relative error that rounding explains."""
    kinds = [tensor.dtype for tensor in tensors if tensor.is_floating_point()]
    if torch.is_autocast_enabled(tensors[0].device.type):
        kinds.append(torch.get_autocast_dtype(tensors[0].device.type))
    return max(_TOLERANCE[0], _TOLERANCE[1] * max(torch.finfo(kind).eps for kind in kinds))


def _try(part: nn.Module, call: Callable[..., Any], like: list[torch.Tensor]) -> float | None:
    few, inputs = _made_up(like, 1), _made_up(like, _ROWS)
    saved_for_few = _run(call, few)[1]
    state, start = Snapshot(dict(part.named_modules())), RandomState()
    with start.replayed():
        whole, saved = _run(call, inputs)
    if not state.is_current() or whole.shape[:-1] != inputs[0].shape[:-1]:
        return None
    if (saved - saved_for_few) < 0.9 * few[0].nbytes:
        return None

    weights = [weight for weight in part.parameters() if weight.requires_grad]
    seed = _made_up([whole], _ROWS)[0].detach().roll(1, -1)
    is_read = torch.arange(whole.shape[:-1].numel(), device=whole.device).view(whole.shape[:-1]) ** 2 % 5 > 1
    expected = _results(whole, seed * is_read[..., None], inputs, weights)
    if any(gradient[~is_read].any() for gradient in expected[1 : 1 + len(inputs)] if gradient.dim()):
        return None  # a token has a say in another's output
    with start.replayed(), saved_tensors_hooks(torch.Tensor.detach, torch.Tensor.detach):
        tiled = in_tiles(call, inputs, _TILE)
    found = _results(tiled, seed * is_read[..., None], inputs, weights)
    room = _room([whole, *inputs, *weights])
    is_exact = all((one - other).norm() <= room * other.norm() for one, other in zip(found, expected, strict=True))
    return (saved - saved_for_few) / _LENGTH if is_exact else None


def _made_up(like: list[torch.Tensor], rows: int, length: int = _LENGTH) -> list[torch.Tensor]:
    """The first tokens are all alike, so that they overflow an expert whose capacity is a share of the tokens."""
    generator, made = torch.Generator().manual_seed(0), []
    for tensor in like:
        values = torch.randn(rows, length, tensor.shape[-1], generator=generator, device="cpu")
        values[0, : length * _TILE // _LENGTH] = values[0, 0].clone()
        made.append((values if tensor.dim() == 3 else values.flatten(0, 1)).to(tensor).detach().requires_grad_())
    return made


def _run(call: Callable[..., Any], inputs: list[torch.Tensor]) -> tuple[torch.Tensor, int]:
    """The output, and the bytes that are saved for the backward pass."""
    saved: dict[StorageKey, int] = {}

    def note(tensor: torch.Tensor) -> torch.Tensor:
        saved.update(bytes_by_storage(tensor))
        return tensor.detach()

    with saved_tensors_hooks(note, torch.Tensor.detach):
        output = call(*inputs)
    return output, sum(saved[key] for key in saved.keys() - bytes_by_storage(inputs).keys())


def _results(output: torch.Tensor, seed: torch.Tensor, inputs: list[Any], weights: list[Any]) -> list[torch.Tensor]:
    """The output and the inputs' gradients, and a sample of each weight's."""
    with torch.autocast(output.device.type, enabled=False):
        gradients = torch.autograd.grad(output, [*inputs, *weights], seed, allow_unused=True)
    results = [output.detach(), *(output.new_zeros(()) if each is None else each for each in gradients)]
    samples = (each.flatten()[:: each.numel() // 4099 + 1] for each in results[1 + len(inputs) :])
    return [each.to(torch.float32, copy=True) for each in (*results[: 1 + len(inputs)], *samples)]
