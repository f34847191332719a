"""What the engine asks of the module that it runs, and what it offers to its budget and its reports."""

from collections.abc import Callable
from typing import Any, Protocol, runtime_checkable

from torch import nn

from zero_ext.budget.planner.layouts import Layouts
from zero_ext.engine_view import OwnPipelineEngine, StockPipelineEngine
from zero_ext.pipe.checkpoint.views import PipelineView
from zero_ext.pipe.loss import Objective
from zero_ext.pipe.runtime.clock import Clock
from zero_ext.pipe.runtime.stage import Stage
from zero_ext.plan.schedules import Placement


@runtime_checkable
class Pipelined(Protocol):
    """A list of layers and a split Transformers model both answer."""

    placement: Placement
    takes_whole_batch: bool  # a micro-batch goes to the first stage whole, and is no pair of inputs and labels
    takes_whole_optimizer: bool  # the user makes it for the whole model, and not for this rank's layers
    may_skip_layers: bool  # so a layer that one pass leaves out may run in the next
    runs_on_stock_executor: bool
    schedule_is_open: bool  # a memory budget may replace the schedule in the settings, which the user did not choose
    layouts: Layouts | None  # how another memory budget would place the layers, if initialize has placed them
    partition_setting: str  # what a user changes to move layers between stages

    @property
    def model(self) -> nn.Module:
        """The user's own, which also has the weights that DeepSpeed is not shown."""

    def build_stages(self) -> list[Stage]:
        """This rank's stages. Each owns its layers and their parameters."""

    def objective(self, given: Objective | None, computes_loss: bool) -> Objective | None:
        """What the stages get for one step. ``given`` is the argument of ``train_batch`` or ``eval_batch``."""

    def call(self, stage_pass: Callable[[Any], Any], inputs: Any) -> Any:
        """Run a stage's forward pass as the module's own, so that the module's hooks see it."""

    def checkpoint_view(self, engine: StockPipelineEngine) -> PipelineView:
        """This rank's tensors, under the names that they have in every layout."""


class SteppingEngine(OwnPipelineEngine, Protocol):
    """zero_ext's ``PipelineEngine``, which its own parts cannot import."""

    clock: Clock
    schedule_name: str
    reduce_mode: str | None

    @property
    def pipelined(self) -> Pipelined: ...

    def set_schedule(self, name: str, reduce: str | None = None) -> None: ...

    def rehearse(self, inputs: Any, labels: Any, objective: Objective | None) -> None: ...
