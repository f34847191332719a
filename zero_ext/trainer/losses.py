"""The Trainers' losses, written so that the pipeline's head never holds whole logits."""

from typing import Any

import torch
import torch.nn.functional as F
from transformers.trainer_pt_utils import LabelSmoother

from zero_ext.pipe.chunked_loss.loss_fn import CrossEntropyLoss
from zero_ext.pipe.loss import IGNORED


def next_tokens(labels: torch.Tensor) -> torch.Tensor:
    """Each position's target. Shifting the labels, and not the logits, copies no logits."""
    return F.pad(labels[..., 1:], (0, 1), value=IGNORED)


def mean_over(total: torch.Tensor, count: Any, num_items: Any) -> torch.Tensor:
    """Over the step's targets if the Trainer counted them, otherwise over the micro-batch's."""
    return total / torch.as_tensor(count if num_items is None else num_items).clamp(min=1)


class ChunkedLabelSmoother:
    """Is called as Transformers' ``LabelSmoother`` is, and gives the same loss."""

    def __init__(self, epsilon: float) -> None:
        self._loss = CrossEntropyLoss(ignore_index=IGNORED, label_smoothing=epsilon)

    @classmethod
    def replacing(cls, smoother: Any) -> Any:
        """A smoother of the user's own stays."""
        is_stock = type(smoother) is LabelSmoother and smoother.ignore_index == IGNORED
        return cls(smoother.epsilon) if is_stock else smoother

    def __call__(
        self, outputs: Any, labels: torch.Tensor, shift_labels: bool = False, num_items_in_batch: Any = None
    ) -> torch.Tensor:
        total, count = self._loss(outputs["logits"], next_tokens(labels) if shift_labels else labels)
        return mean_over(total, count, num_items_in_batch)
