"""One micro-batch's autograd graph through one stage, held without the tensors at either end."""

import itertools
import weakref
from collections import deque
from collections.abc import Callable
from typing import Any

import torch

from zero_ext.pipe.runtime.split import WeightPass, run_input_pass, run_weight_pass
from zero_ext.pipe.runtime.wire import StageIO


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


class _Mark(torch.autograd.Function):
    """Autograd runs nodes in the reverse order of their making, so a mark runs once all later nodes have."""

    @staticmethod
    def forward(ctx: Any, token: torch.Tensor, reached: Callable[[], None]) -> torch.Tensor:
        ctx.reached = reached
        return torch.empty_like(token)

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> Any:
        ctx.reached()
        return gradient, None


class StageGraph:
    def __init__(self) -> None:
        self._inlet: Any = None
        self._root: torch.Tensor | None = None
        self._marks: torch.Tensor | None = None
        self._inputs_need_gradient: list[bool] = []
        self._outputs_need_gradient: list[bool] = []
        self._input_gradients: list[Any] = []
        self._output_gradients: list[Any] = []
        self._side_edges: list[Any] = []
        self.weight_pass: WeightPass = deque()
        self.loss: Any = False  # of the micro-batch. Before the last stage, only whether it has a gradient is known.

    def begin(self, received: StageIO) -> list[torch.Tensor]:
        """The received tensors, ready for the stage's forward pass."""
        _, tensors, needs_gradient = received
        if not (wanted := list(itertools.compress(tensors, needs_gradient))):
            return tensors
        self._inputs_need_gradient = needs_gradient
        self._input_gradients = [None] * len(wanted)
        anchor = torch.empty(0, device=wanted[0].device, requires_grad=True)  # makes autograd record the inlet
        attached = list(_Inlet.apply(anchor, wanted, self._input_gradients))
        self._inlet = attached[0].grad_fn
        return [attached.pop(0) if needed else tensor for tensor, needed in zip(tensors, needs_gradient, strict=True)]

    def mark(self, reached: Callable[[], None], device: torch.device) -> None:
        """Have the backward pass call ``reached`` when it gets back to this point of the forward pass."""
        token = torch.empty(0, requires_grad=True, device=device) if self._marks is None else self._marks
        self._marks = _Mark.apply(token, reached)

    def guard(self, intruded: Callable[[], None]) -> None:
        """Call ``intruded`` if a backward pass other than this graph's own reaches its inputs."""
        graph = weakref.ref(self)
        if self._inlet is not None:
            self._inlet.register_prehook(lambda _: None if (own := graph()) and own._root is None else intruded())

    def end_in_outputs(self, description: Any, outputs: list[torch.Tensor]) -> StageIO:
        needs_gradient = [output.requires_grad and torch.is_grad_enabled() for output in outputs]
        self._outputs_need_gradient = needs_gradient
        if any(needs_gradient):
            wanted = [output for output in outputs if output.requires_grad]
            self.end_in(_Outlet.apply(self._output_gradients, *wanted))
        return StageIO(description, [output.detach() for output in outputs], needs_gradient)

    def end_in(self, root: torch.Tensor) -> None:
        marks, self._marks = self._marks, None
        self._root = root if marks is None else root + marks.sum().to(root.device)

    def give(self, received: StageIO) -> bool | None:
        """Hand over the outputs' gradients. Says whether there are any, unless none were to be expected."""
        self.loss = received.description
        self._output_gradients += itertools.compress(received.tensors, self._outputs_need_gradient)
        if any(gradient is not None for gradient in self._output_gradients):
            return True
        self._root = None
        return False if self._output_gradients and self.loss else None

    def backward(self, scale: float = 1.0) -> None:
        root, self._root, self._inlet = self._root, None, None
        if root is not None:
            torch.autograd.backward(root, torch.full_like(root, scale))

    def retained_backward(self, received: StageIO) -> StageIO:
        """From the outputs' gradients to the inputs', with the graph left ready for another pass."""
        root = self._root
        inputs = len(self._input_gradients)
        self.give(received)
        if self._root is not None:
            torch.autograd.backward(self._root, torch.ones_like(self._root), retain_graph=True)
        found = self.take_input_gradients()
        self._root = root
        self._output_gradients.clear()
        self._input_gradients += [None] * inputs
        return found

    def backward_to_inputs(self, scale: float = 1.0) -> None:
        """With no input to serve, all the work is left to :meth:`backward_to_weights`."""
        if self._root is not None and self._inlet is not None:
            seed = torch.full_like(self._root, scale)
            self._side_edges = run_input_pass(self._root, seed, self._inlet, self.weight_pass)
            self._root = self._inlet = None

    def backward_to_weights(self, scale: float = 1.0) -> None:
        self.backward(scale)
        if self.weight_pass:
            run_weight_pass(self.weight_pass, self._side_edges)
        self._side_edges.clear()

    def discard(self) -> None:
        self._root = self._inlet = self._marks = None
        for held in (self._input_gradients, self._output_gradients, self._side_edges, self.weight_pass):
            held.clear()

    def take_input_gradients(self) -> StageIO:
        """One for each tensor that was received, in the same order."""
        found = self._input_gradients.copy()
        self._input_gradients.clear()
        # A loss of zero may rightly give none. Reading the loss waits for the device, so that comes last.
        were_due = any(gradient is not None for gradient in found) or bool(found and self.loss)
        return StageIO(were_due, [found.pop(0) if needed else None for needed in self._inputs_need_gradient], [])
