"""Lets a parameter that was gathered and released within a backward pass still take its gradient.

A fused loss, such as TRL's, gathers the output layer in its own backward function. Autograd stores the gradient just
after that function returns, and takes the size for it from the parameter, which by then is empty again.
"""

from collections.abc import Iterable

import torch

from zero_ext.zero3.params import Sharded, is_absent


def await_after_release(params: Iterable[Sharded]) -> None:
    """Does nothing outside a backward pass."""
    if torch._C._current_graph_task_id() != -1:
        for param in params:
            if param.requires_grad:
                _lend_shape_for_one_gradient(param)


def _lend_shape_for_one_gradient(param: Sharded) -> None:
    """Only the shape is needed, so the stand-in has one element and takes no gather."""
    placeholders = []

    def before(_: torch.Tensor) -> None:
        if is_absent(param) and not param.numel():
            placeholders.append(param.data)
            param.data = param.data.new_zeros(()).expand(param.ds_shape)

    def after(*_: object) -> None:
        if placeholders and is_absent(param):
            param.data = placeholders[0]
        placeholders.clear()
        for handle in handles:
            handle.remove()

    handles = [param.register_hook(before), param.register_post_accumulate_grad_hook(after)]
    torch.autograd.Variable._execution_engine.queue_callback(after)  # the gradient may never come
