"""DeepSpeed's pipeline engine, opened up for another executor."""

import functools
import types
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

import deepspeed
import torch
import torch.distributed as dist
from deepspeed.moe.layer import MoE
from deepspeed.runtime.activation_checkpointing import checkpointing
from deepspeed.runtime.engine import DeepSpeedEngine
from deepspeed.runtime.pipe.engine import PipelineEngine
from deepspeed.runtime.torch_autocast import autocast_if_enabled
from deepspeed.utils import groups

from zero_ext import compat
from zero_ext.comm import accelerator_device
from zero_ext.patching import overridden
from zero_ext.pipe.checkpoint.methods import CheckpointMethods
from zero_ext.pipe.interleaving import show_stage
from zero_ext.pipe.optim import gradients, norm, sharding

_ENGINE = "deepspeed.runtime.pipe.engine:PipelineEngine."
_HOOKS = ("_exec_schedule", "_exec_reduce_grads", "_exec_optimizer_step", "_aggregate_total_loss", "_backward_prologue")
NEEDED = (
    *(_ENGINE + name for name in (*_HOOKS, "_backward_epilogue", "clip_fp32_gradients")),
    "deepspeed.runtime.pipe.module:PipelineModule._precompute_checkpointable_values",
    "deepspeed.runtime.base_optimizer:ZeROOptimizer.clear_backward_seen_flag",
    "deepspeed.runtime.zero.stage_1_and_2:DeepSpeedZeroOptimizer._model_parallel_all_reduce",
    "deepspeed.runtime.fp16.loss_scaler:LossScaleConfig",
)
# Without these, ZeRO loses the gradients of parameters that the step's last backward pass does not reach.
NEEDED_FOR_ZERO = {
    2: ("deepspeed.runtime.zero.stage_1_and_2:DeepSpeedZeroOptimizer._publish_unpublished_offload_grads",),
    3: ("deepspeed.runtime.zero.stage3:DeepSpeedZeroOptimizer_Stage3._fill_missing_grad_partitions",),
}

HAS_DUALPIPEV = compat.has("deepspeed.runtime.pipe.dualpipev:DualPipeVEngine")
StockDualPipeVEngine: Any = deepspeed.runtime.pipe.dualpipev.DualPipeVEngine if HAS_DUALPIPEV else PipelineEngine


def engines_built_by(factory: Callable[..., Any]) -> AbstractContextManager[None]:
    """Within the block, ``deepspeed.initialize`` calls ``factory`` for a pipeline module."""
    return overridden(deepspeed, PipelineEngine=factory, DualPipeVEngine=factory)


def meet_as_stock_would(module: Any) -> list[int]:
    """Wait for the model's other ranks, in the collective that a stock engine starts with, and return them."""
    group = module.mpu().get_model_parallel_group()
    dist.all_reduce(torch.zeros(2, dtype=torch.int64, device=accelerator_device()), group=group)
    return dist.get_process_group_ranks(group)


def survey_experts(module: Any) -> tuple[list[int], bool]:
    """The expert-parallel sizes in the whole model, and whether some stage lacks one of them."""
    present = torch.zeros(dist.get_world_size() + 1, dtype=torch.int64)
    present[[min(layer.ep_size, len(present) - 1) for layer in module.modules() if isinstance(layer, MoE)]] = 1
    present, group = present.to(accelerator_device()), module.mpu().get_model_parallel_group()
    dist.all_reduce(present, group=group)
    holders = {size: count for size, count in enumerate(present.tolist()) if count}
    return list(holders), any(count < group.size() for count in holders.values())


def create_expert_groups(module: Any, sizes: list[int], config: Any) -> None:
    """All ranks must take part in making a group, but in stock only those that hold an expert do."""
    groups.mpu = module.mpu()
    for size in sizes:
        groups._create_expert_and_data_parallel(
            size, use_data_before_expert_parallel_=config.use_data_before_expert_parallel_
        )


class _PastTheRefusal(DeepSpeedEngine):
    """Runs between the base constructor and the pipeline's, whose next question is its refusal of ZeRO-2 and 3."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)

        def answer_once() -> int:
            del self.zero_optimization_stage
            return 0

        self.zero_optimization_stage = answer_once


class OpenEngine(CheckpointMethods, _PastTheRefusal):
    """Keeps stock's ``train_batch``, with its timers, log and monitor, around a subclass's :meth:`run_step`."""

    data_iterator: Any

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        # By name, since DualPipeVEngine's constructor refuses setups that only its own executor cannot run.
        PipelineEngine.__init__(self, *args, **kwargs)
        norm.count_untied_parameters(self.module)
        if self.zero_optimization_partition_weights():
            sharding.declare_tied_uses(self.module)
        sharded = self.zero_optimization_partition_gradients()
        self._gradients = gradients.ShardedGradients() if sharded else gradients.WholeGradients()
        self._timing = bool(self.wall_clock_breakdown())

    def run_step(self) -> None:
        """Run the micro-batches, call :meth:`take_step` and set ``agg_train_loss``."""

    def _exec_schedule(self, pipe_schedule: Any) -> None:
        self.run_step()

    def _train_schedule(self) -> None:
        return None

    def _aggregate_total_loss(self) -> torch.Tensor:
        return self.agg_train_loss

    def clip_fp32_gradients(self) -> None:
        norm.clip_unwrapped(self)

    def stage_scope(self) -> AbstractContextManager[None]:
        """To be held around a whole step."""
        if self.module.activation_checkpoint_interval > 0:
            self.module._precompute_checkpointable_values()
        if self.zero_optimization_partition_weights():
            return sharding.one_trace_for_the_step(self)
        return nullcontext()

    def call_module(self, index: int, inputs: Any, checkpoint: Callable[[], Any]) -> Any:
        """The forward pass of this rank's ``index``-th stage.

        It leaves out ``DeepSpeedEngine.forward``, whose hooks on the outputs would repeat the work of
        ``scaled_loss`` and ``backward_pass``.
        """
        module = self.module
        show_stage(module, index)
        if not module.activation_checkpoint_interval:
            with autocast_if_enabled(self):
                return module(inputs)
        with overridden(module, activation_checkpoint_func=checkpoint()), autocast_if_enabled(self):
            return module(inputs)

    def scaled_loss(self, loss: torch.Tensor) -> torch.Tensor:
        return gradients.scaled_loss(self, loss)

    def module_backward(self, index: int) -> AbstractContextManager[None]:
        show_stage(self.module, index)
        return self._gradients.backward_pass(self)

    def timed(self, timer: str) -> AbstractContextManager[None]:
        return _timed(self.timers(timer)) if self._timing else nullcontext()

    def take_step(self) -> None:
        self._gradients.reduce(self)
        with norm.whole_model_norm(self):
            self._exec_optimizer_step()

    def forget_step(self, training: bool) -> None:
        """After a failure: drop the partial gradients, and stop the timers that would refuse to start again."""
        if training:
            self._gradients.drop(self)
        for timer in self.timers.get_timers().values():
            if timer.started_:
                timer.stop()

    def end_evaluation(self, loss: Any) -> None:
        checkpointing.reset()
        if self.global_rank == 0 and self.monitor.enabled and isinstance(loss, torch.Tensor):
            self.summary_events = [("Train/Samples/eval_loss", loss.mean().item(), self.global_samples)]
            self.monitor.write_events(self.summary_events)

    def destroy(self) -> None:
        """Also breaks the engine's references to itself, so that ``del`` frees it without the collector."""
        super().destroy()
        for name, value in list(vars(self).items()):
            if isinstance(value, types.FunctionType) and any(_holds(cell, self) for cell in value.__closure__ or ()):
                delattr(self, name)
        for name in ("module_forward_pre_hook", "module_forward_post_hook"):  # older releases leave these
            if hook := vars(self).get(name):
                hook.remove()
        if timer := vars(self).get("batch_timer"):
            timer.logging = None
        optimizer = vars(self).get("optimizer")
        if checker := getattr(optimizer, "overflow_checker", None):
            checker.deepspeed = optimizer.deepspeed = None  # type: ignore[union-attr]
        if hasattr(optimizer, "unregister_grad_acc_post_hooks"):
            optimizer.unregister_grad_acc_post_hooks()  # type: ignore[union-attr]
        self.data_iterator = self.batch_fn = None


class OpenDualPipeVEngine(OpenEngine, StockDualPipeVEngine):
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        # The constructor's trial transfers take the last rank for the last stage. Afterwards it is rank 0.
        with overridden(self, is_last_stage=functools.partial(PipelineEngine.is_last_stage, self)):
            self._active_phase = None
            super().__init__(*args, **kwargs)


def _holds(cell: Any, engine: Any) -> bool:
    return cell.cell_contents is engine


@contextmanager
def _timed(timer: Any) -> Iterator[None]:
    timer.start()
    try:
        yield
    finally:
        timer.stop()
