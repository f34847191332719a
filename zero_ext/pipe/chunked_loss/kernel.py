"""A linear head and its cross-entropy, computed one tile of logits at a time."""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import NamedTuple

import torch
from torch.autograd.graph import saved_tensors_hooks

from zero_ext.budget.tiling import logit_rows_per_tile

Step = Callable[[torch.Tensor], torch.Tensor]
Gradients = list[torch.Tensor | None]  # of the hidden states, the weight and the bias

_ALL = slice(None)


class Operands(NamedTuple):
    """``hidden @ weight.T + bias``, with one row of ``hidden`` for each token."""

    hidden: torch.Tensor
    weight: torch.Tensor
    bias: torch.Tensor | None


class TiledCrossEntropy:
    """The summed loss of the given ``rows`` of the logits, after the elementwise ``steps``.

    Where that is exact, the sweep that finds the loss also finds its gradients, so there are three matrix
    products, as in the plain loss. Otherwise the backward pass computes the logits again.
    """

    def __init__(self, rows: torch.Tensor, targets: torch.Tensor, steps: Sequence[Step], smoothing: float) -> None:
        self._rows, self._targets, self._steps, self._smoothing = rows, targets[:, None], steps, smoothing
        self._unscaled: Gradients | None = None

    def total(self, operands: Operands, needs: Sequence[bool]) -> torch.Tensor:
        """``needs`` says which of the operands will want a gradient."""
        kept, wide = self._kept(operands), _at_least_fp32(operands.weight.dtype)
        # fp16 gradients underflow without the loss scale, which only the backward pass knows. A bf16
        # weight gradient would be rounded once for each tile.
        at_once = operands.weight.dtype == wide or (operands.weight.dtype == torch.bfloat16 and not needs[1])
        sums = _zeros_for(operands, needs) if at_once and any(needs) else None
        self._normalizers = kept.hidden.new_empty((len(self._rows), 1), dtype=wide)
        total, space = self._normalizers.new_zeros(()), _tile_space(operands)
        classes = len(operands.weight)
        with _own_arithmetic(space.device):
            for rows in _spans(len(self._rows), len(space) // classes):
                raw, logits = self._tile(kept, rows, _ALL, space, differentiable=sums is not None)
                tile = logits.detach().to(wide, copy=logits is not raw)
                top = tile.amax(1, keepdim=True)
                picked = tile.sub_(top).gather(1, self._targets[rows])
                if self._smoothing:
                    picked = picked * (1 - self._smoothing) + tile.mean(1, keepdim=True) * self._smoothing
                mass = tile.exp_().sum(1, keepdim=True)
                total += (mass.log() - picked).sum()
                self._normalizers[rows] = top + mass.log()
                if sums is not None:
                    self._subtract_targets(tile.div_(mass), rows, 0, classes)
                    _add_tile(sums, kept, rows, _ALL, _through_steps(raw, logits, tile))
                del raw, logits, tile
        self._unscaled = sums
        return total

    def gradients(self, operands: Operands, needs: Sequence[bool], scale: torch.Tensor) -> Gradients:
        """Of ``scale`` times the total."""
        sums, self._unscaled = self._unscaled, None
        if sums is None:
            sums = self._swept_by_class(operands, needs, scale)
        elif len(self._rows):  # the mean of no targets has an infinite scale
            sums = [None if part is None else part.mul_(scale) for part in sums]
        if sums[0] is not None:
            of_kept = sums[0].to(operands.hidden.dtype)[: len(self._rows)]
            sums[0] = torch.zeros_like(operands.hidden).index_copy_(0, self._rows, of_kept)
        return sums

    def _swept_by_class(self, operands: Operands, needs: Sequence[bool], scale: torch.Tensor) -> Gradients:
        """Each row of the weight's gradient comes from one product over all tokens, as in the plain loss."""
        kept, space, classes = self._kept(operands), _tile_space(operands), len(operands.weight)
        sums = _zeros_for(operands, needs)
        if not len(self._rows):
            return sums
        with _own_arithmetic(space.device):
            for span in _spans(classes, len(space) // len(self._rows)):
                raw, logits = self._tile(kept, _ALL, span, space, differentiable=True)
                tile = logits.detach().to(self._normalizers.dtype, copy=logits is not raw)
                self._subtract_targets(tile.sub_(self._normalizers).exp_(), _ALL, span.start, classes)
                _add_tile(sums, kept, _ALL, span, _through_steps(raw, logits, tile.mul_(scale)))
                del raw, logits, tile
        return sums

    def _kept(self, operands: Operands) -> Operands:
        """With room for all rows, so that a memory plan holds for any labels."""
        space = operands.hidden.new_empty(operands.hidden.shape)[: len(self._rows)]
        return operands._replace(hidden=torch.index_select(operands.hidden, 0, self._rows, out=space))

    def _tile(
        self, kept: Operands, rows: slice, classes: slice, space: torch.Tensor, differentiable: bool
    ) -> tuple[torch.Tensor, torch.Tensor]:
        """The product, and the logits that the steps make of it."""
        hidden, weight = kept.hidden[rows], kept.weight[classes]
        raw = space[: len(hidden) * len(weight)].view(len(hidden), len(weight))
        if kept.bias is None:
            torch.mm(hidden, weight.t(), out=raw)
        else:
            torch.addmm(kept.bias[classes], hidden, weight.t(), out=raw)
        logits = raw = raw.detach().requires_grad_(differentiable and bool(self._steps))
        with torch.enable_grad():
            for step in self._steps:
                logits = step(logits)
        return raw, logits

    def _subtract_targets(self, probabilities: torch.Tensor, rows: slice, first: int, classes: int) -> None:
        """Turn a tile of probabilities, which starts at class ``first``, into the gradient of its logits."""
        columns = self._targets[rows] - first
        inside = columns.clamp(0, probabilities.shape[1] - 1)
        probabilities.scatter_add_(1, inside, (inside == columns).to(probabilities.dtype) * (self._smoothing - 1))
        if self._smoothing:
            probabilities.sub_(self._smoothing / classes)


def _through_steps(raw: torch.Tensor, logits: torch.Tensor, gradient: torch.Tensor) -> torch.Tensor:
    gradient = gradient.to(logits.dtype)
    return gradient if logits is raw else torch.autograd.grad(logits, raw, gradient)[0]


def _add_tile(sums: Gradients, kept: Operands, rows: slice, classes: slice, gradient: torch.Tensor) -> None:
    of_hidden, of_weight, of_bias = sums
    if of_hidden is not None:
        of_hidden[: len(kept.hidden)][rows] += gradient @ kept.weight[classes]
    if of_weight is not None:
        of_weight[classes].addmm_(gradient.t(), kept.hidden[rows])
    if of_bias is not None:
        of_bias[classes] += gradient.sum(0, dtype=of_bias.dtype)


def _zeros_for(operands: Operands, needs: Sequence[bool]) -> Gradients:
    wide = _at_least_fp32(operands.weight.dtype)
    dtypes = wide, operands.weight.dtype, wide
    return [
        torch.zeros_like(operand, dtype=dtype) if needed and operand is not None else None
        for operand, dtype, needed in zip(operands, dtypes, needs, strict=True)
    ]


def _tile_space(operands: Operands) -> torch.Tensor:
    """Its size does not depend on how many targets are ignored, so that a memory plan holds for any labels."""
    (tokens, width), classes = operands.hidden.shape, len(operands.weight)
    return operands.weight.new_empty(max(logit_rows_per_tile(tokens, width) * classes, tokens))


def _spans(length: int, longest: int) -> Iterator[slice]:
    count = math.ceil(length / longest)
    return (slice(index * length // count, (index + 1) * length // count) for index in range(count))


def _at_least_fp32(dtype: torch.dtype) -> torch.dtype:
    return torch.promote_types(dtype, torch.float32)


@contextmanager
def _own_arithmetic(device: torch.device) -> Iterator[None]:
    """The operands are cast already, and a checkpoint around the loss must not take the steps' saved tensors."""
    with torch.autocast(device.type, enabled=False), saved_tensors_hooks(torch.Tensor.detach, lambda saved: saved):
        yield
