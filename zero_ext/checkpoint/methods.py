"""The engine's checkpoint methods. A pipeline engine inherits them, and any other gets them on the instance."""

from types import MethodType
from typing import Any

import torch.distributed as dist

from zero_ext.checkpoint import load, save
from zero_ext.checkpoint.view import ModelView

_ON_THE_INSTANCE = ("save_checkpoint", "load_checkpoint", "save_16bit_model", "_commit_decoupled_checkpoint", "destroy")


class Checkpointing:
    """Put it before DeepSpeed's engine among a class's bases, or use :func:`attach`."""

    def _model_view(self) -> ModelView:
        raise NotImplementedError

    def save_checkpoint(
        self: Any,
        save_dir: Any,
        tag: Any = None,
        client_state: dict[str, Any] | None = None,
        save_latest: bool = True,
        exclude_frozen_parameters: bool = False,
    ) -> Any:
        """DeepSpeed's, but a failure on one rank raises on all, and ``latest`` moves only when all have finished."""
        arguments = save_dir, tag, client_state, save_latest, exclude_frozen_parameters
        return save.save_checkpoint(_view(self), _stock(self, "save_checkpoint"), *arguments)

    def load_checkpoint(
        self: Any,
        load_dir: Any,
        tag: Any = None,
        load_module_strict: bool = True,
        load_optimizer_states: bool = True,
        load_lr_scheduler_states: bool = True,
        load_module_only: bool = False,
        custom_load_fn: Any = None,
    ) -> Any:
        """DeepSpeed's, for a checkpoint of any layout. What cannot be matched is refused before anything changes."""
        save.finish_pending_save(self)
        options = load.LoadOptions(
            load_module_strict, load_optimizer_states, load_lr_scheduler_states, load_module_only, custom_load_fn
        )
        return load.load_checkpoint(_view(self), _stock(self, "load_checkpoint"), load_dir, tag, options)

    def save_16bit_model(
        self: Any, save_dir: Any, save_filename: str = "pytorch_model.bin", exclude_frozen_parameters: bool = False
    ) -> bool:
        save.finish_pending_save(self)
        stock, arguments = _stock(self, "save_16bit_model"), (save_dir, save_filename, exclude_frozen_parameters)
        gathers = self.zero_optimization_partition_weights() and self.zero_gather_16bit_weights_on_model_save()
        if not (gathers or _view(self).is_pipeline):
            return stock(*arguments)  # it involves no other rank, and scripts call it on rank 0 alone
        writes = save.Writes(self, f"Saving the model in {save_dir}", "No file has been changed.")
        with writes.intercepted():
            saved = stock(*arguments)
        writes.publish()
        return saved

    def _commit_decoupled_checkpoint(self: Any) -> None:
        save.finish_pending_save(self)
        _stock(self, "_commit_decoupled_checkpoint")()

    def destroy(self: Any) -> None:
        try:
            if dist.is_initialized():
                save.finish_pending_save(self)
        finally:
            for name in _ON_THE_INSTANCE:  # each is a cycle through the engine
                vars(self).pop(name, None)
            _stock(self, "destroy")()


def attach(engine: Any) -> None:
    """For an engine that DeepSpeed built. Its class, and every other engine, stay as they are."""
    for name in _ON_THE_INSTANCE:
        vars(engine)[name] = MethodType(getattr(Checkpointing, name), engine)


def _view(engine: Any) -> ModelView:
    return engine._model_view() if isinstance(engine, Checkpointing) else ModelView(engine)


def _stock(engine: Any, name: str) -> Any:
    if isinstance(engine, Checkpointing):
        return getattr(super(Checkpointing, engine), name)
    return MethodType(getattr(type(engine), name), engine)
