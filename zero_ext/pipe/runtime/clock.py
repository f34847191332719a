"""Knows what a rank is doing: for errors, for torch's profiler, for DeepSpeed's timers and for statistics."""

import enum
import itertools
import time
from collections import Counter
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from deepspeed.accelerator import get_accelerator
from torch.profiler import record_function


class Activity(str, enum.Enum):
    PREPARATION = "preparation of the step"
    FETCH = "fetch"
    BATCH = "preparation of the batch"
    FORWARD = "forward pass"
    LOSS = "loss"
    BACKWARD = "backward pass"
    INPUT_BACKWARD = "backward pass for the inputs"
    WEIGHT_BACKWARD = "backward pass for the weights"
    TRANSFER = "transfer"
    WAIT = "wait"
    GATHER = "gather"
    REDUCTION = "reduction"
    OPTIMIZER = "optimizer step"


def profiler_range(what: str, stage: int, micro_batch: int | None) -> AbstractContextManager[Any]:
    if not torch.autograd._profiler_enabled():
        return nullcontext()
    which = "" if micro_batch is None else f", micro-batch {micro_batch}"
    return record_function(f"zero_ext::{what} (stage {stage}{which})")


class Clock:
    """A step is an unbroken series of activities, each of which ends when the next begins.

    On a device they are timed by events, which are read only when someone asks for the figures.
    """

    def __init__(self, device: torch.device, timers: Any, stage: int) -> None:
        """``timers`` are DeepSpeed's, or None without ``wall_clock_breakdown``."""
        self._on_host, self._timers = device.type == "cpu", timers
        self.activity, self.stage = Activity.PREPARATION, stage
        self.micro_batch: int | None = None
        self._marks: list[tuple[Activity, int, Any]] = []
        self._last_step: list[tuple[Activity, int, Any]] = []
        self._spare_events: list[Any] = []
        self._profiling = False
        self._range: Any = None
        self._timer: Any = None

    def start_step(self) -> None:
        self._profiling = torch.autograd._profiler_enabled()
        self.begin(Activity.PREPARATION, self.stage, None)

    def begin(self, activity: Activity, stage: int, micro_batch: int | None, timer: str | None = None) -> None:
        self.activity, self.stage, self.micro_batch = activity, stage, micro_batch
        self._marks.append((activity, stage, time.perf_counter() if self._on_host else self._event()))
        if self._profiling or self._timers:
            self._close()
            self._range = profiler_range(activity.value, stage, micro_batch)
            self._range.__enter__()
            if timer and self._timers:
                self._timer = self._timers(timer)
                self._timer.start()

    def begin_loss(self) -> None:
        """Part of the forward pass, except in an error's message."""
        self.activity = Activity.LOSS

    def end_step(self, keep: bool) -> None:
        self.begin(Activity.WAIT, self.stage, None)
        self._close()
        if keep:
            self._marks, self._last_step = self._last_step, self._marks
        if not self._on_host:
            self._spare_events += [event for _, _, event in self._marks]
        self._marks.clear()

    def seconds(self) -> dict[tuple[Activity, int], float]:
        """Of the last step that was kept, by activity and stage. It waits for the device to finish that step."""
        totals: Any = Counter()
        if self._last_step and not self._on_host:
            self._last_step[-1][2].synchronize()
        for (activity, stage, start), (_, _, end) in itertools.pairwise(self._last_step):
            totals[activity, stage] += end - start if self._on_host else start.elapsed_time(end) / 1000
        return totals

    def _event(self) -> Any:
        event = self._spare_events.pop() if self._spare_events else get_accelerator().Event(enable_timing=True)
        event.record()
        return event

    def _close(self) -> None:
        if self._range is not None:
            self._range.__exit__(None, None, None)
        if self._timer is not None:
            self._timer.stop()
        self._range = self._timer = None
