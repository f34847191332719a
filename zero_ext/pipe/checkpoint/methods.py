"""What a pipeline engine adds to the checkpoint methods of ``zero_ext.checkpoint``."""

import functools
import os
from typing import Any

from deepspeed.runtime.pipe.engine import PipelineEngine

from zero_ext.checkpoint import load, save
from zero_ext.checkpoint.saved.files import header_name
from zero_ext.checkpoint.weights import WeightsLoad
from zero_ext.patching import overridden
from zero_ext.pipe.checkpoint import whole_model
from zero_ext.pipe.checkpoint.views import PipelineView


class CheckpointMethods(PipelineEngine):
    _curr_ckpt_path: str | None = None  # the tag's folder, during a save or a load

    def _view(self) -> PipelineView:
        return self.pipelined.checkpoint_view(self)

    def _configure_checkpointing(self) -> None:
        super()._configure_checkpointing()
        save.finish_at_exit(self.checkpoint_engine)

    @functools.wraps(PipelineEngine.save_checkpoint)
    def save_checkpoint(self, *args: Any, **kwargs: Any) -> Any:
        try:
            return save.save_checkpoint(self._view(), super().save_checkpoint, *args, **kwargs)
        finally:
            self._curr_ckpt_path = None

    @functools.wraps(PipelineEngine.load_checkpoint)
    def load_checkpoint(self, *args: Any, **kwargs: Any) -> Any:
        try:
            return load.load_checkpoint(self._view(), super().load_checkpoint, *args, **kwargs)
        finally:
            self._curr_ckpt_path = None

    @functools.wraps(PipelineEngine.save_16bit_model)
    def save_16bit_model(self, *args: Any, **kwargs: Any) -> bool:
        return save.save_16bit_model(self._view(), super().save_16bit_model, *args, **kwargs)

    def _take_model_step(self, *args: Any, **kwargs: Any) -> None:
        """DeepSpeed commits the decoupled writer in ``step``, which a pipeline never calls."""
        with save.pending_save_first(self):
            super()._take_model_step(*args, **kwargs)

    def destroy(self) -> None:
        with save.pending_save_first(self):
            super().destroy()

    def _save_checkpoint(self, save_dir: Any, tag: str, *args: Any, **kwargs: Any) -> None:
        writer, header = self.checkpoint_engine, self._get_ckpt_name(save_dir, tag)
        stock, copies = writer.save, self._view().copies_header

        def save_with_copy(state_dict: Any, path: str) -> None:
            stock(state_dict, path)
            if copies and path == header:
                stock(state_dict, os.path.join(save_dir, tag, header_name(self.grid.get_model_parallel_rank())))

        with overridden(writer, save=save_with_copy):
            save.holding_errors(super()._save_checkpoint, save_dir, tag, *args, **kwargs)

    def _save_moe_checkpoint(self, *args: Any, **kwargs: Any) -> None:
        save.holding_errors(super()._save_moe_checkpoint, *args, **kwargs)

    def _save_zero_checkpoint(self, *args: Any, **kwargs: Any) -> None:
        save.holding_errors(super()._save_zero_checkpoint, *args, **kwargs)

    def _copy_recovery_script(self, save_path: Any) -> None:
        """``zero_to_fp32.py`` cannot read a pipeline's checkpoint. ``zero-ext export`` does."""

    def module_state_dict(self, exclude_frozen_parameters: bool = False) -> Any:
        """Within ``save_checkpoint``, what the header holds of this stage. Otherwise all stages, on rank 0."""
        if self._curr_ckpt_path is None:
            return whole_model.state_on_rank_0(self._view(), exclude_frozen_parameters)
        return self._view().store(self._curr_ckpt_path, exclude_frozen_parameters)

    def _zero3_consolidated_16bit_state_dict(self, exclude_frozen_parameters: bool = False) -> Any:
        return whole_model.state_on_rank_0(self._view(), exclude_frozen_parameters)

    def load_module_state_dict(self, checkpoint: Any, strict: bool = True, *args: Any, **kwargs: Any) -> None:
        """``load_checkpoint`` passes on the weights that it has matched by name, unless the user's code loads them."""
        if isinstance(weights := kwargs.get("custom_load_fn"), WeightsLoad):
            return weights.apply()
        self._view().load_as_stock(checkpoint, strict, *args, **kwargs)
