"""A ring's part of a checkpoint. Its first rank stores the outer weights whole, and the optimizers keep the slices."""

from collections.abc import Iterator
from typing import Any

import torch

from zero_ext import quantized
from zero_ext.checkpoint.saved.names import slice_name
from zero_ext.engine_view import StockPipelineEngine
from zero_ext.errors import CheckpointError
from zero_ext.hf.replay.view import SplitModelView
from zero_ext.pipe.checkpoint.views import frozen_names


class RingView(SplitModelView):
    def __init__(self, engine: StockPipelineEngine) -> None:
        super().__init__(engine)
        self._slices = {parameter: part for part, parameter in engine.module.outer.own.values()}

    def state(self) -> dict[str, Any]:
        state = torch.nn.Module.state_dict(self.module, keep_vars=True)  # a wrapper's own may rename or leave out
        for name in [name for name, value in state.items() if getattr(value, "is_meta", False)]:
            del state[name]
        return state

    def stored_state(self) -> dict[str, Any]:
        state, private = self.state(), self.engine.module.layout.private
        outer = {id(weight) for name, weight in self.module.named_parameters() if name not in private}
        elsewhere = {name for name, value in state.items() if id(value) in outer and self.engine.global_rank}
        return quantized.without(state, elsewhere)

    _header_state = stored_state

    def names_of(self, parameter: Any) -> list[str]:
        if (part := self._slices.get(parameter)) is None:
            return super().names_of(parameter)
        return [slice_name(name, part.start, part.stop) for name in super().names_of(part.weight)]

    def copies(self) -> Iterator[tuple[Any, torch.Tensor]]:
        return ((parameter, part.of(part.weight.data)) for parameter, part in self._slices.items())

    def load_as_stock(self, header: dict[str, Any], strict: bool, *args: Any, **kwargs: Any) -> None:
        raise CheckpointError(
            "No rank of a ring holds the whole model, so custom_load_fn and load_module_state_dict cannot load it. "
            "Call load_checkpoint without custom_load_fn, or load the weights before initialize."
        )


class AdapterView(RingView):
    """It leaves out the layers' frozen weights that belong to no adapter. PEFT may save frozen outer ones."""

    def stored_state(self) -> dict[str, Any]:
        state, adapters = super().stored_state(), set(self.module.peft_config)  # type: ignore[arg-type]
        private = frozen_names(state) & self.engine.module.layout.private.keys()
        return quantized.without(state, {name for name in private if adapters.isdisjoint(name.split("."))})
