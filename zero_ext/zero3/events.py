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

from zero_ext.zero3.params import Sharded, is_pinned

REQUIRED = (
    "deepspeed.runtime.engine:DeepSpeedEngine._zero3_consolidated_16bit_state_dict",
    "deepspeed.runtime.zero.parameter_offload:DeepSpeedZeRoOffload.partition_all_parameters",
    "deepspeed.runtime.zero.partition_parameters:Init._partition",
)

# Given the engine's module, and a name for the call if it changes the shards.
StepAside = Callable[[torch.nn.Module, str | None], AbstractContextManager[None]]


class EngineWatch:
    """``step_aside`` surrounds each call that needs every parameter sharded.

    ``store`` takes the place of ``partition(has_been_updated=True)`` for a pinned parameter.
    """

    def __init__(self, step_aside: StepAside, store: Callable[[Sharded], None]) -> None:
        self._step_aside, self._store = step_aside, store
        self._replaced: list[tuple[type, str, Any, Any]] = []
        self._wrap = functools.cache(self._wrap_event)
        self._wrap_partition = functools.cache(self._spare_pinned)

    def start(self) -> None:
        for owner, name, rewrite in _events():
            self._replace(owner, name, self._wrap(vars(owner)[name], rewrite))
        self._replace(Init, "_partition", self._wrap_partition(Init._partition))

    def stop(self) -> None:
        while self._replaced:
            owner, name, stock, ours = self._replaced.pop()
            if vars(owner)[name] is ours:  # otherwise someone has wrapped ours, which is harmless when idle
                setattr(owner, name, stock)

    def _replace(self, owner: type, name: str, ours: Any) -> None:
        self._replaced.append((owner, name, vars(owner)[name], ours))
        setattr(owner, name, ours)

    def _wrap_event(self, stock: Callable[..., Any], rewrite: str | None) -> Callable[..., Any]:
        @functools.wraps(stock)
        def event(owner: Any, *args: Any, **kwargs: Any) -> Any:
            with self._step_aside(owner.module, rewrite):
                return stock(owner, *args, **kwargs)

        return event

    def _spare_pinned(self, stock: Callable[..., None]) -> Callable[..., None]:
        @functools.wraps(stock)
        def partition(
            init: Init, param_list: Any, force: bool = False, has_been_updated: bool = False, **rest: Any
        ) -> None:
            for param in param_list:
                if not is_pinned(param):
                    stock(init, [param], force, has_been_updated, **rest)
                elif has_been_updated:
                    self._store(param)

        return partition


def _events() -> Iterator[tuple[type, str, str | None]]:
    yield DeepSpeedZeRoOffload, "partition_all_parameters", None
    yield DeepSpeedEngine, "save_checkpoint", None
    yield DeepSpeedEngine, "_zero3_consolidated_16bit_state_dict", None
    yield DeepSpeedEngine, "load_checkpoint", "load a checkpoint"
    for optimizer in (DeepSpeedZeroOptimizer_Stage3, *DeepSpeedZeroOptimizer_Stage3.__subclasses__()):
        if "step" in vars(optimizer):
            yield optimizer, "step", "take an optimizer step"
