"""Transformers' Trainer, as a pipeline when the DeepSpeed config has ``pipeline.stages``.

The parent's loop, data sharding, optimizer, scheduler and checkpoints stay as they are. Public methods are overridden
where there are any, since the private ones change between releases.
"""

import functools
from typing import Any

import torch
import transformers
from torch.utils._pytree import tree_map

from zero_ext import patching
from zero_ext.hf import loading
from zero_ext.memory.hook import release_memory
from zero_ext.trainer import refusals, resume, saving
from zero_ext.trainer.engines import Engines
from zero_ext.trainer.objectives import TrainerObjective
from zero_ext.trainer.pooling import Pool


class Trainer(transformers.Trainer):
    """``transformers.Trainer`` with the same arguments, global batch, data order, steps and losses."""

    args: Any
    model: Any
    optimizer: Any
    optimizer_cls_and_kwargs: Any
    runs_pipelines = True
    _objective = TrainerObjective
    _stock_loss = transformers.Trainer.compute_loss  # whose result that objective gives
    _metrics_of_ring_alone: tuple[str, ...] = ()

    def create_accelerator_and_postprocess(self) -> None:
        super().create_accelerator_and_postprocess()
        self._engines = Engines(self)
        self._pool: Pool | None = None
        if self.is_deepspeed_enabled:
            patching.Patches().wrap(self.accelerator, "prepare", self._engines.prepare)
        elif isinstance(self.model, torch.nn.Module):
            loading.read_whole(self.model)
        if self._engines.stages:
            refusals.check_trainer(self, self._engines.pools)

    def train(self, *args: Any, **kwargs: Any) -> Any:
        """Under DeepSpeed each call starts as a new Trainer would, from the model's weights or from a checkpoint."""
        if self._engines.stages:
            refusals.check_trainer(self, self._engines.pools)
        self._pool = None
        self._engines.end()
        return super().train(*args, **kwargs)

    def create_optimizer(self, *args: Any, **kwargs: Any) -> Any:
        """The parent uses up the options that it was given, and DeepSpeed replaces the parameters in their groups."""
        given = self.optimizer_cls_and_kwargs
        if given is not None and self.optimizer is None:
            self.optimizer_cls_and_kwargs = given[0], tree_map(lambda leaf: leaf, given[1])
        try:
            return super().create_optimizer(*args, **kwargs)
        finally:
            self.optimizer_cls_and_kwargs = given

    def _load_optimizer_and_scheduler(self, *args: Any, **kwargs: Any) -> None:
        with resume.scheduler_follows_groups(self):
            super()._load_optimizer_and_scheduler(*args, **kwargs)

    def _run_epoch(self, *, epoch: int, train_dataloader: Any, **kwargs: Any) -> Any:
        # A resume wraps the loader. Then set_epoch no longer reaches the sampler, which would repeat the first order.
        if self._engines.stages and hasattr(train_dataloader, "set_epoch"):
            train_dataloader.set_epoch(epoch)
        return super()._run_epoch(epoch=epoch, train_dataloader=train_dataloader, **kwargs)

    def training_step(self, model: Any, inputs: Any, num_items_in_batch: Any = None) -> torch.Tensor:
        """A pipeline runs all of a step's micro-batches in the last of these calls, which returns the step's loss."""
        if not self._engines.pools:
            return super().training_step(model, inputs, num_items_in_batch)
        self.model.train()
        if callable(getattr(self.optimizer, "train", None)):
            self.optimizer.train()
        self._pool = self._pool or Pool(self.deepspeed)
        self._pool.add(self._prepare_inputs(inputs), num_items_in_batch)
        if not self.accelerator.sync_gradients:
            return torch.zeros((), device=self.args.device)
        every = self.args.torch_empty_cache_steps
        if every and self.state.global_step % every == 0:
            release_memory(model)
        pool, self._pool = self._pool, None
        return pool.train(self._objective(self).training).to(self.args.device)

    def prediction_step(
        self, model: Any, inputs: Any, prediction_loss_only: bool, ignore_keys: list[str] | None = None
    ) -> tuple[Any, Any, Any]:
        if not self._engines.pools:
            return super().prediction_step(model, inputs, prediction_loss_only, ignore_keys)
        inputs = self._prepare_inputs(inputs)
        labels = [inputs.get(name) for name in self.label_names]
        has_labels = bool(labels) and all(label is not None for label in labels)
        if ignore_keys is None:
            ignore_keys = getattr(self.model.config, "keys_to_ignore_at_inference", ["past_key_values", "cache"])

        pool = Pool(self.deepspeed)
        pool.add(inputs, self._count_evaluated_targets(inputs) if has_labels else None)
        objective = functools.partial(self._objective(self).evaluation, has_labels, ignore_keys)
        loss, logits = pool.evaluate(objective, predicts=not prediction_loss_only)
        if prediction_loss_only or not has_labels:
            return loss, logits, None
        return loss, logits, labels[0] if len(labels) == 1 else tuple(labels)

    def evaluation_loop(self, *args: Any, **kwargs: Any) -> Any:
        if self.is_deepspeed_enabled:
            self._engines.ensure_for_evaluation()
        result = super().evaluation_loop(*args, **kwargs)
        if self.deepspeed is not None and self.deepspeed.zero_optimization_partition_weights():
            release_memory(self.deepspeed)
        return result

    def save_model(self, output_dir: str | None = None, _internal_call: bool = False) -> None:
        """Under DeepSpeed, the weights are streamed. In a pipeline or under ZeRO-3, every rank must call it."""
        if not saving.is_streamed(self):
            return super().save_model(output_dir, _internal_call)
        saving.save_model(self, output_dir or self.args.output_dir)
        if self.args.push_to_hub and not _internal_call:
            self.push_to_hub(commit_message="Model save", revision=self.args.hub_revision)

    def _count_evaluated_targets(self, inputs: Any) -> Any:
        return self.get_batch_samples(iter([inputs]), 1, self.args.device)[1]
