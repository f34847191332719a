"""DeepSpeed's pipeline checkpoints under ZeRO-3, and across placements of the layers."""

import functools
import inspect
import os
import shutil
from collections.abc import Callable
from contextlib import nullcontext
from typing import Any

import deepspeed
import torch
import torch.distributed as dist
from deepspeed.runtime.pipe.engine import PipelineEngine
from deepspeed.runtime.pipe.module import PipelineModule

from zero_ext import compat
from zero_ext.errors import ZeroExtError
from zero_ext.patching import overridden
from zero_ext.pipe.checkpoint import relocation
from zero_ext.pipe.checkpoint.saved_state import INDEX_KEY
from zero_ext.pipe.interleaving import show_stage, stages_per_rank
from zero_ext.pipe.optim import sharding


class CheckpointMethods(PipelineEngine):
    _layers_moved = False

    def save_checkpoint(
        self, save_dir: Any, tag: Any = None, client_state: Any = None, *args: Any, **kwargs: Any
    ) -> Any:
        state = {**relocation.parameter_index(self), **(client_state or {})}
        return super().save_checkpoint(save_dir, tag, state, *args, **kwargs)

    def _save_checkpoint(self, save_dir: Any, tag: str, *args: Any, **kwargs: Any) -> None:
        super()._save_checkpoint(save_dir, tag, *args, **kwargs)
        written = self._get_ckpt_name(save_dir, tag)
        if self.zero_optimization_partition_weights() and self.grid.data_parallel_id == 0 and os.path.exists(written):
            # Stock runs a pipeline only without ZeRO-3, and then looks for this name.
            name = f"mp_rank_{self.grid.get_model_parallel_rank():02d}_model_states.pt"
            shutil.copyfile(written, os.path.join(save_dir, tag, name))

    def module_state_dict(self, exclude_frozen_parameters: bool = False) -> Any:
        if not self.zero_optimization_partition_weights() or self._curr_ckpt_path is None:
            return super().module_state_dict(exclude_frozen_parameters)
        arguments = self._curr_ckpt_path, self.checkpoint_engine, exclude_frozen_parameters
        return _layer_by_layer(self.module, lambda: PipelineModule.save_state_dict(self.module, *arguments), None)

    def load_checkpoint(self, *args: Any, **kwargs: Any) -> Any:
        call = inspect.signature(super().load_checkpoint).bind(*args, **kwargs)
        call.apply_defaults()
        with_state = call.arguments["load_optimizer_states"] and not call.arguments["load_module_only"]
        if with_state and self.optimizer is not None and not self.zero_optimization():
            self._check_expert_state_loads()
        self._layers_moved = False
        guard: Any = nullcontext()
        if self.optimizer is not None:
            load = functools.partial(self._load_optimizer, self.optimizer.load_state_dict, with_state)
            guard = overridden(self.optimizer, load_state_dict=load)
        with guard:
            path, client_state = super().load_checkpoint(*args, **kwargs)
        if path is not None:
            client_state.pop(INDEX_KEY, None)
            if not (with_state or self.zero_optimization()) and hasattr(self.optimizer, "refresh_fp32_params"):
                self.optimizer.refresh_fp32_params()  # or the next step would bring the old weights back
        return path, client_state

    def _check_expert_state_loads(self) -> None:
        """DeepSpeed 0.18 looks for an MoE model's fp32 optimizer state in the wrong file."""
        if compat.installed().release >= (0, 19) or self.fp16_enabled() or self.bfloat16_enabled():
            return
        experts = torch.tensor(int(self.has_moe_layers), device=self.device)
        dist.all_reduce(experts, dist.ReduceOp.MAX, self.grid.get_model_parallel_group())
        if experts.item():
            raise ZeroExtError(
                f"DeepSpeed {deepspeed.__version__} lacks a way to load an MoE model's fp32 optimizer state without "
                "ZeRO. Install 0.19.9 or later, or pass load_optimizer_states=False."
            )

    def _load_optimizer(self, stock: Callable[..., None], with_state: bool, *args: Any, **kwargs: Any) -> None:
        # Without ZeRO, stock gives its bf16 optimizer one rank's state where it expects a list of all.
        if self._layers_moved or (self.using_bf16_optimizer and args and isinstance(args[0], dict)):
            relocation.load_by_name(self, self._curr_ckpt_path, with_state)
        else:
            stock(*args, **kwargs)

    def load_module_state_dict(self, checkpoint: Any, strict: bool = True, *args: Any, **kwargs: Any) -> None:
        moved = torch.tensor(int(relocation.holds_other_layers(self, checkpoint)), device=self.device)
        dist.all_reduce(moved, dist.ReduceOp.MAX, self.grid.get_model_parallel_group())
        self._layers_moved = bool(moved.item())
        if not self.zero_optimization_partition_weights():
            return super().load_module_state_dict(checkpoint, strict, *args, **kwargs)
        arguments = self._curr_ckpt_path, self.checkpoint_engine, strict
        with overridden(self.module, _synchronize_tied_weights=lambda: None):
            _layer_by_layer(self.module, lambda: PipelineModule.load_state_dir(self.module, *arguments), 0)
        sharding.synchronize_tied_shards(self.module)


def _layer_by_layer(module: Any, action: Callable[[], None], modifier_rank: int | None) -> None:
    """Run ``action`` with the module showing one layer at a time, whole."""
    for index in range(stages_per_rank(module)):
        show_stage(module, index)
        for number, layer in enumerate(module.forward_funcs, module._local_start):
            if isinstance(layer, torch.nn.Module):
                gathered = deepspeed.zero.GatheredParameters(list(layer.parameters()), modifier_rank=modifier_rank)
                with gathered, overridden(module, forward_funcs=[layer], _local_start=number):
                    action()
