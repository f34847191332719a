"""What a split model's step computes when it is given no objective: the model's own loss, or its ``compute_loss``."""

from collections.abc import Mapping
from typing import Any

import torch
import torch.nn.functional as F

from zero_ext.errors import ZeroExtError
from zero_ext.hf.replay.forward import Batch, ModelCall
from zero_ext.pipe.loss import IGNORED, LossSum, Outcome


def own_loss(shifts_labels: bool, model: Any, batch: Batch) -> Outcome:
    """Weighted by the number of targets, so that every target of a step counts the same."""
    if batch.get("labels") is None:
        raise ZeroExtError(
            f"The batch has no labels, only {', '.join(batch)}. Add labels, such as a copy of input_ids with "
            f"{IGNORED} where no loss is wanted, or call eval_batch with compute_loss=False."
        )
    if (targets := batch.get("shift_labels")) is None:
        targets = batch["labels"][..., 1:] if shifts_labels else batch["labels"]
    counted = (targets != batch.get("ignore_index", IGNORED)).sum()
    output = _call_for_mean(model, batch)
    count = int(counted)  # here, so that only the last stage waits for the device
    total = output["loss"].float() * count if count else _nothing_of(output)  # the mean of no targets is NaN
    return Outcome(LossSum(total, count), outputs=_logits(output))


def no_loss(model: Any, batch: Batch) -> Outcome:
    return Outcome(None, outputs=_logits(_call_for_mean(model, batch)))


def loss_from(compute_loss: ModelCall, model: Any, batch: Batch) -> Outcome:
    outputs: list[Any] = []
    with model.register_forward_hook(lambda module, args, output: outputs.append(output)):
        loss = compute_loss(model, batch)
    return Outcome(loss, outputs=_logits(outputs.pop()) if outputs else None)


def _call_for_mean(model: Any, batch: Batch) -> Any:
    """The engine divides by the step's number of targets, so the model must not."""
    return model(**{key: value for key, value in batch.items() if key != "num_items_in_batch"})


def _logits(output: Any) -> Any:
    return output.get("logits") if isinstance(output, Mapping) else None


def _nothing_of(output: Any) -> torch.Tensor:
    """A zero in the graph, so that the backward pass of a micro-batch with no targets is like any other."""
    if output.get("logits") is None:  # a fused loss, such as Liger's, gives none
        return torch.zeros((), device=output["loss"].device)
    rows = output["logits"].flatten(0, -2)
    return F.cross_entropy(rows, torch.full(rows.shape[:1], IGNORED, device=rows.device), reduction="sum").float()
