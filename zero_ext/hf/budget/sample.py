"""Learns from a Trainer's dataset how large its micro-batches are."""

from collections.abc import Mapping, Sized
from typing import Any

import torch

from zero_ext.hf.budget.layout import expect_batch, is_expected
from zero_ext.pipe.budget.probe import same_random_state_after
from zero_ext.pipe.loss import IGNORED

_EXAMPLES = 64


def expect_batches_of(model: Any, dataset: Any, rows: int) -> None:
    """Does nothing for a stream, for examples that the collator tokenizes, or if the script has said what to expect."""
    if is_expected(model) or not isinstance(dataset, Sized) or isinstance(dataset, torch.utils.data.IterableDataset):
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
