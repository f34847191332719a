"""Joins the cache policy, the watch, the monitor and the out-of-memory report to one engine."""

import gc
import logging
import weakref
from collections.abc import Collection
from typing import Any

from deepspeed import DeepSpeedEngine

from zero_ext import holdings
from zero_ext.config.settings import CacheSettings, Settings
from zero_ext.engine_view import Engine
from zero_ext.errors import ZeroExtError, warn
from zero_ext.memory import allocators, cache, inventory, lifetime, oom, steps
from zero_ext.memory.host import resident_bytes
from zero_ext.memory.monitor import MonitorFeed
from zero_ext.memory.watch.watch import watch_for

_logger = logging.getLogger("zero_ext")
_engines: "weakref.WeakSet[Engine]" = weakref.WeakSet()


class StepHook:
    def __init__(self, engine: Engine, settings: Settings) -> None:
        self.items = cache.describe(settings.cache) + ["watch"] * settings.watch.enabled
        self.policy = cache.CachePolicy(settings.cache, allocators.present())
        self.watch = watch_for(settings.watch) if settings.watch.enabled else None
        self._activity = self.watch.add_engine(engine) if self.watch else None
        self._feed = MonitorFeed() if self.items and engine.monitor.enabled else None
        self._reading_failed = False
        self.clears = 0
        self.released_bytes = 0

    def used(self) -> None:
        if self._activity:
            self._activity.note_use()

    def stepped(self, engine: Engine) -> None:
        lifetime.forget_unfinished_forwards(engine)
        lifetime.forget_finished_graphs(engine)
        holdings.after_step()
        if self.watch:
            self.used()
            self.watch.advance(engine.global_steps)
        if due := self.policy.after_step(engine.global_steps):
            self.clear(due.reason, due.caches)
        if self.watch or self._feed:
            figures = self._read_figures()
            if self._feed:
                self._feed.after_step(engine, {**figures, "cache_clears": self.clears})
            if self.watch and figures:
                self.watch.sample(figures)

    def failed(self, engine: Engine, error: BaseException) -> None:
        _report_out_of_memory(error)
        lifetime.forget_unfinished_forwards(engine)

    def destroyed(self, engine: Engine) -> None:
        lifetime.forget_unfinished_forwards(engine)
        lifetime.forget_model(engine)

    def clear(self, reason: str, caches: Collection[str]) -> None:
        released = sum(_clear(allocator) for allocator in allocators.present() if allocator.name in caches)
        self.clears += 1
        self.released_bytes += released
        if self.watch:
            self.watch.record("clear", reason=reason, released_bytes=released)

    def _read_figures(self) -> dict[str, int]:
        try:
            return allocators.figures(allocators.present())
        except Exception as error:  # figures are never worth a training run
            if not self._reading_failed:
                self._reading_failed = True
                warn(f"cannot read the memory figures ({error!r}). Training goes on without them.")
            return {}


def _clear(allocator: allocators.Allocator) -> int:
    """The bytes given back. The heap's cached bytes are an estimate, so there the kernel's count is used."""

    def held() -> int:
        return resident_bytes() if allocator.name == "heap" else allocator.usage().cached

    before = held()
    allocator.clear()
    return max(before - held(), 0)


def attach(engine: Engine, settings: Settings) -> list[str]:
    """Collective. Returns this part's items for the start-up line."""
    hook = StepHook(engine, settings)
    steps.observe(engine, hook)
    lifetime.make_collectable(engine)
    lifetime.free_saved_copies(engine)
    _engines.add(engine)
    holdings.observe_errors(_report_out_of_memory)
    return hook.items


def memory_stats(engine: Engine) -> dict[str, Any]:
    """This rank's figures, in a plain dict. It involves no other rank and does not wait for the device."""
    hook = _hook_of(engine, "memory_stats")
    return {
        "steps": engine.global_steps,
        "cache_clears": hook.clears,
        "cache_released_bytes": hook.released_bytes,
        "backing_off": hook.policy.vote is not None and hook.policy.vote.backing_off,
        "gc_collections": hook.policy.collections,
        "allocator_retries": sum(allocator.retries() for allocator in allocators.present()),
        **{f"{kind}_bytes": sizes.total() for kind, sizes in inventory.held_bytes(engine).items()},
        **allocators.figures(allocators.present()),
        "findings": list(hook.watch.findings) if hook.watch else [],
    }


def release_memory(engine: Engine) -> None:
    """Drop cached ZeRO-3 parameters, collect garbage and empty every allocator's cache.

    Call it on all ranks: under ZeRO-3, a rank that alone has dropped a parameter would wait for ever to fetch it.
    """
    hook = _hook_of(engine, "release_memory")
    if inventory.inside_stock_gather(engine):
        warn("release_memory was called inside DeepSpeed's own GatheredParameters, so it drops no parameter.")
    else:
        inventory.release_cached_parameters(engine)
    gc.collect()
    hook.clear("release_memory", allocators.NAMES)


def _hook_of(engine: Engine, caller: str) -> StepHook:
    if not isinstance(engine, DeepSpeedEngine):
        raise ZeroExtError(
            f"{caller} takes the engine, not a {type(engine).__name__}. That is the first result of initialize(), "
            "the model that Accelerate's prepare() returns, or a Trainer's model_wrapped."
        )
    # A stock engine has no hook, and gets one that counts nothing.
    return steps.observer_of(engine) or StepHook(engine, Settings(cache=CacheSettings(policy="off")))


def _report_out_of_memory(error: BaseException) -> None:
    try:
        if oom.is_new_out_of_memory(error):
            engines = list(_engines)
            report = oom.describe(engines)
            _logger.error("zero_ext: %s", report)
            for watch in {steps.observer_of(engine).watch for engine in engines} - {None}:
                watch.record("out_of_memory", message=report)
    except Exception as trouble:  # the user's error must come through as it is
        _logger.error("zero_ext: cannot list what is held: %r", trouble)
