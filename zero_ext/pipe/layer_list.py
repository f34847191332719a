"""Any of DeepSpeed's pipeline modules, or a subclass of one, as the engine sees it."""

from collections.abc import Callable
from typing import Any

import deepspeed

from zero_ext.budget.planner.layouts import Layouts
from zero_ext.engine_view import StockPipelineEngine
from zero_ext.errors import ZeroExtError
from zero_ext.patching import overridden
from zero_ext.pipe.checkpoint.views import LayersView
from zero_ext.pipe.loss import Objective
from zero_ext.pipe.module import PipelineModule, is_v_shaped, stages_per_rank
from zero_ext.pipe.protocol import Pipelined
from zero_ext.pipe.runtime.stage import CustomForwardStage, LayerStage, Stage
from zero_ext.plan.schedules import Placement


def pipelined(module: Any) -> Pipelined:
    return module if isinstance(module, Pipelined) else LayerList(module)


class LayerList:
    takes_whole_batch = takes_whole_optimizer = may_skip_layers = schedule_is_open = False
    runs_on_stock_executor = True
    layouts: Layouts | None = None
    partition_setting = "partition_method"

    def __init__(self, module: Any) -> None:
        self.model = self._module = module
        self.placement = Placement(module.num_pipeline_stages(), stages_per_rank(module), is_v_shaped(module))

    def build_stages(self) -> list[Stage]:
        module = self._module
        module.is_driven = True
        is_plain = type(module).forward in (deepspeed.PipelineModule.forward, PipelineModule.forward)
        kind = LayerStage if is_plain and "forward" not in vars(module) else CustomForwardStage
        return [kind(module, *place) for place in enumerate(self.placement.stages_of(module.stage_id))]

    def objective(self, given: Objective | None, computes_loss: bool) -> None:
        if given is not None:
            raise ZeroExtError("objective is for a split Transformers model. Give a list of layers a loss_fn instead.")

    def call(self, stage_pass: Callable[[Any], Any], inputs: Any) -> Any:
        with overridden(self._module, forward=stage_pass):
            return self._module(inputs)

    def checkpoint_view(self, engine: StockPipelineEngine) -> LayersView:
        return LayersView(engine)
