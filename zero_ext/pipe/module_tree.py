"""Two walks over a module's tree that every step makes. Torch's own build a name for each member, which is slow."""

from typing import Any

import torch


def set_training(root: torch.nn.Module) -> None:
    """``root.train()``, unless that would change nothing. A ``train`` of the user's own is always called."""
    plain = torch.nn.Module.train
    if not all(module.training and getattr(module.train, "__func__", None) is plain for module in _tree(root)):
        root.train()


def clear_gradients(root: torch.nn.Module) -> None:
    for module in _tree(root):
        for parameter in module._parameters.values():
            if parameter is not None:
                parameter.grad = None


def _tree(root: torch.nn.Module) -> list[Any]:
    found: list[Any] = [root]
    seen = {id(root), id(None)}
    for module in found:
        for child in module._modules.values():
            if id(child) not in seen:
                seen.add(id(child))
                found.append(child)
    return found
