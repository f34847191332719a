"""A stage: consecutive layers on one rank, with their loss and their policy for saved tensors."""

import abc
import functools
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, nullcontext
from typing import Any, Protocol

import torch
from deepspeed.runtime import utils

from zero_ext.budget.offload import Offload
from zero_ext.budget.recompute import checkpoint_function, recompute
from zero_ext.budget.tiling import Tiling
from zero_ext.errors import ConfigError
from zero_ext.patching import overridden
from zero_ext.pipe.loss import Objective, Outcome
from zero_ext.pipe.module import show_stage

Unit = list[torch.nn.Parameter]


class Probe(Protocol):
    """Measures a stage, and for that runs its forward pass and each of its layers."""

    def run_pass(self, forward: Callable[[Any], Any], inputs: Any) -> Any: ...

    def run_layer(self, number: int, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any: ...

    def paused(self) -> AbstractContextManager[None]: ...


class Stage(abc.ABC):
    model: torch.nn.Module  # whose code it runs

    def __init__(self, index: int, layers: range) -> None:
        self.index, self.layers, self.name = index, layers, f"Stage {index}"
        self.recomputed: frozenset[int] = frozenset()  # may change between two forward passes
        self.checkpointed: frozenset[int] = frozenset()  # recomputed too, by the model's own settings
        self.tiling, self.is_tiled = Tiling(), False  # as may this, and the next
        self.offload: Offload | None = None  # takes the inputs of the recomputed layers
        self.probe: Probe | None = None
        self.before_unit: Callable[[int], None] = lambda position: None  # ZeRO gathers weights here
        self.enter_loss: Callable[[], None] = lambda: None  # lets an error name the loss as its place

    def forward(self, inputs: Any, objective: Objective | None = None) -> Any:
        """What the next stage receives or, on the last stage, the model's outputs."""
        raise NotImplementedError

    def forward_with_loss(self, inputs: Any, objective: Objective | None, labels: Any, keep_outputs: bool) -> Outcome:
        """On the last stage. Unless the outputs are to be kept, they need never be whole."""
        raise NotImplementedError

    @abc.abstractmethod
    def parameters(self) -> Iterable[torch.nn.Parameter]:
        """Every parameter that this stage computes with."""

    def run_layer(self, number: int, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """Every kind of stage calls its layers through this. ``number`` counts through the whole model."""
        if self.is_tiled and isinstance(layer := self.layer(number), torch.nn.Module):
            function = self.tiling.around(layer, function)
        if self.probe is not None:
            return self.probe.run_layer(number, function, *args, **kwargs)
        if not self.recomputes(number):
            return function(*args, **kwargs)
        with nullcontext() if self.offload is None else self.offload.around_layer():
            return recompute(function, *args, **kwargs)

    def layer(self, number: int) -> Any:
        raise NotImplementedError

    def recomputes(self, number: int) -> bool:
        return number in self.recomputed or number in self.checkpointed

    def end_step(self) -> None:  # noqa: B027
        """Forget what was kept for the step's passes, whether or not they all ran."""

    def enter_unit(self, position: int) -> None:
        with nullcontext() if self.probe is None else self.probe.paused():  # a plan counts gathered weights apart
            self.before_unit(position)

    def units(self) -> list[Unit]:
        """Groups of parameters that ZeRO gathers and reduces together, in the order of their use.

        A forward pass calls ``enter_unit(position)`` before each, outside any checkpoint. It may skip
        units, but not go back. Parameters in no unit, or in several, stay whole through the pass.
        """
        return []


class LayerStage(Stage):
    """A run of a ``PipelineModule``'s layers. ``position`` counts this rank's stages."""

    def __init__(self, module: Any, position: int, index: int) -> None:
        show_stage(module, position)
        super().__init__(index, range(module._local_start, module._local_stop))
        self.model, self._module, self._position = module, module, position
        self._functions: list[Any] = module.forward_funcs  # the list itself, which compile() changes
        self._has_loss = self.layers.stop == len(module._layer_specs)
        self._interval: int | None = None
        self._segments: list[tuple[range, bool]] = []

    def parameters(self) -> Iterator[torch.nn.Parameter]:
        return iter(dict.fromkeys(_parameters_of(self._functions) + self._loss_parameters()))

    def layer(self, number: int) -> Any:
        return self._functions[number - self.layers.start]

    def units(self) -> list[Unit]:
        in_loss = set(self._loss_parameters())
        units = [_parameters_of(self._functions[span.start : span.stop]) for span, _ in self._current_segments()]
        return [[parameter for parameter in unit if parameter not in in_loss] for unit in units]

    def forward(self, inputs: Any, objective: Objective | None = None) -> Any:
        return self._run(inputs, None)

    def forward_with_loss(self, inputs: Any, objective: Objective | None, labels: Any, keep_outputs: bool) -> Outcome:
        loss_fn = self._module.loss_fn
        may_fuse = not keep_outputs and self._functions and hasattr(loss_fn, "fuse")
        if may_fuse and (head_and_loss := loss_fn.fuse(self._functions[-1])) is not None:
            return Outcome(self._run(inputs, lambda hidden: head_and_loss(hidden, labels)))
        outputs = self.forward(inputs)
        self.enter_loss()
        return Outcome(loss_fn(outputs, labels) if loss_fn else outputs, outputs=outputs if keep_outputs else None)

    def _loss_parameters(self) -> Unit:
        return _parameters_of([self._module.loss_fn]) if self._has_loss else []

    def _current_segments(self) -> list[tuple[range, bool]]:
        """Runs of layers, each with whether the module's own settings checkpoint it."""
        module = self._module
        if (interval := module.activation_checkpoint_interval) != self._interval:
            self._interval, total, length = interval, len(self._functions), interval or 1
            spans = [range(start, min(start + length, total)) for start in range(0, total, length)]
            self._segments = [
                (span, interval > 0 and module._is_checkpointable(self._functions[span.start : span.stop]))
                for span in spans
            ]
        return self._segments

    def _run(self, value: Any, fused_head: Callable[[Any], Any] | None) -> Any:
        """``fused_head`` runs in place of the last layer. It holds no logits, so it needs no checkpoint."""
        module, segments = self._module, self._current_segments()
        module.micro_offset += 1
        seed = module.base_seed * (module.micro_offset + 1) if module.seed_layers else None
        stop = len(self._functions) - (fused_head is not None)
        for position, (span, checkpointed) in enumerate(segments):
            self.enter_unit(position)
            if span.stop > stop:
                span = range(span.start, stop)
            if self._interval and isinstance(value, tuple):  # as DeepSpeed hands a tuple to a checkpoint
                value = value[0] if len(value) == 1 else value
            if span and checkpointed:
                value = checkpoint_function(module)(functools.partial(self._run_layers, span, seed), value)
                continue
            for offset in span:
                value = self.run_layer(self.layers[offset], self._run_one, offset, seed, value)
        if fused_head is None:
            return value
        self._announce(stop, seed)
        self.enter_loss()
        return fused_head(value)

    def _run_layers(self, span: Iterable[int], seed: int | None, value: Any) -> Any:
        for offset in span:
            value = self._run_one(offset, seed, value)
        return value

    def _run_one(self, offset: int, seed: int | None, value: Any) -> Any:
        self._announce(offset, seed)
        return self._functions[offset](value)

    def _announce(self, offset: int, seed: int | None) -> None:
        number = self._module.curr_layer = self.layers.start + offset
        if seed is not None:
            (self._module.seed_fn or utils.set_random_seed)(seed + number)


class CustomForwardStage(LayerStage):
    """For a module with a ``forward`` of its own, which expects to see one stage's layers at a time."""

    def __init__(self, module: Any, position: int, index: int) -> None:
        super().__init__(module, position, index)
        self._forward = module.forward

    def units(self) -> list[Unit]:
        return []

    def forward(self, inputs: Any, objective: Objective | None = None) -> Any:
        module = self._module
        if self.recomputed:
            raise ConfigError(
                f"{type(module).__name__} overrides forward, so zero_ext cannot choose layers to recompute."
            )
        module._precompute_checkpointable_values()
        show_stage(module, self._position)
        checkpoint = checkpoint_function(module)

        def on_this_stage(layers: Callable[..., Any], *arguments: Any) -> Any:
            def shown(*values: Any) -> Any:
                show_stage(module, self._position)  # a recomputation reads the layers late
                return layers(*values)

            return checkpoint(shown, *arguments)

        with overridden(module, activation_checkpoint_func=on_this_stage):
            return self._forward(inputs)

    def forward_with_loss(self, inputs: Any, objective: Objective | None, labels: Any, keep_outputs: bool) -> Outcome:
        return super().forward_with_loss(inputs, objective, labels, keep_outputs=True)  # which rules out a fused head


def _parameters_of(functions: Iterable[Any]) -> Unit:
    """With those of a tied layer's ``forward_fn``, and those that a layer has registered as external."""
    modules = []
    for function in functions:
        function = getattr(function, "__wrapped__", function)
        owners = [*getattr(function, "args", ())[:1]] if isinstance(function, functools.partial) else []
        owners += [function, getattr(function, "__self__", None)]
        modules += [part for owner in owners if isinstance(owner, torch.nn.Module) for part in owner.modules()]
    own = [parameter for module in modules for parameter in module.parameters(recurse=False)]
    external = [parameter for module in modules for parameter in getattr(module, "_external_params", {}).values()]
    return list(dict.fromkeys(own + external))
