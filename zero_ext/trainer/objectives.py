"""What a Trainer's pipeline computes for each micro-batch: the loss that the batch would have had on its own rank.

Only the last stage gets past the model's call, so no collective may follow that call.
"""

import copy
import inspect
from collections.abc import Collection
from typing import Any

import torch
import torch.nn.functional as F
import transformers
from transformers.trainer_pt_utils import LabelSmoother

from zero_ext.pipe.chunked_loss.loss_fn import CrossEntropyLoss
from zero_ext.pipe.loss import IGNORED, Outcome
from zero_ext.trainer.losses import ChunkedLabelSmoother, mean_over, next_tokens

NUM_ITEMS = "num_items_in_batch"  # the key under which a micro-batch carries the Trainer's count of targets

Batch = dict[str, Any]
_SMOOTHER_COUNTS = NUM_ITEMS in inspect.signature(LabelSmoother.__call__).parameters  # from Transformers 5.15 on


class TrainerObjective:
    """Made for one step, from a snapshot of the Trainer's settings."""

    def __init__(self, trainer: Any) -> None:
        self._settings = copy.copy(trainer)
        self._settings.label_smoother = ChunkedLabelSmoother.replacing(trainer.label_smoother)

    def training(self, model: Any, batch: Batch) -> Outcome:
        """The engine takes the mean over its micro-batches, where the Trainer adds up those of a rank."""
        settings, num_items = self._settings, batch.pop(NUM_ITEMS, None)
        loss = self._loss_and_outputs(model, batch, num_items)[0]
        is_scaled = getattr(settings, "loss_is_scaled_for_ga", None)  # older releases lack it
        if is_scaled is None:
            is_counted = settings.model_accepts_loss_kwargs and num_items is not None
            is_scaled = is_counted or settings.compute_loss_func is not None
        return Outcome(loss * settings.current_gradient_accumulation_steps if is_scaled else loss)

    def evaluation(self, has_labels: bool, ignored: Collection[str], model: Any, batch: Batch) -> Outcome:
        num_items = batch.pop(NUM_ITEMS, None)
        loss, outputs = self._loss_and_outputs(model, batch, num_items) if has_labels else (None, model(**batch))
        return Outcome(loss, outputs=self._predictions(outputs, ignored))

    def _loss_and_outputs(self, model: Any, batch: Batch, num_items: Any) -> tuple[Any, Any]:
        return transformers.Trainer.compute_loss(self._settings, model, batch, True, num_items)

    def _predictions(self, outputs: Any, ignored: Collection[str]) -> Any:
        values = tuple(value for key, value in outputs.items() if key != "loss" and key not in ignored)
        return values[0] if len(values) == 1 else values


class SFTObjective(TrainerObjective):
    """TRL's own ``compute_loss`` runs collectives for its metrics, and goes around the model's ``forward``."""

    def _loss_and_outputs(self, model: Any, batch: Batch, num_items: Any) -> tuple[Any, Any]:
        settings = self._settings
        labels, targets = batch.pop("labels"), batch.pop("shift_labels", None)
        batch["use_cache"] = False
        if settings.aux_loss_enabled:
            batch["output_router_logits"] = True
        outputs, router_loss = model(**batch), 0.0
        if settings.compute_loss_func is not None:
            loss = settings.compute_loss_func(outputs, labels, num_items_in_batch=num_items)
        elif settings.label_smoother is not None and settings.args.loss_type == "nll":
            counted = {NUM_ITEMS: num_items} if _SMOOTHER_COUNTS else {}
            loss = settings.label_smoother(outputs, labels, shift_labels=True, **counted)
        else:
            loss = self._token_loss(outputs.logits, next_tokens(labels) if targets is None else targets, num_items)
            if settings.aux_loss_enabled:
                steps = 1 if num_items is None else settings.current_gradient_accumulation_steps
                router_loss = settings.router_aux_loss_coef * outputs.aux_loss / steps
        if settings.args.average_tokens_across_devices and num_items is not None:
            loss = loss * settings.accelerator.num_processes
        return loss + router_loss, outputs

    def _token_loss(self, logits: torch.Tensor, targets: torch.Tensor, num_items: Any) -> torch.Tensor:
        if self._settings.args.loss_type == "nll":
            return mean_over(*CrossEntropyLoss(ignore_index=IGNORED)(logits, targets), num_items)
        # Dynamic fine-tuning weighs each token's loss by the token's probability.
        losses = F.cross_entropy(logits.flatten(0, -2).float(), targets.flatten(), reduction="none")
        return mean_over((losses * (-losses).exp().detach()).sum(), (targets != IGNORED).sum(), num_items)

    def _predictions(self, outputs: Any, ignored: Collection[str]) -> Any:
        return outputs.logits
