"""Builds a Trainer's engine with the plugin on, and with the batch sizes that a pipeline needs."""

import copy
import functools
from collections.abc import Callable
from typing import Any

import deepspeed
import torch
from transformers.integrations.deepspeed import deepspeed_init

import zero_ext
from zero_ext import patching
from zero_ext.config import effective_settings
from zero_ext.errors import ConfigError
from zero_ext.hf.budget.sample import expect_batches_of


class EngineStarter:
    def __init__(self, trainer: Any) -> None:
        self._trainer = trainer
        plugin = trainer.accelerator.state.deepspeed_plugin if trainer.is_deepspeed_enabled else None
        settings = effective_settings(plugin.deepspeed_config if plugin else {})
        self.stages = settings.pipeline.stages if settings.enabled and settings.pipeline.enabled else None
        self._built: Any = None  # the results of initialize, for a pipeline

    def prepare(self, stock_prepare: Callable[..., Any], *objects: Any, **kwargs: Any) -> Any:
        """``Accelerator.prepare``, which calls ``deepspeed.initialize`` when it is given the model."""
        if not any(item is self._trainer.model for item in objects):
            return stock_prepare(*objects, **kwargs)
        with patching.overridden(deepspeed, initialize=functools.partial(self._initialize, deepspeed.initialize)):
            return stock_prepare(*objects, **kwargs)

    def ensure_engine(self) -> None:
        """A model is split once, so an evaluation that comes first builds the engine that training will use."""
        trainer = self._trainer
        if self._has_split_model():
            return
        steps = max(trainer.args.max_steps, 1)
        if trainer.train_dataset is not None:
            steps = trainer.set_initial_training_values(trainer.args, trainer.get_train_dataloader())[-1]
        parts = [part for part in deepspeed_init(trainer, steps) if part is not None]
        trainer.model_wrapped = trainer.deepspeed = trainer.accelerator.prepare(trainer.model, *parts)[0]

    def before_training(self, resumes: bool) -> None:
        trainer = self._trainer
        if trainer.model_init is not None or not self._has_split_model():
            return
        if self._built[0].global_steps and not resumes:
            raise ConfigError(
                "this Trainer's pipeline has already trained, and cannot start again with a new optimizer. "
                "Pass resume_from_checkpoint, or save the model and load it for a new Trainer."
            )
        trainer.model_wrapped = trainer.model  # so that the parent prepares it, and gets the same engine

    def _has_split_model(self) -> bool:
        return self._built is not None and self._built[0].module.model is self._trainer.model

    def _initialize(self, stock: Callable[..., Any], *, config_params: dict[str, Any], **arguments: Any) -> Any:
        if self._has_split_model():
            return self._built
        with patching.overridden(deepspeed, initialize=stock):
            if not self.stages:
                return zero_ext.initialize(config_params=config_params, **arguments)
            # The ranks of a pipeline pool their micro-batches, which keeps the global batch.
            config = copy.deepcopy(config_params)
            config["gradient_accumulation_steps"] = self._trainer.args.gradient_accumulation_steps * self.stages
            expect_batches_of(arguments["model"], self._trainer.train_dataset, self._trainer.args.train_batch_size)
            # Samplers and collators may draw from the host's generator, which must stay the same on all ranks.
            with torch.random.fork_rng(devices=[]):
                self._built = zero_ext.initialize(config_params=config, **arguments)
        return self._built
