"""A pipeline's gradients between the backward passes and the optimizer step, for each of DeepSpeed's optimizers."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

import torch
import torch.distributed as dist
from deepspeed.runtime.base_optimizer import ZeROOptimizer

from zero_ext.engine_view import StockPipelineEngine


@contextmanager
def backward_pass(engine: StockPipelineEngine) -> Iterator[None]:
    """DeepSpeed's bookkeeping around any number of autograd calls."""
    if isinstance(engine.optimizer, ZeROOptimizer):
        engine.optimizer.clear_backward_seen_flag()
    engine._running_engine_backward = True
    try:
        engine._backward_prologue()
        yield
        engine._backward_epilogue()
    finally:
        engine._running_engine_backward = False
    if engine.using_bf16_optimizer:  # it has added them to its own buffers
        engine.zero_grad()


def tied_across_ranks(engine: StockPipelineEngine) -> list[tuple[Any, Any]]:
    pairs = engine.module.get_tied_weights_and_groups()
    return [(weight, group) for weight, group in pairs if group.size() > 1 and weight.requires_grad]


class WholeGradients:
    """One step under ZeRO-0 or ZeRO-1: gradients add up on each rank, and are reduced once at the end."""

    def __init__(self, engine: StockPipelineEngine) -> None:
        self._engine, self.is_sharded = engine, engine.zero_optimization_partition_gradients()
        self._keeps_books = (
            isinstance(engine.optimizer, ZeROOptimizer) or engine.wall_clock_breakdown() or engine.memory_breakdown()
        )

    @property
    def is_broken(self) -> bool:
        """Whether one of a pass's collectives raised, after which the replicas are out of step."""
        return False

    def whole_step(self) -> AbstractContextManager[None]:
        return nullcontext()

    def around_pass(self, action: Any, stage: Any, graph: Any) -> AbstractContextManager[None]:
        return nullcontext()

    def backward(self, run: Callable[[float], None], scale: float) -> None:
        with backward_pass(self._engine) if self._keeps_books else nullcontext():
            run(scale)

    def scaled(self, loss: torch.Tensor) -> torch.Tensor:
        engine, optimizer = self._engine, self._engine.optimizer
        loss = loss.float() if loss.element_size() < 4 else loss  # scaled, it may not fit in 16 bits
        if isinstance(optimizer, ZeROOptimizer):
            return optimizer.scale_if_loss(loss)
        if engine.torch_autocast_z0_gradscaler:
            return engine.torch_autocast_z0_gradscaler.scale(loss)
        # These optimizers divide the gradients by their scale, but stock's pipeline never multiplies by it.
        if getattr(optimizer, "custom_loss_scaler", False):
            return loss * optimizer.external_loss_scale
        return loss * optimizer.loss_scale_config.cur_scale if hasattr(optimizer, "loss_scale_config") else loss

    def around_update(self) -> AbstractContextManager[None]:
        return nullcontext()

    def check(self) -> None:
        """Raise if the gradients are not fit for an update."""

    def finish(self, factor: float) -> float:
        """Reduce the gradients and multiply them by ``factor``. Returns what is left of that for the optimizer."""
        engine = self._engine
        if factor != 1:
            gradients = [gradient_of(engine, parameter) for parameter in engine.module.parameters()]
            if present := [gradient for gradient in gradients if gradient is not None]:
                torch._foreach_mul_(present, factor)
        tied = tied_across_ranks(engine)
        everything = engine.is_data_parallel or engine.zero_optimization()
        # DeepSpeed 0.18's bf16 optimizer cannot take the norm of no gradients, as on a frozen stage.
        has_none = engine.using_bf16_optimizer and not any(map(any, engine.optimizer.fp32_groups_has_gradients))
        if everything or has_none:
            # A rank that did not use a parameter must still join the reductions of those that did.
            self._give_missing(engine.module.parameters())
        elif tied:
            self._give_missing((weight for weight, _ in tied))
        for weight, group in tied:
            if (gradient := gradient_of(engine, weight)).is_sparse:
                gradient = weight.grad = gradient.to_dense()
            dist.all_reduce(gradient, group=group)
        if engine.is_data_parallel or (everything and not engine.using_bf16_optimizer):
            engine._exec_reduce_grads()
        return 1.0

    def _give_missing(self, parameters: Any) -> None:
        engine = self._engine
        idle = _without_gradient(engine)
        if missing := [parameter for parameter in parameters if parameter in idle]:
            with backward_pass(engine):
                for parameter in missing:
                    parameter.grad = torch.zeros_like(parameter)

    def drop(self) -> None:
        engine = self._engine
        engine.zero_grad()
        if isinstance(optimizer := engine.optimizer, ZeROOptimizer):
            optimizer.zero_grad()
            optimizer._backward_active_depth = 0
            if hasattr(optimizer, "_release_ipg_buffers"):
                optimizer._release_ipg_buffers()


def gradient_of(engine: StockPipelineEngine, parameter: Any) -> Any:
    if engine.using_bf16_optimizer:
        return getattr(parameter, "_hp_grad", None)
    accumulated = getattr(parameter, "grad_accum", None)
    return parameter.grad if accumulated is None else accumulated


def _without_gradient(engine: StockPipelineEngine) -> set[Any]:
    if not engine.using_bf16_optimizer:
        return {p for p in engine.module.parameters() if p.requires_grad and gradient_of(engine, p) is None}
    # Its buffers always exist, but it leaves out of the norm those that it has not yet added to.
    groups = zip(engine.optimizer.bf16_groups, engine.optimizer.fp32_groups_has_gradients, strict=True)
    return {parameter for group, flags in groups for parameter, used in zip(group, flags, strict=True) if not used}
