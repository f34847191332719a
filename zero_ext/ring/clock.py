"""What a rank spends a step on, for ``pipeline_stats``, torch's profiler and the line that sums up the first steps."""

import itertools
import time
from collections import Counter
from typing import Any

import torch
from deepspeed.accelerator import get_accelerator

from zero_ext.pipe.runtime.clock import Activity, profiler_range

_MOST_MARKS = 2**16  # a script that never steps must not fill the memory


class StepClock:
    """It takes the host's time. With ``times_device``, the steps that follow record events on the device."""

    def __init__(self, device: torch.device, stage: int) -> None:
        self._has_events = device.type != "cpu"
        self._stage = stage
        self.times_device = False
        self.is_paused = False  # evaluation is no part of a step
        self.activity = Activity.PREPARATION
        self._records_events = False
        self._marks: list[tuple[Activity, Any]] = []
        self._last_step: list[tuple[Activity, Any]] = []
        self._is_profiling = False
        self._range: Any = None

    def begin(self, activity: Activity) -> None:
        self.activity = activity
        if self._is_profiling:
            self._name_range(activity)
        if not self.is_paused:
            self._marks.append((activity, self._event() if self._records_events else time.perf_counter()))

    def begin_call(self, activity: Activity, counts: bool) -> None:
        self.is_paused = not counts or len(self._marks) > _MOST_MARKS
        self._is_profiling = torch.autograd._profiler_enabled()
        self.begin(activity)

    def end_call(self) -> None:
        """What the script does between its calls, such as the loss, counts as computing."""
        self.begin(Activity.FORWARD)
        self._name_range(None)
        self._is_profiling = self.is_paused = False

    def end_step(self) -> None:
        self.begin(Activity.WAIT)
        self._last_step = self._marks
        self._marks = []
        self._records_events = self.times_device and self._has_events

    def seconds(self) -> Counter[Activity]:
        """Of the last step. It waits for the device to finish that step."""
        totals = Counter[Activity]()
        for (activity, start), (_, end) in itertools.pairwise(self._last_step):
            if not isinstance(end, float):
                end.synchronize()
            totals[activity] += end - start if isinstance(end, float) else start.elapsed_time(end) / 1000
        return totals

    def _event(self) -> Any:
        event = get_accelerator().Event(enable_timing=True)
        event.record()
        return event

    def _name_range(self, activity: Activity | None) -> None:
        if self._range is not None:
            self._range.__exit__(None, None, None)
        self._range = None if activity is None else profiler_range(activity.value, self._stage, None)
        if self._range is not None:
            self._range.__enter__()
