"""A loss that weighs every target of a step the same."""

from typing import NamedTuple

import torch

IGNORED = -100  # the label of a token that carries no loss, as in torch and Transformers


class LossSum(NamedTuple):
    """What a ``loss_fn`` may return: the sum of a micro-batch's losses, and the number of targets in that sum.

    The step's loss is the sum of all totals over the sum of all counts, across micro-batches and replicas.
    A micro-batch with no targets has a total and a count of 0.
    """

    total: torch.Tensor
    count: torch.Tensor | float  # type: ignore[assignment]
