"""A pipeline's gradients between the backward passes and the optimizer step, for each of DeepSpeed's optimizers.

Every function takes the engine as an argument and none keeps it, so that it can be freed without the collector.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
import torch.distributed as dist
from deepspeed.runtime.base_optimizer import ZeROOptimizer


def scaled_loss(engine: Any, loss: torch.Tensor) -> torch.Tensor:
    optimizer = engine.optimizer
    loss = loss.to(torch.promote_types(loss.dtype, torch.float32)) / engine.micro_batches
    if isinstance(optimizer, ZeROOptimizer):
        return optimizer.scale_if_loss(loss)
    if engine.torch_autocast_z0_gradscaler:
        return engine.torch_autocast_z0_gradscaler.scale(loss)
    # These optimizers divide the gradients by their scale, but stock's pipeline never multiplies by it.
    if getattr(optimizer, "custom_loss_scaler", False):
        return loss * optimizer.external_loss_scale
    return loss * optimizer.loss_scale_config.cur_scale if hasattr(optimizer, "loss_scale_config") else loss


@contextmanager
def backward_pass(engine: Any) -> Iterator[None]:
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


def tied_across_ranks(engine: Any) -> list[tuple[Any, Any]]:
    pairs = engine.module.get_tied_weights_and_groups()
    return [(weight, group) for weight, group in pairs if group.size() > 1 and weight.requires_grad]


class WholeGradients:
    """ZeRO-0 and ZeRO-1: gradients add up on each rank, and are reduced once at the end of the step."""

    def backward_pass(self, engine: Any) -> Any:
        return backward_pass(engine)

    def reduce(self, engine: Any) -> None:
        tied = tied_across_ranks(engine)
        everything = engine.is_data_parallel or engine.zero_optimization()
        # DeepSpeed 0.18's bf16 optimizer cannot take the norm of no gradients, as on a frozen stage.
        has_none = engine.using_bf16_optimizer and not any(map(any, engine.optimizer.fp32_groups_has_gradients))
        if everything or has_none:
            # A rank that did not use a parameter must still join the reductions of those that did.
            self._give_missing(engine, engine.module.parameters())
        elif tied:
            self._give_missing(engine, (weight for weight, _ in tied))
        for weight, group in tied:
            if (gradient := gradient_of(engine, weight)).is_sparse:
                gradient = weight.grad = gradient.to_dense()
            dist.all_reduce(gradient, group=group)
        if engine.is_data_parallel or (everything and not engine.using_bf16_optimizer):
            engine._exec_reduce_grads()

    def _give_missing(self, engine: Any, parameters: Any) -> None:
        idle = _without_gradient(engine)
        if missing := [parameter for parameter in parameters if parameter in idle]:
            with backward_pass(engine):
                for parameter in missing:
                    parameter.grad = torch.zeros_like(parameter)

    def drop(self, engine: Any) -> None:
        engine.zero_grad()
        if isinstance(optimizer := engine.optimizer, ZeROOptimizer):
            optimizer.zero_grad()
            optimizer._backward_active_depth = 0
            if hasattr(optimizer, "_release_ipg_buffers"):
                optimizer._release_ipg_buffers()


def gradient_of(engine: Any, parameter: Any) -> Any:
    if engine.using_bf16_optimizer:
        return getattr(parameter, "_hp_grad", None)
    accumulated = getattr(parameter, "grad_accum", None)
    return parameter.grad if accumulated is None else accumulated


def _without_gradient(engine: Any) -> set[Any]:
    if not engine.using_bf16_optimizer:
        return {p for p in engine.module.parameters() if p.requires_grad and gradient_of(engine, p) is None}
    # Its buffers always exist, but it leaves out of the norm those that it has not yet added to.
    groups = zip(engine.optimizer.bf16_groups, engine.optimizer.fp32_groups_has_gradients, strict=True)
    return {parameter for group, flags in groups for parameter, used in zip(group, flags, strict=True) if not used}


class ShardedGradients(WholeGradients):
    """ZeRO-2 and ZeRO-3: every backward pass ends in a reduction, and leaves only a shard behind.

    A weight that is tied across stages is sharded differently on each. So its gradient is kept from
    ZeRO, summed over those stages at the end of the step, and handed to ZeRO in one last backward pass.
    """

    def __init__(self) -> None:
        self._tied_sums: dict[Any, torch.Tensor] = {}

    @contextmanager
    def backward_pass(self, engine: Any) -> Iterator[None]:
        tied = [weight for weight, _ in tied_across_ranks(engine)]
        with self._reducing(engine):
            for weight in tied:
                weight.ds_grad_is_ready = False
            yield
            for weight in tied:
                if weight.grad is not None:
                    self._tied_sum(engine, weight).add_(weight.grad)
                    weight.grad = None

    @contextmanager
    def _reducing(self, engine: Any) -> Iterator[None]:
        with backward_pass(engine):
            if hasattr(engine.optimizer, "setup_buckets"):  # its hooks do this, but a pass may reach no parameter
                engine.optimizer.setup_buckets()
            yield
            engine.allreduce_gradients()

    def _tied_sum(self, engine: Any, weight: Any) -> torch.Tensor:
        if weight not in self._tied_sums:
            shape = getattr(weight, "ds_shape", weight.shape)
            self._tied_sums[weight] = torch.zeros(shape, dtype=engine.get_data_types()[1], device=engine.device)
        return self._tied_sums[weight]

    def reduce(self, engine: Any) -> None:
        if engine.zero_optimization_partition_weights():
            # A tied weight may be half fetched. The optimizer step would do this next in any case.
            engine.optimizer._partition_all_parameters()
        engine._force_grad_boundary = True
        with self._reducing(engine):
            for weight, group in tied_across_ranks(engine):
                dist.all_reduce(self._tied_sum(engine, weight), group=group)
                weight.ds_grad_is_ready = True
                if hasattr(weight, "ds_id"):  # autograd checks a gradient's shape against the whole weight
                    weight.all_gather()
                torch.autograd.backward(weight, self._tied_sums.pop(weight).to(weight.dtype))
        engine._force_grad_boundary = False

    def drop(self, engine: Any) -> None:
        self._tied_sums.clear()
        optimizer = engine.optimizer
        if engine.zero_optimization_partition_weights():
            optimizer.zero_grad()
            engine.optimizer._partition_all_parameters()
        else:
            super().drop(engine)
            optimizer.micro_step_id = -1
            optimizer._release_preflattened_grad_buffers()
            for table in (optimizer.averaged_gradients, optimizer.all_grad_tensors):
                table.update(dict.fromkeys(table))
            for kind in ("accumulated", "partition_only", "unpublished"):
                setattr(optimizer, f"_offload_{kind}_param_ids", set())
        if engine.zero_cpu_offload():
            optimizer.reset_cpu_buffers()
