"""TRL's SFTTrainer, as a pipeline when the DeepSpeed config has ``pipeline.stages``."""

import functools
import inspect
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
import trl

from zero_ext import CrossEntropyLoss, patching
from zero_ext.errors import ConfigError, warn
from zero_ext.hf.pieces import base_of
from zero_ext.hf.trainer import Trainer
from zero_ext.hf.trainer.losses import ChunkedLabelSmoother, mean_over, next_tokens
from zero_ext.pipe.loss import IGNORED


class SFTTrainer(Trainer, trl.SFTTrainer):
    """``trl.SFTTrainer`` with the same arguments, global batch, data order, steps and losses."""

    @functools.wraps(trl.SFTTrainer.__init__)  # type: ignore[misc]
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._uncounted_tokens: Any = 0
        if self._starter.stages:
            _remove_fused_head(base_of(self.model))
            self._name_missing_metrics()

    def training_step(self, model: Any, inputs: Any, num_items_in_batch: Any = None) -> torch.Tensor:
        if self._starter.stages:
            mask = inputs.get("attention_mask")
            tokens = torch.as_tensor(inputs["input_ids"].numel() if mask is None else mask.sum())
            self._uncounted_tokens = self._uncounted_tokens + tokens.to(self.args.device)
            if self.accelerator.sync_gradients:
                self._total_train_tokens += int(self.accelerator.reduce(self._uncounted_tokens, "sum"))
                self._uncounted_tokens = 0
        return super().training_step(model, inputs, num_items_in_batch)

    def log(self, logs: dict[str, float], *args: Any, **kwargs: Any) -> None:
        if self._starter.stages and any(key.endswith("loss") and key != "train_loss" for key in logs):
            logs["num_tokens" if self.model.training else "eval_num_tokens"] = float(self._total_train_tokens)
        super().log(logs, *args, **kwargs)

    def _name_missing_metrics(self) -> None:
        missing = ["entropy", "mean_token_accuracy", *["aux_loss"] * self.aux_loss_enabled]
        best = (self.args.metric_for_best_model or "").removeprefix("eval_")
        if best in missing and self.compute_metrics is None:
            raise ConfigError(
                f"metric_for_best_model is {best}, which a pipeline does not compute. "
                "Use eval_loss, or return it from compute_metrics."
            )
        if self.is_world_process_zero():
            warn(f"a pipeline does not compute TRL's metrics {', '.join(missing)}, so the logs leave them out.")

    def _stock_loss(self) -> Callable[..., Any]:
        return trl.SFTTrainer.compute_loss

    def _micro_batch_loss(self, model: Any, batch: dict[str, Any], num_items: Any) -> tuple[torch.Tensor, Any]:
        """TRL's own runs collectives over all ranks for its metrics, and goes around the model's ``forward``."""
        labels, targets = batch.pop("labels"), batch.pop("shift_labels", None)
        batch["use_cache"] = False
        if self.aux_loss_enabled:
            batch["output_router_logits"] = True
        outputs, router_loss = model(**batch), 0.0
        if self.compute_loss_func is not None:
            loss = self.compute_loss_func(outputs, labels, num_items_in_batch=num_items)
        elif self.label_smoother is not None and self.args.loss_type == "nll":
            smoother = ChunkedLabelSmoother.replacing(self.label_smoother)
            loss = smoother(outputs, labels, shift_labels=True, num_items_in_batch=num_items)
        else:
            loss = self._token_loss(outputs.logits, next_tokens(labels) if targets is None else targets, num_items)
            if self.aux_loss_enabled:
                steps = 1 if num_items is None else self.current_gradient_accumulation_steps
                router_loss = self.router_aux_loss_coef * outputs.aux_loss / steps
        if self.args.average_tokens_across_devices and num_items is not None:
            loss = loss * self.accelerator.num_processes
        return loss + router_loss, outputs

    def _token_loss(self, logits: torch.Tensor, targets: torch.Tensor, num_items: Any) -> torch.Tensor:
        if self.args.loss_type == "nll":
            return mean_over(*CrossEntropyLoss(ignore_index=IGNORED)(logits, targets), num_items)
        # Dynamic fine-tuning weighs each token's loss by the token's probability.
        losses = F.cross_entropy(logits.flatten(0, -2).float(), targets.flatten(), reduction="none")
        return mean_over((losses * (-losses).exp().detach()).sum(), (targets != IGNORED).sum(), num_items)

    def _count_evaluated_targets(self, inputs: Any) -> None:
        """TRL takes the mean within each batch."""

    def _predictions(self, outputs: Any, ignore_keys: list[str]) -> Any:
        return outputs.logits


def _remove_fused_head(model: Any) -> None:
    """A pipeline chunks the loss itself. TRL's ``forward`` is tied to this object, and splitting examines a copy."""
    function = getattr(vars(model).get("forward"), "__func__", None)
    if function and (original := inspect.getclosurevars(function).nonlocals.get("original_forward")):
        patching.Patches().set(model, "forward", original)
