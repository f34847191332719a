"""A split model's part of a checkpoint."""

import functools
from typing import Any

from zero_ext import quantized
from zero_ext.checkpoint.saved.checkpoint import SavedCheckpoint
from zero_ext.checkpoint.saved.names import PLACEHOLDER
from zero_ext.engine_view import StockPipelineEngine
from zero_ext.pipe.checkpoint.views import PipelineView


class SplitModelView(PipelineView):
    """A model that was cut into stages. Each stage is stored as a whole model is, under the user's own names."""

    def __init__(self, engine: StockPipelineEngine) -> None:
        super().__init__(engine)
        self.module = engine.module.model

    def state(self) -> dict[str, Any]:
        state = self._header_state()
        for name in [name for name in state if name.startswith(PLACEHOLDER)]:
            del state[name]
        return state

    def _header_state(self) -> dict[str, Any]:
        state = super()._header_state()
        state.update(quantized.state_of(self.module))
        return state

    @functools.cached_property
    def _whole_model(self) -> set[str]:
        return set(self.module.state_dict(keep_vars=True))

    def belongs_elsewhere(self, saved_name: str) -> bool:
        return saved_name in self._whole_model or quantized.weight_name(saved_name) in self._whole_model

    def can_be_unnamed_source(self, checkpoint: SavedCheckpoint) -> bool:
        return self.engine.mp_world_size == 1 and super().can_be_unnamed_source(checkpoint)
