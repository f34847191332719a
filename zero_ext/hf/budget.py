"""What the memory budget cannot see for itself in a Transformers model: its sizes, and the batches to expect."""

import weakref
from collections.abc import Mapping, Sequence, Sized
from typing import Any

import torch
from torch import nn

from zero_ext.budget.estimate import Architecture, BatchShape
from zero_ext.budget.randomness import same_random_state_after
from zero_ext.errors import ConfigError
from zero_ext.pipe.loss import IGNORED

_EXAMPLES = 64

expected: weakref.WeakKeyDictionary[nn.Module, BatchShape] = weakref.WeakKeyDictionary()


def expect_batch(model: nn.Module, tokens: int, length: int, targets: float = 1.0) -> None:
    """Before ``initialize``: say how large a long micro-batch is, and what share of its tokens carries a loss."""
    if not (1 <= length <= tokens and 0 <= targets <= 1):
        raise ConfigError(
            f"expect_batch needs 1 <= length <= tokens and a share of targets, and got {tokens, length, targets}."
        )
    expected[model] = BatchShape(tokens, length, targets)


def expect_batches_of(model: Any, dataset: Any, rows: int) -> None:
    """Does nothing for a stream, for examples that the collator tokenizes, or if the script has said what to expect."""
    if model in expected or not isinstance(dataset, Sized) or isinstance(dataset, torch.utils.data.IterableDataset):
        return
    with same_random_state_after():
        examples = [dataset[index] for index in range(0, len(dataset), max(len(dataset) // _EXAMPLES, 1))]  # type: ignore[index]
    if not examples or not all(isinstance(example, Mapping) and "input_ids" in example for example in examples):
        return
    lengths = [torch.as_tensor(example["input_ids"]).numel() for example in examples]
    if longest := max(lengths):
        expect_batch(model, rows * longest, longest, min(sum(map(_targets, examples)) / sum(lengths), 1.0))


def _targets(example: Mapping[str, Any]) -> int:
    if (labels := example.get("labels")) is not None:
        return int((torch.as_tensor(labels) != IGNORED).sum())
    return torch.as_tensor(example["input_ids"]).numel()


def architecture_of(model: Any, layers: Sequence[nn.Module]) -> Architecture:
    config = model.config.get_text_config()
    experts = _number(config, "num_local_experts", "num_experts", "n_routed_experts")
    return Architecture(
        model,
        layers,
        model.get_output_embeddings(),
        width=_number(config, "hidden_size", "d_model"),
        attention_heads=_number(config, "num_attention_heads"),
        head_width=_number(config, "head_dim"),
        longest_row=max(_number(config, "max_position_embeddings"), 0),
        active_experts=experts and _number(config, "num_experts_per_tok", "top_k_experts", "moe_topk") / experts,
        keeps_attention_scores=getattr(config, "_attn_implementation", None) == "eager",
    )


def _number(config: Any, *names: str) -> int:
    """The first of these settings that the config has as one number, or 0."""
    for name in names:
        try:
            if type(value := getattr(config, name)) is int:
                return value
        except (AttributeError, RuntimeError):  # the latter for a setting that differs from layer to layer
            continue
    return 0
