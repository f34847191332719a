"""What DeepSpeed's engine gets in place of a Transformers model, whichever way that is split."""

from typing import Any

from zero_ext.hf.replay import own_saving
from zero_ext.pipe.module import PipelineModule
from zero_ext.plan.schedules import Placement


class HeldPart(PipelineModule):
    """This rank's part of ``model``. Other ranks' parameters and buffers are on the meta device there."""

    takes_whole_batch = takes_whole_optimizer = may_skip_layers = True
    runs_on_stock_executor = False
    partition_setting = "zero_ext.pipeline.partition"

    def __init__(self, model: Any, placement: Placement, layers: int) -> None:
        self._model, self.placement = (model,), placement
        super().__init__(layers=[None] * layers, num_stages=placement.ranks)
        own_saving.guard(model, self)

    @property
    def model(self) -> Any:
        return self._model[0]  # in a tuple, or torch would register all of it

    def train(self, mode: bool = True) -> "HeldPart":
        self.training = mode
        self.model.train(mode)
        return self

    def _precompute_checkpointable_values(self) -> None:
        """DeepSpeed has no list of layers to go through. Each stage chooses which of its own to recompute."""
