"""Transformers' Trainer, as a pipeline when the DeepSpeed config has ``pipeline.stages``.

The parent's loop, data sharding, optimizer, scheduler and checkpoints stay as they are. Only public methods are
overridden, since the private ones change between releases.
"""

from collections.abc import Callable
from typing import Any

import torch
import transformers

from zero_ext import memory, patching
from zero_ext.hf import loading
from zero_ext.hf.trainer import refusals, saving
from zero_ext.hf.trainer.losses import ChunkedLabelSmoother
from zero_ext.hf.trainer.start import EngineStarter
from zero_ext.hf.trainer.steps import PooledSteps


class Trainer(transformers.Trainer):
    """``transformers.Trainer`` with the same arguments, global batch, data order, steps and losses."""

    args: Any
    model: Any
    optimizer: Any

    def create_accelerator_and_postprocess(self) -> None:
        super().create_accelerator_and_postprocess()
        self._starter = EngineStarter(self)
        self._steps: PooledSteps | None = None
        if self.is_deepspeed_enabled:
            patching.Patches().wrap(self.accelerator, "prepare", self._starter.prepare)
        elif isinstance(self.model, torch.nn.Module):
            loading.read_whole(self.model)
        if self._starter.stages:
            refusals.check_trainer(self, self._stock_loss())

    def train(self, resume_from_checkpoint: Any = None, *args: Any, **kwargs: Any) -> Any:
        if self._starter.stages:
            refusals.check_trainer(self, self._stock_loss())
            self._starter.before_training(resumes=bool(resume_from_checkpoint))
            self._steps = None
        return super().train(resume_from_checkpoint, *args, **kwargs)

    def get_resumed_dataloader(self, dataloader: Any, num_batches: int) -> Any:
        # Once it is wrapped, set_epoch no longer reaches the sampler, which would repeat the first epoch's order.
        if self._starter.stages and hasattr(dataloader, "set_epoch"):
            dataloader.set_epoch(int(self.state.epoch))
        return super().get_resumed_dataloader(dataloader, num_batches)

    def training_step(self, model: Any, inputs: Any, num_items_in_batch: Any = None) -> torch.Tensor:
        """A pipeline runs all of a step's micro-batches in the last of these calls, which returns the step's loss."""
        if not self._starter.stages:
            return super().training_step(model, inputs, num_items_in_batch)
        self.model.train()
        if callable(getattr(self.optimizer, "train", None)):
            self.optimizer.train()
        steps = self._pooled_steps()
        steps.add(self._prepare_inputs(inputs), num_items_in_batch)
        if not self.accelerator.sync_gradients:
            return torch.zeros((), device=self.args.device)
        every = self.args.torch_empty_cache_steps
        if every and self.state.global_step % every == 0:
            memory.release_memory(model)
        return steps.train(self._training_loss).to(self.args.device)

    def prediction_step(
        self, model: Any, inputs: Any, prediction_loss_only: bool, ignore_keys: list[str] | None = None
    ) -> tuple[Any, Any, Any]:
        if not self._starter.stages:
            return super().prediction_step(model, inputs, prediction_loss_only, ignore_keys)
        inputs = self._prepare_inputs(inputs)
        labels = [inputs.get(name) for name in self.label_names]
        has_labels = bool(labels) and all(label is not None for label in labels)
        if ignore_keys is None:
            ignore_keys = getattr(self.model.config, "keys_to_ignore_at_inference", ["past_key_values", "cache"])

        def run(model: Any, batch: dict[str, Any], num_items: Any) -> tuple[Any, Any]:
            loss, outputs = self._micro_batch_loss(model, batch, num_items) if has_labels else (None, model(**batch))
            return loss, None if prediction_loss_only else self._predictions(outputs, ignore_keys)

        num_items = self._count_evaluated_targets(inputs) if has_labels else None
        loss, logits = self._pooled_steps().evaluate(inputs, num_items, run)
        if prediction_loss_only or not has_labels:
            return loss, logits, None
        return loss, logits, labels[0] if len(labels) == 1 else tuple(labels)

    def evaluation_loop(self, *args: Any, **kwargs: Any) -> Any:
        if self._starter.stages:
            self._starter.ensure_engine()
        result = super().evaluation_loop(*args, **kwargs)
        if self.deepspeed is not None and self.deepspeed.zero_optimization_partition_weights():
            memory.release_memory(self.deepspeed)
        return result

    def save_model(self, output_dir: str | None = None, _internal_call: bool = False) -> None:
        """Under DeepSpeed, the weights are streamed. In a pipeline or under ZeRO-3, every rank must call it."""
        if not saving.is_streamed(self):
            return super().save_model(output_dir, _internal_call)
        saving.save_model(self, output_dir or self.args.output_dir)
        if self.args.push_to_hub and not _internal_call:
            self.push_to_hub(commit_message="Model save", revision=self.args.hub_revision)

    def _pooled_steps(self) -> PooledSteps:
        if self._steps is None:
            self._steps = PooledSteps(self.deepspeed)
        return self._steps

    def _stock_loss(self) -> Callable[..., Any]:
        """The ``compute_loss`` whose result ``_micro_batch_loss`` gives."""
        return transformers.Trainer.compute_loss

    def _micro_batch_loss(self, model: Any, batch: dict[str, Any], num_items: Any) -> Any:
        """The loss and the outputs. Only the last stage gets past the model's call, so no collective may follow it."""
        with patching.overridden(self, label_smoother=ChunkedLabelSmoother.replacing(self.label_smoother)):
            return transformers.Trainer.compute_loss(self, model, batch, True, num_items)

    def _training_loss(self, model: Any, batch: dict[str, Any], num_items: Any) -> torch.Tensor:
        """What the parent's ``training_step`` would run backward from."""
        loss = self._micro_batch_loss(model, batch, num_items)[0]
        is_scaled = self.loss_is_scaled_for_ga
        if is_scaled is None:
            is_scaled = (self.model_accepts_loss_kwargs and num_items is not None) or self.compute_loss_func is not None
        return loss if is_scaled else loss / self.current_gradient_accumulation_steps

    def _count_evaluated_targets(self, inputs: Any) -> Any:
        return self.get_batch_samples(iter([inputs]), 1, self.args.device)[1]

    def _predictions(self, outputs: Any, ignore_keys: list[str]) -> Any:
        values = tuple(value for key, value in outputs.items() if key not in (*ignore_keys, "loss"))
        return values[0] if len(values) == 1 else values
