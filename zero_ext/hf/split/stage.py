"""A stage of a split model: its part of the forward pass, and its recomputed layers."""

import functools
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, nullcontext
from typing import Any

import torch
from torch.utils import _pytree as pytree

from zero_ext.errors import ZeroExtError
from zero_ext.hf.split import values
from zero_ext.hf.split.absent import UNFORESEEN, running_on
from zero_ext.hf.split.anatomy import SplitError, attribute_tensors
from zero_ext.hf.split.forward import ForwardPass
from zero_ext.hf.split.objectives import no_loss
from zero_ext.hf.split.ownership import Ownership
from zero_ext.patching import overridden
from zero_ext.pipe.chunked_loss import ChunkedHead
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
        own = [block for name, block in self._anatomy.blocks.items() if ownership.runs_on(name, index)]
        reached = {*self._anatomy.path, *(module for block in own for module in block.modules())}
        self._reached = [(name, module) for name, module in self._anatomy.model.named_modules() if module in reached]
        self.head = ChunkedHead.of(self._anatomy.base.get_output_embeddings()) if self._is_last else None

    def parameters(self) -> Iterator[torch.nn.Parameter]:
        return iter(self._parameters)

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
            always = self._take_over_checkpointing(cleanup)
            cleanup.enter_context(overridden(self, recomputed=self.recomputed | always))
            runner = functools.partial(self._run_block, cleanup)
            forward = ForwardPass(self._anatomy, self._survey.flow, self._positions, self._device, runner)
            result = forward.run(inputs, objective or no_loss)
        if not self._is_last:
            self._check_stored(forward)
        return result

    def _check_stored(self, forward: ForwardPass) -> None:
        """The survey knows that no other stage reads what it saw stored. Of anything else, nobody knows."""
        for name, tensor in attribute_tensors(self._reached):
            if tensor.grad_fn is not None and name not in self._survey.stored and not forward.tape.slot_of(tensor):
                raise SplitError(f"A layer stores a result in {name}, where no later stage would find it. {UNFORESEEN}")

    def _take_over_checkpointing(self, cleanup: ExitStack) -> frozenset[int]:
        """The layers that the model would checkpoint. Its function cannot serve a split backward pass, so ours does."""
        anatomy = self._anatomy
        # Older models checkpoint in the loop over the layers, and newer ones in each layer.
        in_loop = getattr(anatomy.decoder, "gradient_checkpointing", False)
        if in_loop:
            cleanup.enter_context(overridden(anatomy.decoder, gradient_checkpointing=False))
        if self._module.activation_checkpoint_interval:  # DeepSpeed's own key
            return frozenset(self.layers)
        layers = {number: anatomy.layers[number] for number in self.layers}
        return frozenset(n for n, layer in layers.items() if getattr(layer, "gradient_checkpointing", in_loop))

    def _run_block(self, cleanup: ExitStack, name: str, call: Callable[..., Any], args: tuple, kwargs: Any) -> Any:
        if (number := self._anatomy.layer_numbers.get(name)) is None:
            return call(*args, **kwargs)
        self.enter_unit(number - self.layers.start)
        if number not in self.recomputed:
            return self.run_layer(number, call, *args, **kwargs)
        snapshot = values.Arguments(*args, *kwargs.values()).snapshot()
        layer = _RepeatableLayer(self._anatomy.layers[number], call, snapshot, self._device)
        cleanup.callback(layer.undo_changes)
        return self.run_layer(number, layer, *args, **kwargs)


class _RepeatableLayer:
    """Shows a layer its arguments as they first were, since layers change objects that they share."""

    def __init__(self, layer: Any, call: Callable[..., Any], snapshot: values.Snapshot, device: torch.device) -> None:
        self._layer, self._call, self._snapshot, self._device = layer, call, snapshot, device
        self._has_run = False

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        is_repeat, self._has_run = self._has_run, True
        try:
            if is_repeat:
                self.undo_changes()
            with overridden(self._layer, gradient_checkpointing=False), running_on(self._device):
                return self._call(*args, **kwargs)
        finally:
            if is_repeat:
                self.undo_changes()

    def undo_changes(self) -> None:
        """Also after the pass: a result left in an argument would form a cycle with the graph that keeps it."""
        for container, contents in values.changed_since(self._snapshot):
            values.refill(container, contents)


def _outcome(result: Any) -> Outcome:
    if not isinstance(result, Outcome) and (type(result) is not tuple or len(result) != 2):
        raise ZeroExtError(f"An objective returns the pair (loss, metrics), and this one a {type(result).__name__}.")
    return Outcome(*result)
