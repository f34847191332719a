"""Gives the checkpoint methods to an engine that DeepSpeed built. A pipeline engine of ours has them in its class."""

from collections.abc import Callable
from typing import Any

from zero_ext.checkpoint import load, save
from zero_ext.checkpoint.view import ModelView
from zero_ext.patching import patches_of


def attach(engine: Any) -> None:
    def with_view(function: Callable[..., Any]) -> Callable[..., Any]:
        return lambda stock, /, *args, **kwargs: function(ModelView(engine), stock, *args, **kwargs)

    def after_pending_save(stock: Callable[[], None]) -> None:
        with save.pending_save_first(engine):
            stock()

    patches = patches_of(engine)
    for function in (save.save_checkpoint, save.save_16bit_model, load.load_checkpoint):
        patches.wrap(engine, function.__name__, with_view(function))
    for name in ("_commit_decoupled_checkpoint", "destroy"):
        patches.wrap(engine, name, after_pending_save)
