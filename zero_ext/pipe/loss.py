"""What a micro-batch's loss is: the objective that computes it, and a sum that weighs every target the same."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import torch

IGNORED = -100  # the label of a token that carries no loss, as in torch and Transformers


class LossSum(NamedTuple):
    """What a ``loss_fn`` may return: the sum of a micro-batch's losses, and the number of targets in that sum.

    The step's loss is the sum of all totals over the sum of all counts, across micro-batches and replicas.
    A micro-batch with no targets has a total and a count of 0.
    """

    total: torch.Tensor
    count: torch.Tensor | float  # type: ignore[assignment]


class Outcome(NamedTuple):
    """Of one micro-batch, on the last stage."""

    loss: Any
    metrics: Mapping[str, Any] | None = None  # averaged as the loss is, into ``engine.agg_additional_losses``
    outputs: Any = None  # what ``eval_batch(return_logits=...)`` returns


Objective = Callable[[Any, dict[str, Any]], tuple[Any, ...]]
"""Takes the model and a micro-batch, calls the model once, and returns ``(loss, metrics)`` or an ``Outcome``."""
