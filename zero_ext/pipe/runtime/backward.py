"""One micro-batch's autograd graph through one stage, held without the tensors at either end."""

from typing import Any

import torch

from zero_ext.pipe.runtime.split import WeightPass, run_input_pass
from zero_ext.pipe.runtime.wire import Bundle


class _Inlet(torch.autograd.Function):
    """Starts a graph at received tensors. As leaves they would be pinned, and closed to in-place work."""

    @staticmethod
    def forward(ctx: Any, anchor: torch.Tensor, tensors: list[torch.Tensor], gradients: list[Any]) -> Any:
        ctx.gradients = gradients
        ctx.set_materialize_grads(False)
        return tuple(tensors)

    @staticmethod
    def backward(ctx: Any, *gradients: Any) -> Any:
        for index, (new, old) in enumerate(zip(gradients, ctx.gradients, strict=True)):
            if new is not None:
                ctx.gradients[index] = new.to_dense() if old is None else old + new
        return None, None, None


class _Outlet(torch.autograd.Function):
    """Joins all outputs in one empty root. It gives their gradients away, so each is freed at its last use."""

    @staticmethod
    def forward(ctx: Any, gradients: list[Any], *outputs: torch.Tensor) -> torch.Tensor:
        ctx.gradients = gradients
        return torch.empty(0, device=outputs[0].device)

    @staticmethod
    def backward(ctx: Any, _: torch.Tensor) -> Any:
        gradients = tuple(ctx.gradients)
        ctx.gradients.clear()
        return None, *gradients


class StageGraph:
    def __init__(self) -> None:
        self._inlet: Any = None
        self._root: torch.Tensor | None = None
        self._input_gradients: list[Any] = []
        self._output_gradients: list[Any] = []
        self._weight_pass = WeightPass()

    def begin(self, received: Bundle) -> list[torch.Tensor]:
        """The received tensors, ready for the stage's forward pass."""
        wanted = [tensor for tensor, needed in zip(received.tensors, received.needs_gradient, strict=True) if needed]
        if not wanted:
            return received.tensors
        self._input_gradients = [None] * len(wanted)
        attached = _Inlet.apply(torch.empty(0, requires_grad=True), wanted, self._input_gradients)
        self._inlet = attached[0].grad_fn
        fresh = iter(attached)
        return [
            next(fresh) if needed else t for t, needed in zip(received.tensors, received.needs_gradient, strict=True)
        ]

    def end_in_outputs(self, description: Any, outputs: list[torch.Tensor]) -> Bundle:
        needs_gradient = [output.requires_grad and torch.is_grad_enabled() for output in outputs]
        if any(needs_gradient):
            self._root = _Outlet.apply(self._output_gradients, *(output for output in outputs if output.requires_grad))
        return Bundle(description, [output.detach() for output in outputs], needs_gradient)

    def end_in_loss(self, loss: torch.Tensor) -> None:
        self._root = loss

    def give(self, received: Bundle) -> None:
        """Hand over the outputs' gradients."""
        self._output_gradients += received.tensors
        if all(gradient is None for gradient in received.tensors):
            self._root = None

    def backward(self) -> None:
        root, self._root, self._inlet = self._root, None, None
        if root is not None:
            torch.autograd.backward(root, torch.ones_like(root))

    def backward_to_inputs(self) -> None:
        """With no input to serve, all the work is left to :meth:`backward_to_weights`."""
        if self._root is not None and self._inlet is not None:
            self._weight_pass = run_input_pass(self._root, self._inlet)
            self._root = self._inlet = None

    def backward_to_weights(self) -> None:
        self.backward()
        self._weight_pass.run()

    def take_input_gradients(self) -> Bundle:
        gradients = list(self._input_gradients)
        self._input_gradients.clear()
        return Bundle(None, gradients, [])
