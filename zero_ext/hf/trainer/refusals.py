"""What a Trainer cannot do as a pipeline, refused before the first step."""

from collections.abc import Callable, Iterator
from typing import Any

from zero_ext.errors import ConfigError

_NO_STAGES = "or remove pipeline.stages"
_ARGUMENTS = {
    "auto_find_batch_size": "Set zero_ext.pipeline.memory_budget instead",
    "bf16_full_eval": "Use bf16=True, which applies to evaluation too",
    "fp16_full_eval": "Use fp16=True, which applies to evaluation too",
    "torch_compile": "Switch it off",
    "activation_offloading": "Use gradient checkpointing or zero_ext.pipeline.memory_budget instead",
    "predict_with_generate": "Generate from the saved model instead",
    "parallelism_config": "Leave it out",
}


def check_trainer(trainer: Any, stock_loss: Callable[..., Any]) -> None:
    """Every rank has the same class and arguments, so all of them raise."""
    if problems := list(_problems(trainer, stock_loss)):
        raise ConfigError("\n".join(f"{problem}, {_NO_STAGES}." for problem in problems))


def _problems(trainer: Any, stock_loss: Callable[..., Any]) -> Iterator[str]:
    args = trainer.args
    if not trainer.is_deepspeed_enabled:
        yield "A pipeline runs on DeepSpeed, which this Trainer does not use. Pass TrainingArguments(deepspeed=...)"
        return
    if getattr(trainer.compute_loss, "__func__", None) is not stock_loss:
        yield (
            f"{type(trainer).__name__} has its own compute_loss, which a pipeline cannot call: only the last stage has "
            "the model's outputs. Pass compute_loss_func=f(outputs, labels, num_items_in_batch) instead"
        )
    for name, remedy in _ARGUMENTS.items():
        if getattr(args, name, None):
            yield f"{name} does not work in a pipeline. {remedy}"
    if trainer.get_tp_size() > 1:
        yield "A Trainer's pipeline cannot also be tensor-parallel. Leave tensor parallelism out"
    if not args.accelerator_config.even_batches:
        yield "The ranks of a pipeline need equally many batches. Set even_batches=True in accelerator_config"
