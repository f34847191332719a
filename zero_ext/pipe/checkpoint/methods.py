"""What a pipeline engine adds to the checkpoint methods of ``zero_ext.checkpoint``."""

import functools
import os
from typing import Any

import deepspeed
import torch
from deepspeed.runtime.engine import DeepSpeedEngine
from deepspeed.runtime.pipe.engine import PipelineEngine

from zero_ext.checkpoint import load, save
from zero_ext.checkpoint.saved import records
from zero_ext.checkpoint.saved.files import header_name
from zero_ext.checkpoint.view import overriding_method
from zero_ext.patching import overridden
from zero_ext.pipe.checkpoint import whole_model
from zero_ext.pipe.checkpoint.views import LayersView, host_copy, without_frozen


class CheckpointMethods(PipelineEngine):
    _curr_ckpt_path: Any
    _saving_whole_model = False

    @functools.wraps(PipelineEngine.save_checkpoint)
    def save_checkpoint(self, *args: Any, **kwargs: Any) -> Any:
        return save.save_checkpoint(self.pipelined.checkpoint_view(self), super().save_checkpoint, *args, **kwargs)

    @functools.wraps(PipelineEngine.load_checkpoint)
    def load_checkpoint(self, *args: Any, **kwargs: Any) -> Any:
        return load.load_checkpoint(self.pipelined.checkpoint_view(self), super().load_checkpoint, *args, **kwargs)

    @functools.wraps(PipelineEngine.save_16bit_model)
    def save_16bit_model(self, *args: Any, **kwargs: Any) -> bool:
        with overridden(self, _saving_whole_model=True):
            return save.save_16bit_model(
                self.pipelined.checkpoint_view(self), super().save_16bit_model, *args, **kwargs
            )

    def _take_model_step(self, *args: Any, **kwargs: Any) -> None:
        """DeepSpeed commits the decoupled writer in ``step``, which a pipeline never calls."""
        with save.pending_save_first(self):
            super()._take_model_step(*args, **kwargs)

    def destroy(self) -> None:
        with save.pending_save_first(self):
            super().destroy()

    def _save_checkpoint(self, save_dir: Any, tag: str, *args: Any, **kwargs: Any) -> None:
        writer, header = self.checkpoint_engine, self._get_ckpt_name(save_dir, tag)
        stock = writer.save

        def save_with_copy(state_dict: Any, path: str) -> None:
            stock(state_dict, path)
            if path == header:
                stock(state_dict, os.path.join(save_dir, tag, header_name(self.grid.get_model_parallel_rank())))

        # Stock runs a pipeline only without ZeRO-3, and then looks for a header that names no replica.
        copies = self.zero_optimization_partition_weights() and self.grid.data_parallel_id == 0
        with overridden(
            writer,
            save=save_with_copy if copies and isinstance(self.pipelined.checkpoint_view(self), LayersView) else stock,
        ):
            try:
                super()._save_checkpoint(save_dir, tag, *args, **kwargs)
            finally:
                self._curr_ckpt_path = None

    def _copy_recovery_script(self, save_path: Any) -> None:
        """``zero_to_fp32.py`` cannot read a pipeline's checkpoint. ``zero-ext export`` does."""

    def module_state_dict(self, exclude_frozen_parameters: bool = False) -> Any:
        """What DeepSpeed's save methods store. For ``save_checkpoint``, a list of layers goes to layer files."""
        view = self.pipelined.checkpoint_view(self)
        if self._saving_whole_model:
            return whole_model.state_on_rank_0(view, exclude_frozen_parameters)
        if not isinstance(view, LayersView):
            state = without_frozen(self.module.state_dict(keep_vars=True), exclude_frozen_parameters)
            state.update({name: value.detach() for name, value in state.items() if torch.is_tensor(value)})
            return state
        if self._curr_ckpt_path is None:
            return super().module_state_dict(exclude_frozen_parameters)  # it says that only a save may call it
        layers = view.numbered_layers
        if not self.zero_optimization_partition_weights() or overriding_method(self.module, "save_state_dict"):
            layers = view.layers_behind_functions()
            # The other writers may exist on the first replica alone.
            by_torch = type(self.checkpoint_engine).__name__ == "TorchCheckpointEngine"
            parallel = self.module.checkpoint_parallel_write_pipeline and by_torch
            with self._whole_stage(None), overridden(self.module, checkpoint_parallel_write_pipeline=parallel):
                super().module_state_dict(exclude_frozen_parameters)
        for number, layer in layers.items():
            state = without_frozen(layer.state_dict(keep_vars=True), exclude_frozen_parameters)
            if self.grid.data_parallel_id == 0 or self.zero_optimization_partition_weights():
                state.update({name: host_copy(value) for name, value in state.items()})
            if self.grid.data_parallel_id == 0:
                self.checkpoint_engine.save(state, view.layer_path(self._curr_ckpt_path, number))
        return None

    def _zero3_consolidated_16bit_state_dict(self, exclude_frozen_parameters: bool = False) -> Any:
        return whole_model.state_on_rank_0(self.pipelined.checkpoint_view(self), exclude_frozen_parameters)

    def load_module_state_dict(self, checkpoint: Any, strict: bool = True, *args: Any, **kwargs: Any) -> None:
        """Reached only where the weights cannot go by name, as when a subclass has a loader of its own."""
        view = self.pipelined.checkpoint_view(self)
        if not isinstance(view, LayersView):
            return DeepSpeedEngine.load_module_state_dict(self, checkpoint, strict, *args, **kwargs)
        with self._whole_stage(0):
            super().load_module_state_dict(checkpoint, strict, *args, **kwargs)
            for number, layer in view.layers_behind_functions().items():
                if os.path.exists(path := view.layer_path(self._curr_ckpt_path, number)):
                    layer.load_state_dict(torch.load(path, "cpu", weights_only=False), strict=strict)
            if weights := checkpoint.get(records.STAGE_INDEX, {}).get("weights"):
                view.module.load_state_dict(weights, strict=False)

    def _whole_stage(self, modifier_rank: int | None) -> Any:
        sharded = self.zero_optimization_partition_weights()
        return deepspeed.zero.GatheredParameters(list(self.module.parameters()), modifier_rank, enabled=sharded)
