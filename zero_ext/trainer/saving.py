"""``Trainer.save_model`` under DeepSpeed."""

from pathlib import Path
from typing import Any

from zero_ext import patching
from zero_ext.config.sizes import parse_bytes
from zero_ext.hf import saving, weights
from zero_ext.safetensors_io import DEFAULT_SHARD_SIZE


def is_streamed(trainer: Any) -> bool:
    return trainer.is_deepspeed_enabled and not weights.unsupported(_source(trainer))


def save_model(trainer: Any, folder: str) -> None:
    def add_files(staging: Path) -> None:
        """The parent writes the tokenizer and the arguments. PEFT's model card builds on the one in ``folder``."""
        with patching.overridden(trainer.model, save_pretrained=lambda *_, **__: None):
            trainer._save(str(staging), state_dict={})
        if hasattr(trainer.model, "create_or_update_model_card"):
            trainer.model.create_or_update_model_card(folder)

    stream = weights.WeightStream(_source(trainer), "Trainer.save_model", alone_if_whole=True)
    if (writes := trainer.args.should_save) or not stream.is_whole:
        saving.save(stream, Path(folder), writes, parse_bytes(DEFAULT_SHARD_SIZE), add_files=add_files)


def _source(trainer: Any) -> Any:
    return trainer.model if trainer.deepspeed is None else trainer.deepspeed
