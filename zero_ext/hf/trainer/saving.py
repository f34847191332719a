"""``Trainer.save_model`` under DeepSpeed."""

from typing import Any

from zero_ext import patching
from zero_ext.config import parse_bytes
from zero_ext.errors import ConfigError
from zero_ext.hf import loading, saving, weights
from zero_ext.safetensors_io import DEFAULT_SHARD_SIZE


def is_streamed(trainer: Any) -> bool:
    return trainer.is_deepspeed_enabled and not weights.unsupported(_source(trainer))


def save_model(trainer: Any, folder: str) -> None:
    if trainer.deepspeed is None and loading.is_deferred(trainer.model):
        raise ConfigError("save_model has nothing to save: the model's weights are read when training starts.")

    def save_model_card(folder: str, **_: Any) -> None:
        if trainer.args.should_save and hasattr(trainer.model, "create_or_update_model_card"):
            trainer.model.create_or_update_model_card(folder)

    # The parent writes the tokenizer and the arguments. The weights come last, as they mark the folder complete.
    with patching.overridden(trainer.model, save_pretrained=save_model_card):
        trainer._save(folder, state_dict={})
    stream = weights.WeightStream(_source(trainer), alone_if_whole=True)  # below ZeRO-3, rank 0 may save alone
    if trainer.args.should_save or not stream.is_whole:
        saving.save(stream, folder, trainer.args.should_save, parse_bytes(DEFAULT_SHARD_SIZE))


def _source(trainer: Any) -> Any:
    return trainer.model if trainer.deepspeed is None else trainer.deepspeed
