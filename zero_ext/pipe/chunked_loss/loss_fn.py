"""The loss function that users pass to a pipeline module."""

import math
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F

from zero_ext.errors import ConfigError, ZeroExtError
from zero_ext.pipe.chunked_loss.head import ChunkedHead
from zero_ext.pipe.loss import IGNORED, LossSum


class CrossEntropyLoss:
    """A ``loss_fn`` that weighs every target of a step the same, and after a linear head never holds whole logits.

    The logits have their classes last, and the labels have one class index for each of their rows.
    """

    def __init__(self, ignore_index: int = IGNORED, label_smoothing: float = 0.0) -> None:
        if type(ignore_index) is not int:
            raise ConfigError(f"ignore_index must be a whole number, and is {ignore_index!r}.")
        if not isinstance(label_smoothing, int | float) or not 0 <= label_smoothing <= 1:
            raise ConfigError(f"label_smoothing must be between 0 and 1, and is {label_smoothing!r}.")
        self.ignore_index, self.label_smoothing = ignore_index, float(label_smoothing)
        self._layer: Any = None
        self._head: ChunkedHead | None = None

    def __call__(self, logits: torch.Tensor, labels: torch.Tensor) -> LossSum:
        _check(logits, labels)
        labels = labels.reshape(-1).long()
        rows = logits.reshape(-1, logits.shape[-1]).to(torch.promote_types(logits.dtype, torch.float32))
        total = F.cross_entropy(
            rows, labels, ignore_index=self.ignore_index, label_smoothing=self.label_smoothing, reduction="sum"
        )
        return LossSum(total, (labels != self.ignore_index).sum())

    def fuse(self, layer: Any) -> Callable[[Any, torch.Tensor], LossSum] | None:
        """A function that runs in place of ``layer`` and this loss, or None if the layer has no weight matrix."""
        if layer is not self._layer:  # a head remembers whether it can be chunked
            self._layer, self._head = layer, ChunkedHead.of(layer)
        head = self._head
        return None if head is None else lambda hidden, labels: self(head(hidden), labels)


def _check(logits: Any, labels: Any) -> None:
    for name, value in (("logits", logits), ("labels", labels)):
        if not isinstance(value, torch.Tensor):
            raise ZeroExtError(f"CrossEntropyLoss takes the {name} as one tensor, and got a {type(value).__name__}.")
    if labels.is_floating_point():
        raise ZeroExtError(f"CrossEntropyLoss takes class indices as labels, and these are {labels.dtype}.")
    rows = [size for size in logits.shape[:-1] if size != 1]
    if not logits.dim() or [size for size in labels.shape if size != 1] not in (rows, [math.prod(rows)]):
        raise ZeroExtError(
            f"CrossEntropyLoss got logits of shape {tuple(logits.shape)} and labels of shape {tuple(labels.shape)}. "
            "The classes must be the logits' last dimension, and the labels must match the others."
        )
