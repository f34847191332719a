"""Builds and ends a Trainer's engines. Each ``train()`` gets a new one, so nothing that came before can change it."""

import copy
import functools
from collections.abc import Callable
from typing import Any

import deepspeed
import torch

from zero_ext import activation, patching
from zero_ext.config.source import SECTION, effective_settings
from zero_ext.hf.budget import expect_batches_of
from zero_ext.hf.entry import for_pooled_batches
from zero_ext.memory.hook import release_memory
from zero_ext.plan.schedules import RING
from zero_ext.trainer import refusals

_FOR_TRAINING = ("optimizer", "scheduler")


class Engines:
    def __init__(self, trainer: Any) -> None:
        self._trainer = trainer
        self._plugin = trainer.accelerator.state.deepspeed_plugin if trainer.is_deepspeed_enabled else None
        self._config: dict[str, Any] = self._plugin.deepspeed_config if self._plugin else {}
        settings = effective_settings(self._config)
        self.stages = settings.pipeline.stages if settings.enabled and settings.pipeline.enabled else None
        self._settings = settings
        # The first engine replaces each "auto" by a figure of its own run, such as the number of steps.
        self._scheduler = self._config.get("scheduler", {}).get("params", {})
        self._open_keys = [key for key, value in self._scheduler.items() if value == "auto"]

    @property
    def pools(self) -> bool:
        """Whether the ranks of a pipeline pool their batches. Under the ring, the parent's own steps run."""
        schedule = RING if self._settings.pipeline.needs_ring else self._settings.pipeline.schedule
        return bool(self.stages) and (schedule != RING if schedule else not refusals.need_of_ring(self._trainer))

    def prepare(self, stock_prepare: Callable[..., Any], *objects: Any, **kwargs: Any) -> Any:
        """``Accelerator.prepare``, which calls ``deepspeed.initialize`` when it is given the model."""
        if not any(item is self._trainer.model for item in objects):
            return stock_prepare(*objects, **kwargs)
        with patching.overridden(deepspeed, initialize=functools.partial(self._initialize, deepspeed.initialize)):
            return stock_prepare(*objects, **kwargs)

    def ensure_for_evaluation(self) -> None:
        """Unless there is an engine, build one with no optimizer. The parent can do that under ZeRO-3 alone."""
        trainer, engine = self._trainer, self._trainer.deepspeed
        if engine is not None and not getattr(engine, "is_destroyed", False):
            return
        self.end()
        set_aside = {key: self._config.pop(key) for key in _FOR_TRAINING if key in self._config}
        try:
            self._plugin.hf_ds_config.trainer_config_finalize(trainer.args, trainer.model, 0)  # type: ignore[union-attr]
            trainer.model_wrapped = trainer.deepspeed = trainer.accelerator.prepare(trainer.model)
        finally:
            self._config.update(set_aside)

    def end(self) -> None:
        """Leave the Trainer as it was before its first engine, apart from the weights."""
        trainer = self._trainer
        if trainer.deepspeed is None:
            return
        release_memory(trainer.deepspeed)
        trainer.model_wrapped, trainer.deepspeed = trainer.model, None
        for holder in (trainer, trainer.callback_handler):
            holder.optimizer = holder.lr_scheduler = None
        trainer.accelerator.free_memory()
        self._scheduler.update(dict.fromkeys(self._open_keys, "auto"))

    def _initialize(self, stock: Callable[..., Any], *, config_params: dict[str, Any], **arguments: Any) -> Any:
        config, args = copy.deepcopy(config_params), self._trainer.args
        trains = "optimizer" in arguments or "optimizer" in config
        if not trains and not self._plugin.hf_ds_config.is_zero3():  # type: ignore[union-attr]
            config["zero_optimization"] = {"stage": 0}  # the stages below 3 shard only what training needs
        with patching.overridden(deepspeed, initialize=stock):
            if self.stages and not self.pools:
                section = self._settings.model_dump(exclude_unset=True)
                config[SECTION] = {**section, "pipeline": {**section["pipeline"], "schedule": RING}}
            if not self.pools:
                return activation.initialize(config_params=config, **arguments)
            # The ranks of a pipeline pool their micro-batches, which keeps the global batch.
            config["gradient_accumulation_steps"] *= self._settings.pipeline.stage_count
            expect_batches_of(arguments["model"], self._trainer.train_dataset, args.train_batch_size)
            # Samplers and collators may draw from the host's generator, which must stay the same on all ranks.
            with torch.random.fork_rng(devices=[]), for_pooled_batches():
                results = activation.initialize(config_params=config, **arguments)
        results[0].measures_gradient_norm = True  # the Trainer logs it, with or without clipping
        return results
