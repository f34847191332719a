"""What a Trainer can do only under the ring schedule, and what it cannot do with stages at all."""

from collections.abc import Iterator
from typing import Any

from zero_ext.errors import ConfigError
from zero_ext.hf.pieces import base_of, within

_ARGUMENTS = {
    "auto_find_batch_size": "Set zero_ext.pipeline.memory_budget instead",
    "bf16_full_eval": "Use bf16=True, which applies to evaluation too",
    "fp16_full_eval": "Use fp16=True, which applies to evaluation too",
    "torch_compile": "Switch it off",
    "parallelism_config": "Leave it out",
}


def need_of_ring(trainer: Any) -> str | None:
    """What keeps the ranks from pooling their batches, so that each must call the model itself."""
    if getattr(trainer.compute_loss, "__func__", None) is not type(trainer)._stock_loss:
        return f"{type(trainer).__name__}'s own compute_loss"
    if within(trainer.model) is not trainer.model:
        return "A module around the Transformers model"
    base = base_of(trainer.model)
    if getattr(getattr(base, "config", None), "is_encoder_decoder", False):
        return "An encoder-decoder"
    if hasattr(base, "get_output_embeddings") and base.get_output_embeddings() is None:
        return "A model with no language-model head"
    best = (trainer.args.metric_for_best_model or "").removeprefix("eval_")
    if best in trainer._metrics_of_ring_alone and trainer.compute_metrics is None:
        return f"metric_for_best_model={best}"
    return next(
        (name for name in ("predict_with_generate", "activation_offloading") if getattr(trainer.args, name, None)), None
    )


def check_trainer(trainer: Any, pools: bool) -> None:
    """Every rank has the same class and arguments, so all of them raise."""
    if problems := list(_problems(trainer, pools)):
        raise ConfigError("\n".join(f"{problem}, or remove pipeline.stages." for problem in problems))


def _problems(trainer: Any, pools: bool) -> Iterator[str]:
    args = trainer.args
    if not trainer.is_deepspeed_enabled:
        yield "A pipeline runs on DeepSpeed, which this Trainer does not use. Pass TrainingArguments(deepspeed=...)"
        return
    if pools and (need := need_of_ring(trainer)):
        yield f'{need} needs "schedule": "ring". Set that in zero_ext.pipeline, leave the schedule out'
    for name, remedy in _ARGUMENTS.items():
        if getattr(args, name, None):
            yield f"{name} does not work in a pipeline. {remedy}"
    if trainer.get_tp_size() > 1:
        yield "A Trainer's pipeline cannot also be tensor-parallel. Leave tensor parallelism out"
    if not args.accelerator_config.even_batches:
        yield "The ranks of a pipeline need equally many batches. Set even_batches=True in accelerator_config"
