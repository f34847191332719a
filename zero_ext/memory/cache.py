"""Clears caches and collects garbage on the steps that the settings and the ranks' votes choose."""

import gc
import time
from collections.abc import Iterable
from typing import NamedTuple

import torch.distributed as dist

from zero_ext.config.settings import CacheSettings
from zero_ext.errors import warn
from zero_ext.memory.allocators import NAMES, Allocator
from zero_ext.memory.background_vote import BackgroundVote
from zero_ext.memory.pressure import BackOff, Gauge

VOTE_PERIOD_SECONDS = 1.0
"""Fast steps share one vote, so that its cost stays a small part of this time."""
MOST_STEPS_BETWEEN_VOTES = 100


class Clear(NamedTuple):
    reason: str
    caches: list[str]


class PressureVote:
    """Tells every rank, on the same step, which caches are under pressure on any of them."""

    def __init__(self, allocators: Iterable[Allocator]) -> None:
        self._gauges = [Gauge(allocator) for allocator in allocators]
        self._pressure = BackgroundVote((*NAMES, "step_microseconds"), "the vote on clearing caches")
        self._back_off = BackOff()
        self._told = False
        self._step = 0
        self._next_vote = 1
        self._last_vote = (0, time.monotonic())

    @property
    def backing_off(self) -> bool:
        return self._back_off.backing_off

    def after_step(self) -> Clear | None:
        self._step += 1
        pressed = self._pressure.read()
        clear = None if pressed is None else self._count(pressed)
        if self._step >= self._next_vote and not self._back_off.paused(self._step):
            self._vote()
        return clear

    def _vote(self) -> None:
        (step, then), now = self._last_vote, time.monotonic()
        self._last_vote = (self._step, now)
        pressed = {gauge.allocator.name: dist.get_rank() for gauge in self._gauges if gauge.under_pressure()}
        self._pressure.post({**pressed, "step_microseconds": round((now - then) / (self._step - step) * 1e6)})

    def _count(self, pressed: dict[str, int]) -> Clear | None:
        # Clocks differ between ranks, so the pace comes out of the vote too.
        step_seconds = max(pressed.pop("step_microseconds"), 1) / 1e6
        if not pressed:
            self._back_off.calm()
            gap = min(int(VOTE_PERIOD_SECONDS / step_seconds), MOST_STEPS_BETWEEN_VOTES)
            self._next_vote = self._step + gap
            return None
        reason = "pressure on " + " and ".join(f"rank {rank}'s {name} cache" for name, rank in pressed.items())
        if self.backing_off and not self._told:
            self._told = True
            if dist.get_rank() == 0:
                warn(
                    f"clearing does not end the {reason}, so clears will become rarer while it lasts. A step needs "
                    "this memory, or live tensors hold it. Lower the micro-batch size, try expandable_segments on "
                    'a GPU, or look for a leak with "watch": true.'
                )
        self._back_off.cleared(self._step)
        return Clear(reason, list(pressed))


class CachePolicy:
    def __init__(self, settings: CacheSettings, allocators: tuple[Allocator, ...]) -> None:
        self._settings = settings
        self._allocators = allocators
        self.vote = PressureVote(allocators) if settings.policy == "pressure" else None
        self.collections = 0
        if settings.policy != "off" and not allocators:
            warn(
                "the cache policy has no effect: tensors live on the host, and only glibc's own malloc can be made "
                'to return memory. Use the settings of the allocator in use, and set "cache": false.'
            )

    def after_step(self, step: int) -> Clear | None:
        """The clear that is due. ``step`` is the engine's count, which goes on after a checkpoint is loaded."""
        if self._settings.gc_every and step % self._settings.gc_every == 0:
            gc.collect()
            self.collections += 1
        if self._settings.every and step % self._settings.every == 0:
            # On an accelerator, pinning host memory anew at every interval would cost much and free nothing there.
            return Clear("interval", [allocator.name for allocator in self._allocators[:1]])
        return self.vote.after_step() if self.vote else None


def describe(settings: CacheSettings) -> list[str]:
    """The policy's item for the start-up line, if it does anything."""

    def every(steps: int) -> str:
        return "every step" if steps == 1 else f"every {steps} steps"

    details = ["pressure"] if settings.policy == "pressure" else []
    details += [every(settings.every)] if settings.every else []
    details += [f"gc {every(settings.gc_every)}"] if settings.gc_every else []
    return [f"cache ({', '.join(details)})"] if details else []
