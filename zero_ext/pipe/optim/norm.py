"""Makes each of DeepSpeed's optimizers clip by the whole model's norm, with every weight counted once.

Some of them reduce across stages once for each parameter group, which hangs or mixes groups up when
stages have different groups. Here each stage finds its own part, and one reduction joins the parts.
"""

import functools
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
import torch.distributed as dist
from deepspeed.moe.utils import is_moe_param
from deepspeed.runtime.utils import is_model_parallel_parameter
from deepspeed.runtime.zero import stage3

from zero_ext.engine_view import OwnPipelineEngine
from zero_ext.patching import overridden


def count_untied_parameters(module: Any) -> None:
    """Stock takes all of a tied module's parameters for copies, though only the named ones are tied."""
    tied = {weight for weight, _ in module.get_tied_weights_and_groups()}
    for parameter in module.tied_modules.parameters():
        parameter.ds_pipe_replicated = getattr(parameter, "ds_pipe_replicated", False) and parameter in tied


def _counts_here(grid: Any, parameter: Any) -> bool:
    if getattr(parameter, "ds_pipe_replicated", False):
        return False
    return is_model_parallel_parameter(parameter) or grid.get_slice_parallel_rank() == 0


def _joined(engine: OwnPipelineEngine, squares: torch.Tensor) -> torch.Tensor:
    squares = squares.to(engine.device, torch.float32)
    if engine.grid.get_model_parallel_world_size() > 1:
        dist.all_reduce(squares, group=engine.grid.get_model_parallel_group())
    return squares.sqrt()


def _model_norm(engine: OwnPipelineEngine) -> torch.Tensor:
    """The norm of the gradients that the parameters themselves hold."""
    gradients: dict[str | None, list[torch.Tensor]] = defaultdict(list)
    for parameter in engine.module.parameters():
        counted = gradients[parameter.group_name if is_moe_param(parameter) else None]
        if parameter.grad is not None and _counts_here(engine.grid, parameter):
            counted.append(parameter.grad.coalesce().values() if parameter.grad.is_sparse else parameter.grad)
    total = torch.zeros((), device=engine.device)
    for experts, counted in gradients.items():
        widest = torch.float64 if any(gradient.dtype is torch.float64 for gradient in counted) else torch.float32
        norms = torch._foreach_norm(counted, 2, dtype=widest) if counted else [torch.zeros_like(total)]
        squares = torch.stack(norms).square().sum().float()
        if experts is not None:
            dist.all_reduce(squares, group=engine.expert_parallel_group[experts])
        total += squares
    return _joined(engine, total)


def clip_unwrapped(engine: OwnPipelineEngine) -> torch.Tensor:
    """For an optimizer that DeepSpeed does not wrap. Stock counts the first stage alone here."""
    engine._global_grad_norm = norm = _model_norm(engine)
    factor = (engine.gradient_clipping() / (norm + 1e-6)).clamp_(max=1.0)
    if gradients := [parameter.grad for parameter in engine.module.parameters() if parameter.grad is not None]:
        torch._foreach_mul_(gradients, factor)
    return norm


def _across_stages(engine: OwnPipelineEngine, stage_norms: Callable[[], Any], as_list: bool) -> Any:
    """ZeRO's norm of this stage, turned into the model's. It writes -1 for a norm that is not finite."""
    with overridden(engine.optimizer, _model_parallel_all_reduce=lambda tensor, op: None):
        norms = stage_norms()
    parts = torch.stack([norm.to(engine.device, torch.float32).reshape(()) for norm in (norms if as_list else [norms])])
    norm = _joined(engine, torch.where(parts < 0, torch.inf, parts).square().sum())
    norm = norm.nan_to_num(-1.0, -1.0).to((norms[0] if as_list else norms).device)
    return [norm] if as_list else norm


def _share_overflow(engine: OwnPipelineEngine) -> None:
    """Under fp16 autocast each rank's scaler looks at its own gradients only, and only one has ever scaled."""
    engine.torch_autocast_z0_gradscaler.scale(torch.zeros((), device=engine.device))
    poison = _model_norm(engine) * 0  # NaN if any stage overflowed
    for parameter in engine.module.parameters():
        if parameter.requires_grad:
            parameter.grad = (torch.zeros_like(parameter) if parameter.grad is None else parameter.grad).add_(poison)
            break


@contextmanager
def whole_model_norm(engine: OwnPipelineEngine, factor: float) -> Iterator[None]:
    """To be held around the optimizer step. ZeRO multiplies its gradients by ``factor`` first."""
    optimizer = engine.optimizer
    with ExitStack() as stack:
        if engine.zero_optimization() and not engine.using_bf16_optimizer and (factor != 1 or engine.fp16_enabled()):
            stack.enter_context(overridden(optimizer, step=functools.partial(_step, optimizer, optimizer.step, factor)))
        if engine.zero_optimization_partition_weights():
            # ZeRO-3 counts every parameter on model-parallel rank 0, and those that pass this test elsewhere.
            counts = functools.partial(_counts_here, engine.grid)
            stack.enter_context(overridden(stage3, is_model_parallel_parameter=counts))
            joined = functools.partial(_across_stages, engine, optimizer._get_norm_groups, True)
            stack.enter_context(overridden(optimizer, model_parallel_rank=1, _get_norm_groups=joined))
        elif hasattr(optimizer, "scaled_global_norm"):
            joined = functools.partial(_across_stages, engine, optimizer.scaled_global_norm, False)
            stack.enter_context(overridden(optimizer, scaled_global_norm=joined))
        elif hasattr(optimizer, "loss_scale_config"):
            stack.enter_context(_fp16_norm(engine))
        elif engine.torch_autocast_z0_gradscaler:
            _share_overflow(engine)
        elif engine.measures_gradient_norm and not (engine.gradient_clipping() or engine.using_bf16_optimizer):
            engine._global_grad_norm = _model_norm(engine)
        yield


def _step(optimizer: Any, stock: Callable[..., Any], factor: float, *arguments: Any) -> Any:
    """ZeRO divides by its loss scale anyway. Left alone, it would take the scale that it has just raised."""
    with overridden(optimizer, custom_loss_scaler=True, external_loss_scale=optimizer.loss_scale / factor):
        return stock(*arguments)


@contextmanager
def _fp16_norm(engine: OwnPipelineEngine) -> Iterator[None]:
    optimizer, norm = engine.optimizer, _model_norm(engine).item()
    stock, scale = optimizer.unscale_and_clip_grads, optimizer.loss_scale_config.cur_scale

    def unscale_and_clip(*arguments: Any, **options: Any) -> Any:
        optimizer._global_grad_norm = norm / scale
        # The optimizer may have just raised its scale for the next step; these gradients carry the old one.
        with overridden(optimizer.loss_scale_config, cur_scale=scale):
            return stock(*arguments[:-1], norm, **options)

    with overridden(optimizer, mpu=None, unscale_and_clip_grads=unscale_and_clip):
        yield
