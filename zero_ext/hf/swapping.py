"""Changes what a tensor is, where ``tensor.data = other`` cannot: from one class or kind of device to another."""

import torch


def become(tensor: torch.Tensor, other: torch.Tensor) -> None:
    """Give the object ``tensor`` the data, graph and class of ``other``, so that all who hold it see the change.

    It keeps its attributes and its hooks.
    """
    torch._C._swap_tensor_impl(tensor, other)
    tensor.__class__, other.__class__ = other.__class__, tensor.__class__
    with torch._C.DisableTorchFunctionSubclass():
        for name in ("_backward_hooks", "_post_accumulate_grad_hooks"):
            if (hooks := getattr(tensor, name)) is not None:
                setattr(tensor, name, hooks)  # autograd learns of them when they are assigned
