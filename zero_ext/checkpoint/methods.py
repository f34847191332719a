"""Gives the checkpoint methods to an engine that DeepSpeed built. A pipeline engine of ours has them in its class."""

from collections.abc import Callable
from typing import Any

from zero_ext.checkpoint import load, save
from zero_ext.checkpoint.save import ranks
from zero_ext.checkpoint.view import ModelView
from zero_ext.engine_view import Engine
from zero_ext.patching import patches_of


def attach(engine: Engine) -> None:
    def with_view(function: Callable[..., Any]) -> Callable[..., Any]:
        return lambda stock, /, *args, **kwargs: function(ModelView(engine), stock, *args, **kwargs)

    def after_pending_save(stock: Callable[[], None]) -> None:
        with save.pending_save_first(engine):
            stock()

    ranks()  # connects while all ranks are here, so that one can later find that it is alone
    save.finish_at_exit(engine.checkpoint_engine)
    patches = patches_of(engine)
    for function in (save.save_checkpoint, save.save_16bit_model, load.load_checkpoint):
        patches.wrap(engine, function.__name__, with_view(function))
    for name in ("_save_checkpoint", "_save_moe_checkpoint", "_save_zero_checkpoint"):
        patches.wrap(engine, name, save.holding_errors)
    for name in ("_commit_decoupled_checkpoint", "destroy"):
        patches.wrap(engine, name, after_pending_save)
