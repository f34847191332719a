"""Measures a stage on a real micro-batch, with one layer's activations alive at a time.

Each layer runs its forward and its backward pass on its own. Its outputs then join the stage's graph over a
*bridge* that saves nothing, so that a last backward pass measures what lies before and after the layers.
No gradient reaches a parameter.
"""

import itertools
import random
from collections import Counter
from collections.abc import Callable
from contextlib import AbstractContextManager, ExitStack
from typing import Any

import numpy as np
import torch
from deepspeed.accelerator import get_accelerator
from torch.utils import _pytree as pytree

from zero_ext.budget.offload import is_movable
from zero_ext.budget.planner.costs import Block, StageCost
from zero_ext.budget.tiling import PEAK_OVER_SAVED
from zero_ext.patching import overridden
from zero_ext.pipe.budget.recorder import Recorder
from zero_ext.pipe.loss import LossSum
from zero_ext.pipe.protocol import Pipelined
from zero_ext.pipe.runtime.stage import Stage
from zero_ext.tensors import StorageKey, bytes_by_storage, size_of, tensors_in


class _Bridge(torch.autograd.Function):
    """Gives ``values`` a history that leads to ``sources``, which get zeros for gradients."""

    @staticmethod
    def forward(ctx: Any, on_backward: Callable[[], None], values: list[torch.Tensor], *sources: torch.Tensor) -> Any:
        ctx.on_backward, ctx.kinds = on_backward, [(source.shape, source.dtype, source.device) for source in sources]
        ctx.set_materialize_grads(False)
        return tuple(value.detach() for value in values)

    @staticmethod
    def backward(ctx: Any, *_: Any) -> Any:
        ctx.on_backward()
        return None, None, *(torch.zeros(shape, dtype=dtype, device=device) for shape, dtype, device in ctx.kinds)


def _nothing() -> None:
    return None


def _anchor() -> torch.Tensor:
    return torch.empty(0, requires_grad=True)


def _needing_gradients(value: Any) -> list[torch.Tensor]:
    return list({id(tensor): tensor for tensor in tensors_in(value) if tensor.requires_grad}.values())


def _bridged(value: Any, sources: list[torch.Tensor], on_backward: Callable[[], None] = _nothing) -> Any:
    """Dicts stay the same objects, since layers may leave things in them for each other."""
    old = _needing_gradients(value)
    new = dict(zip(map(id, old), _Bridge.apply(on_backward, old, *sources) if old else (), strict=True))

    def swap(leaf: Any) -> Any:
        if not isinstance(leaf, dict):
            return new.get(id(leaf), leaf)
        for key, item in list(leaf.items()):
            leaf[key] = swap_all(item)
        return leaf

    def swap_all(tree: Any) -> Any:
        return pytree.tree_map(swap, tree, is_leaf=lambda node: isinstance(node, dict))

    try:
        return swap_all(value)
    finally:
        new.clear()  # the two functions refer to each other, and would keep the tensors until a collection


def _root_of(outputs: Any) -> torch.Tensor | None:
    wanted = _needing_gradients(outputs)
    return _Bridge.apply(_nothing, [torch.empty(0)], *wanted)[0] if wanted else None


def _backward(root: torch.Tensor | None, sources: list[torch.Tensor], recorder: Recorder) -> None:
    """A weight's gradient is freed at once, as it would be after being added to the step's."""
    if root is None or not (wanted := [*sources, *recorder.parameters]):
        return
    with ExitStack() as hooks, recorder, torch.autocast(get_accelerator().device_name(), enabled=False):
        for parameter in recorder.parameters:
            hooks.enter_context(parameter.register_hook(_emptied))
        torch.autograd.grad(root, wanted, torch.empty(0), allow_unused=True)


def _emptied(gradient: torch.Tensor | None) -> torch.Tensor | None:
    return gradient if gradient is None or gradient.is_sparse else gradient.new_zeros(()).expand(gradient.shape)


def _gradient_bytes(recorder: Recorder, counted: set[torch.Tensor]) -> int:
    new = [parameter for parameter in recorder.parameters if parameter not in counted]
    counted.update(new)
    return sum(getattr(p, "ds_numel", p.numel()) * p.element_size() for p in new)


def _host_random_state() -> Any:
    return random.getstate(), [np.asarray(part).tobytes() for part in np.random.get_state()]


class StageProbe:
    """Within its ``with`` block it is the stage's ``probe``, and the stage's next forward pass sets ``cost``."""

    def __init__(self, stage: Stage, module: Any, model: Pipelined) -> None:
        self._stage, self._module, self._may_skip_layers = stage, module, model.may_skip_layers
        self._is_last = stage.index == model.placement.stages - 1
        self._outside, self._anchor = Recorder(), _anchor()
        self._layers: dict[int, Block] = {}
        self._inputs: dict[int, tuple[dict[StorageKey, int], set[StorageKey]]] = {}  # each layer's, and which it saved
        self._spared: dict[int, float] = {}  # by tiles, in each layer
        self._counted: set[torch.Tensor] = set()
        self._front: dict[StorageKey, int] = {}  # what was alive when the first layer started
        self._front_block: Block | None = None
        self._back_peak: int | None = None
        self.cost: StageCost | None = None

    def __enter__(self) -> "StageProbe":
        self._stage.probe = self
        return self

    def __exit__(self, *_: object) -> None:
        self._stage.probe = None

    @property
    def has_tiled(self) -> bool:
        return any(self._spared.values())

    def bound_without_tiles(self) -> StageCost:
        """For layers that may be too large to be measured whole."""
        assert self.cost is not None
        front, *layers, back = self.cost.blocks
        spared = (self._spared.get(number, max(self._spared.values(), default=0)) for number in self._stage.layers)
        blocks = (
            block._replace(
                saved=block.saved + more, peak=block.peak + more * PEAK_OVER_SAVED, deferred=block.deferred + more
            )
            for block, more in zip(layers, spared, strict=True)
        )
        return self.cost._replace(blocks=(front, *blocks, back))

    def paused(self) -> AbstractContextManager[None]:
        return self._outside.paused()

    def run_pass(self, forward: Callable[[Any], Any], inputs: Any) -> Any:
        outside, received, sources = self._outside, bytes_by_storage(inputs), _needing_gradients(inputs)
        with overridden(self._module, activation_checkpoint_func=self._run_segment), outside.recording():
            outputs = forward(inputs)
        result = outputs[0] if self._is_last else outputs
        root, sent = _root_of(result.total if isinstance(result, LossSum) else result), bytes_by_storage(result)

        alive = {key: size for key, size in outside.alive().items() if key not in sent or key in outside.saved}
        alive |= {key: size for key, size in received.items() if key in outside.saved}
        forward_seconds, front = outside.seconds, self._front_block or Block()
        deferred, deferred_seconds = outside.deferred_bytes - front.deferred, outside.deferred_seconds
        _backward(root, [self._anchor, *sources], outside)
        if self._back_peak is None:
            self._back_peak = outside.restart_peak()

        is_front = (self._front.keys() | received.keys()).__contains__ if self._layers else ().__contains__
        front_saved = sum(size for key, size in alive.items() if is_front(key))
        back_saved, backward_seconds = sum(alive.values()) - front_saved, outside.seconds - forward_seconds
        weight_seconds = min(deferred_seconds, backward_seconds / 2)
        back = Block(
            forward=forward_seconds - front.forward,
            input_backward=backward_seconds - weight_seconds,
            weight_backward=weight_seconds,
            saved=back_saved,
            peak=max(self._back_peak - front_saved, 0) + sum(received.values()) * (not self._layers),
            deferred=deferred,
            gradients=_gradient_bytes(outside, self._counted),
        )
        layers, shared = self._layer_blocks()
        front = front._replace(saved=front_saved + shared, peak=max(front.peak, outside.peak, front_saved + shared))
        self.cost = StageCost(
            (front, *layers, back), size_of(inputs), 0 if self._is_last else size_of(outputs), bool(sources)
        )
        return outputs

    def _run_segment(self, function: Callable[..., Any], *inputs: Any) -> Any:
        """In place of the function with which the module checkpoints layers by its own settings."""
        number = max(self._layers, default=self._stage.layers.start - 1) + 1
        return self._measured(number, True, function, inputs, {})

    def run_layer(self, number: int, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        return self._measured(number, self._stage.recomputes(number), function, args, kwargs)

    def _measured(self, number: int, always: bool, function: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        outside = self._outside
        if self._front_block is None:
            gradients, self._front = _gradient_bytes(outside, self._counted), outside.alive()
            self._front_block = Block(
                outside.seconds, peak=outside.peak, deferred=outside.deferred_bytes, gradients=gradients
            )
        sources = _needing_gradients((args, kwargs))
        with outside.paused():
            outputs = self._run_alone(number, always, function, args, kwargs)
            outputs = _bridged(outputs, [self._anchor, *sources], self._end_of_back)
        outside.count(outputs)
        outside.restart_peak()
        return outputs

    def _end_of_back(self) -> None:
        peak = self._outside.restart_peak()
        if self._back_peak is None:
            self._back_peak = peak

    def _run_alone(self, number: int, always: bool, function: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        recorder, anchor = Recorder(), _anchor()
        args, values = _bridged((args, list(kwargs.values())), [anchor])
        watched = [*tensors_in((args, values)), *self._module.buffers()]
        before = [tensor._version for tensor in watched], _host_random_state(), list(map(id, self._module.buffers()))
        self._stage.tiling.spared = 0
        with recorder.recording():
            outputs = function(*args, **dict(zip(kwargs, values, strict=True)))
        self._spared[number] = self._stage.tiling.spared
        after = [tensor._version for tensor in watched], _host_random_state(), list(map(id, self._module.buffers()))
        torch.clear_autocast_cache()
        # A second run must find what the first found, and must not update statistics again.
        repeatable = before[::2] == after[::2] and (
            before[1] == after[1] or getattr(self._module, "seed_layers", False)
        )

        given, made = bytes_by_storage((args, values)), bytes_by_storage(outputs)
        saved_output = sum(size for key, size in made.items() if key in recorder.saved and key not in given)
        saved = sum(size for key, size in recorder.alive().items() if key not in made) + saved_output
        # What the layer keeps past autograd, as on a custom function's context, stays even if it is recomputed.
        pinned = sum(size for key, size in recorder.alive().items() if key not in made and key not in recorder.saved)
        random_state = torch.get_rng_state().nbytes * (get_accelerator().device_name() == "cpu")
        first = [tensor for tensor in tensors_in((args, values))[:1] if is_movable(tensor)]
        forward_seconds, deferred = recorder.seconds, recorder.deferred_bytes
        root = _root_of(outputs)
        _backward(root, [anchor], recorder)
        backward_seconds = recorder.seconds - forward_seconds
        weight_seconds = min(recorder.deferred_seconds, backward_seconds * 0.6)
        self._inputs[number] = given, recorder.saved
        self._layers[number] = Block(
            forward=forward_seconds,
            input_backward=backward_seconds - weight_seconds,
            weight_backward=weight_seconds,
            input=pinned + random_state,
            saved=saved,
            saved_output=saved_output,
            peak=recorder.peak,
            deferred=deferred,
            gradients=_gradient_bytes(recorder, self._counted),
            movable=size_of(first) * (not self._module.activation_checkpoint_interval),
            may_keep=not always,
            may_recompute=bool(repeatable and root is not None and not self._module.activation_checkpoint_interval),
        )
        return outputs

    def _layer_blocks(self) -> tuple[list[Block], int]:
        """A block for each of the stage's layers, with its inputs, and the bytes of the inputs that they share."""
        sizes = {key: size for given, _ in self._inputs.values() for key, size in given.items()}
        uses = Counter(itertools.chain.from_iterable(given for given, _ in self._inputs.values()))
        blocks = {}
        for number, block in self._layers.items():
            given, saved = self._inputs[number]
            own = {key: size for key, size in given.items() if uses[key] == 1}
            kept = sum(size for key, size in own.items() if key in saved)
            blocks[number] = block._replace(
                input=block.input + sum(own.values()),
                saved=block.saved + kept,
                saved_input=kept,
                movable=min(block.movable, sum(own.values())),
                peak=block.peak + sum(own.values()),
            )
        # Layers that are alike share their best time, which takes out the work of a first call.
        fastest = {block[3:]: block for block in sorted(blocks.values(), key=lambda block: -sum(block[:3]))}
        # A model that drops layers at random may run next time the one that it left out.
        drops = blocks and self._may_skip_layers
        absent = max(blocks.values(), key=lambda block: block.saved) if drops else Block()
        layers = [fastest[blocks[number][3:]] if number in blocks else absent for number in self._stage.layers]
        return layers, sum(size for key, size in sizes.items() if uses[key] > 1)
