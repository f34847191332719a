"""Watches, only while a gather is open, the calls by which DeepSpeed drops or rewrites whole parameters."""

import functools
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from typing import Any

import torch
from deepspeed.runtime.engine import DeepSpeedEngine
from deepspeed.runtime.zero.parameter_offload import DeepSpeedZeRoOffload
from deepspeed.runtime.zero.partition_parameters import Init
from deepspeed.runtime.zero.stage3 import DeepSpeedZeroOptimizer_Stage3

from zero_ext.patching import Patches
from zero_ext.zero3.params import Sharded, is_pinned

OPTIMIZER_STEP = "take an optimizer step"

# Given the engine's module, and a name for the call if it changes the shards.
StepAside = Callable[[torch.nn.Module, str | None], AbstractContextManager[None]]


class EngineWatch:
    """``step_aside`` surrounds each call that needs every parameter sharded.

    ``store`` takes the place of ``partition(has_been_updated=True)`` for a pinned parameter.
    """

    def __init__(self, step_aside: StepAside, store: Callable[[Sharded], None]) -> None:
        self._step_aside, self._store = step_aside, store
        self._patches = Patches()

    def start(self) -> None:
        for owner, name, rewrite in _events():
            self._patches.wrap(owner, name, functools.partial(self._event, rewrite))
        self._patches.wrap(Init, "_partition", self._partition)

    def stop(self) -> None:
        self._patches.undo()

    def _event(self, rewrite: str | None, stock: Callable[..., Any], owner: Any, /, *args: Any, **kwargs: Any) -> Any:
        with self._step_aside(owner.module, rewrite):
            return stock(owner, *args, **kwargs)

    def _partition(
        self,
        stock: Callable[..., None],
        init: Init,
        param_list: Any,
        force: bool = False,
        has_been_updated: bool = False,
        **rest: Any,
    ) -> None:
        for param in param_list:
            if not is_pinned(param):
                stock(init, [param], force, has_been_updated, **rest)
            elif has_been_updated:
                self._store(param)


def _events() -> Iterator[tuple[type, str, str | None]]:
    yield DeepSpeedZeRoOffload, "partition_all_parameters", None
    yield DeepSpeedEngine, "save_checkpoint", None
    yield DeepSpeedEngine, "_zero3_consolidated_16bit_state_dict", None
    yield DeepSpeedEngine, "load_checkpoint", "load a checkpoint"
    for optimizer in (DeepSpeedZeroOptimizer_Stage3, *DeepSpeedZeroOptimizer_Stage3.__subclasses__()):
        if "step" in vars(optimizer):
            yield optimizer, "step", OPTIMIZER_STEP
