"""A stage of a split model: its part of the forward pass, its recomputed layers, and the loss."""

import functools
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, nullcontext
from typing import Any

import torch
import torch.nn.functional as F
from torch.utils import _pytree as pytree

from zero_ext.errors import ZeroExtError
from zero_ext.hf.split import values
from zero_ext.hf.split.absent import UNFORESEEN, running_on
from zero_ext.hf.split.anatomy import SplitError, attribute_tensors
from zero_ext.hf.split.forward import Batch, ForwardPass, ModelCall
from zero_ext.hf.split.ownership import Ownership
from zero_ext.patching import overridden
from zero_ext.pipe.chunked_loss import ChunkedHead
from zero_ext.pipe.loss import IGNORED, LossSum
from zero_ext.pipe.runtime.stage import Stage, Unit


class ModelStage(Stage):
    """``module`` is the ``SplitModel``, whose ``compute_loss`` may be set at any time."""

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

    def forward(self, inputs: Any) -> Any:
        if self._is_last:
            return self._run(inputs, functools.partial(self._outputs_and_loss, wanted=False))[1]
        message = self._run(inputs, self._module.compute_loss or _call_for_mean)
        if self.index == 0 and not any(parameter.requires_grad for parameter in self._parameters):
            # Transformers marks the embeddings as needing a gradient, for the sake of its own checkpoints.
            return pytree.tree_map_only(torch.Tensor, torch.Tensor.detach, message)
        return message

    def forward_with_loss(self, inputs: Any, labels: Any, keep_outputs: bool) -> tuple[Any, Any]:
        with self.head.deferred() if self.head and not keep_outputs else nullcontext():
            loss, logits = self._run(inputs, functools.partial(self._outputs_and_loss, wanted=True))
        return loss, logits if keep_outputs else None

    def _outputs_and_loss(self, model: Any, batch: Batch, wanted: bool) -> tuple[Any, Any]:
        if self._module.compute_loss is not None:
            outputs: list[Any] = []
            with model.register_forward_hook(lambda module, args, output: outputs.append(output)):
                loss = self._module.compute_loss(model, batch)
            return loss, _logits(outputs.pop()) if outputs else None
        if not wanted:
            return None, _logits(_call_for_mean(model, batch))
        count = self._count_targets(batch)
        output = _call_for_mean(model, batch)
        total = output["loss"].float() * count if count else _nothing_of(output)  # the mean of no targets is NaN
        return LossSum(total, count), _logits(output)

    def _count_targets(self, batch: Batch) -> int:
        if batch.get("labels") is None:
            raise ZeroExtError(
                f"The batch has no labels, only {', '.join(batch)}. Add labels, such as a copy of input_ids with "
                f"{IGNORED} where no loss is wanted, or call eval_batch with compute_loss=False."
            )
        if (targets := batch.get("shift_labels")) is None:
            targets = batch["labels"][..., 1:] if self._survey.shifts_labels else batch["labels"]
        return int((targets != batch.get("ignore_index", IGNORED)).sum())

    def _run(self, inputs: Any, call: ModelCall) -> Any:
        if not isinstance(inputs, Mapping):
            raise ZeroExtError(
                "A split model takes batches that are dicts, as collators make them, "
                f"and this one is a {type(inputs).__name__}."
            )
        if self._module.loss_fn is not None:
            raise ZeroExtError("A split model has no loss_fn. Set its compute_loss to a function of (model, batch).")
        with ExitStack() as cleanup:
            always = self._take_over_checkpointing(cleanup)
            cleanup.enter_context(overridden(self, recomputed=self.recomputed | always))
            runner = functools.partial(self._run_block, cleanup)
            forward = ForwardPass(self._anatomy, self._survey.flow, self._positions, self._device, runner)
            result = forward.run(inputs, call)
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


def _call_for_mean(model: Any, batch: Batch) -> Any:
    """The engine divides by the step's number of targets, so the model must not."""
    return model(**{key: value for key, value in batch.items() if key != "num_items_in_batch"})


def _logits(output: Any) -> Any:
    return output.get("logits") if isinstance(output, Mapping) else None


def _nothing_of(output: Any) -> torch.Tensor:
    """A zero in the graph, so that the backward pass of a micro-batch with no targets is like any other."""
    rows = output["logits"].flatten(0, -2)
    return F.cross_entropy(rows, torch.full(rows.shape[:1], IGNORED, device=rows.device), reduction="sum").float()
