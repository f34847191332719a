"""TRL's SFTTrainer, as a pipeline when the DeepSpeed config has ``pipeline.stages``."""

import functools
import inspect
from typing import Any

import torch
import trl

from zero_ext import patching
from zero_ext.errors import warn
from zero_ext.hf.pieces import base_of
from zero_ext.trainer import Trainer
from zero_ext.trainer.objectives import SFTObjective


class SFTTrainer(Trainer, trl.SFTTrainer):
    """``trl.SFTTrainer`` with the same arguments, global batch, data order, steps and losses."""

    _metrics_of_ring_alone = "entropy", "mean_token_accuracy", "aux_loss"
    _objective = SFTObjective
    _stock_loss = trl.SFTTrainer.compute_loss

    @functools.wraps(trl.SFTTrainer.__init__)  # type: ignore[misc]
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._uncounted_tokens: Any = 0
        if self._engines.pools:
            _remove_fused_head(base_of(self.model))
            self._name_missing_metrics()

    def training_step(self, model: Any, inputs: Any, num_items_in_batch: Any = None) -> torch.Tensor:
        if self._engines.pools:
            mask = inputs.get("attention_mask")
            tokens = torch.as_tensor(inputs["input_ids"].numel() if mask is None else mask.sum())
            self._uncounted_tokens = self._uncounted_tokens + tokens.to(self.args.device)
            if self.accelerator.sync_gradients:
                self._total_train_tokens += int(self.accelerator.reduce(self._uncounted_tokens, "sum"))
                self._uncounted_tokens = 0
        return super().training_step(model, inputs, num_items_in_batch)

    def log(self, logs: dict[str, float], *args: Any, **kwargs: Any) -> None:
        if self._engines.pools and any(key.endswith("loss") and key != "train_loss" for key in logs):
            logs["num_tokens" if self.model.training else "eval_num_tokens"] = float(self._total_train_tokens)
        super().log(logs, *args, **kwargs)

    def _name_missing_metrics(self) -> None:
        missing = self._metrics_of_ring_alone[: 2 + self.aux_loss_enabled]
        if self.is_world_process_zero():
            warn(
                f"a pipeline does not compute TRL's metrics {', '.join(missing)}, so the logs leave them out. "
                "The schedule ring does."
            )

    def _count_evaluated_targets(self, inputs: Any) -> None:
        """TRL takes the mean within each batch."""


def _remove_fused_head(model: Any) -> None:
    """A pipeline chunks the loss itself. TRL's ``forward`` is tied to this object, and splitting examines a copy."""
    function = getattr(vars(model).get("forward"), "__func__", None)
    if function and (original := inspect.getclosurevars(function).nonlocals.get("original_forward")):
        patching.Patches().set(model, "forward", original)
