"""What DeepSpeed's engine gets in place of the model: this rank's layers, and its slices of the outer weights."""

from collections.abc import Callable
from typing import Any, NamedTuple

import transformers
from torch import nn

from zero_ext import quantized
from zero_ext.errors import ZeroExtError
from zero_ext.hf.replay.held import HeldPart
from zero_ext.hf.ring.core import RingCore
from zero_ext.hf.ring.outer import OuterWeights, Slice
from zero_ext.hf.ring.serving import OwnLayer
from zero_ext.hf.ring.stacks import Stack
from zero_ext.hf.ring.view import RingView
from zero_ext.pipe.runtime.stage import Stage
from zero_ext.plan.schedules import Placement


class Layout(NamedTuple):
    ranks: int
    stacks: list[Stack]
    owners: tuple[int, ...]  # of each layer
    private: dict[str, int]  # the layer of each parameter and buffer that is not outer
    remembered: dict[int, list[str]]  # by layer, the attributes that travel with a request
    slices: list[Slice]


class RingModule(HeldPart):
    """Its tensors have the names that they have in the user's model. A slice's name ends in its range."""

    engine_class, layouts, schedule_is_open = RingCore, None, False

    def __init__(self, model: Any, layout: Layout) -> None:
        self.layout = layout
        super().__init__(model, Placement(layout.ranks), len(layout.owners))

    def build_stages(self) -> list[Stage]:
        """Each of this rank's layers, and after them the slices."""
        layout, stages = self.layout, list[Stage]()
        private = [(layout.private.get(name), weight) for name, weight in self.model.named_parameters()]
        homes = [module for module in self.model.modules() if isinstance(module, transformers.PreTrainedModel)]
        for stack in layout.stacks:
            home = next(home for home in reversed(homes) if stack.caller in set(home.modules()))
            for number, layer in zip(stack.numbers, stack.layers, strict=True):
                if layout.owners[number] == self.stage_id:
                    stages.append(OwnLayer(number, layer, [w for owner, w in private if owner == number], home))
        return [*stages, _Slices(len(layout.owners), [parameter for _, parameter in self.outer.own.values()])]

    def objective(self, given: Any, computes_loss: bool) -> None:
        raise ZeroExtError(
            "Under the ring schedule, call the engine as you call a model, and then engine.backward and engine.step. "
            "For train_batch and eval_batch, set zero_ext.pipeline.schedule to another one, such as 1f1b."
        )

    def call(self, stage_pass: Callable[[Any], Any], inputs: Any) -> Any:
        return stage_pass(inputs)

    def checkpoint_view(self, engine: Any) -> RingView:
        return RingView(engine)

    def _partition_layers(self, method: str = "") -> None:
        self._local_start = self._local_stop = 0

    def _index_tied_modules(self) -> dict[str, Any]:
        return {}

    def _build(self) -> None:
        """On bare modules, so that nothing of DeepSpeed's hooks the user's, or sees other ranks' weights."""
        self.outer = OuterWeights(self.layout.slices, self.stage_id, self._grid.get_pipe_parallel_group())
        held = {part.own_name: parameter for part, parameter in self.outer.own.values()}
        for name, weight in self.model.named_parameters():
            if name in self.layout.private and not (weight.is_meta or quantized.is_packed(weight)):
                held[name] = weight
        for name, weight in held.items():
            path, _, key = name.rpartition(".")
            self._bare(path)._parameters[key] = weight
            weight.ds_pipe_replicated = False  # type: ignore[attr-defined]
        for path, module in self.model.named_modules():
            if module._buffers and not any(buffer.is_meta for buffer in module.buffers(recurse=False)):
                bare = self._bare(path)  # one dict for both, since a cast replaces the buffers
                bare._buffers, bare._non_persistent_buffers_set = module._buffers, module._non_persistent_buffers_set

    def _bare(self, path: str) -> nn.Module:
        module: Any = self
        for name in path.split(".") if path else ():
            module = module._modules.setdefault(name, nn.Module())
        return module


class _Slices(Stage):
    """No pass runs on it. ZeRO gathers and reduces it as it does a layer."""

    def __init__(self, index: int, slices: list[nn.Parameter]) -> None:
        super().__init__(index, range(0))
        self._slices = slices

    def parameters(self) -> list[nn.Parameter]:
        return self._slices
