"""A stage of a split model: its part of the forward pass, and its recomputed layers."""

import functools
import weakref
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, nullcontext
from typing import Any

import torch
from torch.utils import _pytree as pytree

from zero_ext.budget.snapshot import Snapshot
from zero_ext.budget.switches import as_switched_now
from zero_ext.errors import ZeroExtError
from zero_ext.hf.replay import values
from zero_ext.hf.replay.absent import running_on
from zero_ext.hf.replay.forward import ForwardPass
from zero_ext.hf.replay.glue import PrivateGlue
from zero_ext.hf.replay.leftovers import BlockStates
from zero_ext.hf.replay.objectives import no_loss
from zero_ext.hf.replay.ownership import Ownership
from zero_ext.hf.replay.showing import shown
from zero_ext.patching import overridden
from zero_ext.pipe.chunked_loss.head import ChunkedHead
from zero_ext.pipe.loss import Objective, Outcome
from zero_ext.pipe.runtime.stage import Stage, Unit


class ModelStage(Stage):
    """``module`` is the ``SplitModel``. Every stage calls the objective, and all but the last leave it at the cut."""

    def __init__(self, module: Any, ownership: Ownership, index: int, device: torch.device) -> None:
        self._anatomy, self._survey, self._positions = ownership.anatomy, ownership.survey, ownership.positions[index]
        start = sum(ownership.partition[:index])
        super().__init__(index, range(start, start + ownership.partition[index]))
        self._module, self._device = module, device
        self._parameters = ownership.parameters_of(index)
        self._units = [ownership.private_parameters(number) for number in self.layers]
        self._is_last = index == len(ownership.partition) - 1
        self.model, self._states = self._anatomy.model, BlockStates(self._anatomy)
        self._shares_glue = index < max(module.placement.stages_of(module.stage_id))
        self._glue: PrivateGlue | None = None
        self._repeatable: weakref.WeakSet[_RepeatableLayer] = weakref.WeakSet()
        self.head = ChunkedHead.of(self._anatomy.base.get_output_embeddings()) if self._is_last else None

    def parameters(self) -> Iterator[torch.nn.Parameter]:
        return iter(self._parameters)

    def layer(self, number: int) -> Any:
        return self._anatomy.layers[number]

    def units(self) -> list[Unit]:
        return self._units

    def forward(self, inputs: Any, objective: Objective | None = None) -> Any:
        result = self._run(inputs, objective)
        if self._is_last:
            return _outcome(result).outputs
        if self.index == 0 and not any(parameter.requires_grad for parameter in self._parameters):
            # Transformers marks the embeddings as needing a gradient, for the sake of its own checkpoints.
            return pytree.tree_map_only(torch.Tensor, torch.Tensor.detach, result)
        return result

    def forward_with_loss(self, inputs: Any, objective: Objective | None, labels: Any, keep_outputs: bool) -> Outcome:
        with self.head.deferred() if self.head and not keep_outputs else nullcontext():
            outcome = _outcome(self._run(inputs, objective))
        return outcome if keep_outputs else outcome._replace(outputs=None)

    def _run(self, inputs: Any, objective: Objective | None) -> Any:
        if not isinstance(inputs, Mapping):
            raise ZeroExtError(
                "A split model takes batches that are dicts, as collators make them, "
                f"and this one is a {type(inputs).__name__}."
            )
        with ExitStack() as cleanup:
            if self._shares_glue:
                self._glue = self._glue or PrivateGlue(self._anatomy)
                cleanup.enter_context(self._glue.in_place())
            self._take_over_checkpointing(cleanup)
            runner = functools.partial(self._run_block, cleanup)
            forward = ForwardPass(self._states, self._survey.flow, self._positions, self._device, runner)
            return forward.run(inputs, objective or no_loss)

    def end_step(self) -> None:
        self._glue = None
        self._states.release()
        for layer in list(self._repeatable):
            layer.state = None  # a result in it would form a cycle with the graph that keeps the layer

    def _take_over_checkpointing(self, cleanup: ExitStack) -> None:
        """The model's function cannot serve a split backward pass, and may enclose a cut. So ours recomputes."""
        decoder, layers = self._anatomy.decoder, list(self._anatomy.layers)
        # Older models checkpoint in the loop over the layers, and newer ones in or around each layer.
        in_loop = getattr(decoder, "gradient_checkpointing", False)
        every = self._module.activation_checkpoint_interval  # DeepSpeed's own key
        self.checkpointed = frozenset(
            number for number in self.layers if every or getattr(layers[number], "gradient_checkpointing", in_loop)
        )
        for module in (decoder, *layers):
            if getattr(module, "gradient_checkpointing", False):
                cleanup.enter_context(overridden(module, gradient_checkpointing=False))

    def _run_block(self, cleanup: ExitStack, name: str, call: Callable[..., Any], args: tuple, kwargs: Any) -> Any:
        if (number := self._anatomy.layer_numbers.get(name)) is None:
            return call(*args, **kwargs)
        self.enter_unit(number - self.layers.start)
        if not (self.recomputes(number) and torch.is_grad_enabled()):
            return self.run_layer(number, call, *args, **kwargs)
        snapshot = values.Arguments(*args, *kwargs.values()).snapshot()
        layer = _RepeatableLayer(self.layer(number), as_switched_now(self.layer(number), call), snapshot, self._device)
        cleanup.callback(layer.undo_changes)
        result = self.run_layer(number, layer, *args, **kwargs)
        layer.state = self._states.snapshot(name)
        self._repeatable.add(layer)
        return result


class _RepeatableLayer:
    """Shows a layer its arguments as they first were, since layers change objects that they share.

    It also shows it the ``state`` in which it ended, since other micro-batches come before its recomputation.
    """

    def __init__(self, layer: Any, call: Callable[..., Any], snapshot: values.Snapshot, device: torch.device) -> None:
        self._layer, self._call, self._snapshot, self._device = layer, call, snapshot, device
        self.state: Snapshot | None = None

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        with ExitStack() as stack:
            if self.state is not None:
                self.undo_changes()
                stack.callback(self.undo_changes)
                for holder, key, value, _ in self.state.changed():
                    stack.enter_context(shown(holder, key, value))
                self.state = None
            with overridden(self._layer, gradient_checkpointing=False), running_on(self._device):
                return self._call(*args, **kwargs)

    def undo_changes(self) -> None:
        """Also after the pass: a result left in an argument would form a cycle with the graph that keeps it."""
        for container, contents in values.changed_since(self._snapshot):
            values.refill(container, contents)


def _outcome(result: Any) -> Outcome:
    if not isinstance(result, Outcome) and (type(result) is not tuple or len(result) != 2):
        raise ZeroExtError(f"An objective returns the pair (loss, metrics), and this one a {type(result).__name__}.")
    return Outcome(*result)
