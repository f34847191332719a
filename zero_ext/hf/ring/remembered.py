"""Tensors that a layer leaves in its attributes for its next call, as RecurrentGemma does with its recurrent state.

On the owner, every caller would find the last caller's. So each caller keeps its own, and they travel with the request.
"""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import nn

from zero_ext.errors import ZeroExtError

Remembered = dict[str, tuple[Any, ...]]  # each attribute's value, or none if it is not set, by its path in the layer


def tensors_in_attributes(layer: nn.Module) -> dict[str, torch.Tensor]:
    return {
        f"{path}.{name}": value
        for path, module in layer.named_modules()
        for name, value in vars(module).items()
        if isinstance(value, torch.Tensor)
    }


def for_request(layer: nn.Module, paths: Iterable[str]) -> Remembered:
    return {path: tuple(map(_without_history, held)) for path, held in _read(layer, paths).items()}


def write(layer: nn.Module, remembered: Remembered) -> None:
    for path, held in remembered.items():
        attributes, name = _place(layer, path)
        attributes.pop(name, None)
        attributes.update((name, value) for value in held)


@contextmanager
def lent(layer: nn.Module, remembered: Remembered) -> Iterator[None]:
    """The layer has a caller's tensors within the block, and ``remembered`` gets what it leaves."""
    own = _read(layer, remembered)
    write(layer, remembered)
    try:
        yield
        remembered.update(_read(layer, remembered))
    finally:
        write(layer, own)


def _read(layer: nn.Module, paths: Iterable[str]) -> Remembered:
    places = {path: _place(layer, path) for path in paths}
    return {path: (attributes[name],) if name in attributes else () for path, (attributes, name) in places.items()}


def _place(layer: nn.Module, path: str) -> tuple[dict[str, Any], str]:
    module, _, name = path.rpartition(".")
    return vars(layer.get_submodule(module)), name


def _without_history(value: Any) -> Any:
    """The earlier call's backward pass would run again even for a tensor that the layer only overwrites."""
    if isinstance(value, torch.Tensor) and value.requires_grad:
        value = value.detach().requires_grad_()
        value.register_hook(_refuse_gradient)
    return value


def _refuse_gradient(gradient: torch.Tensor | None) -> None:
    if gradient is not None:
        raise ZeroExtError(
            "The loss depends on a tensor that a layer kept in an attribute from an earlier call. The ring passes no "
            "gradient from one call to another in this way. Detach the tensor."
        )
