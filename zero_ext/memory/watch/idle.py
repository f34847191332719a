"""Notices an engine that was replaced but not deleted. It wastes memory without making anything grow."""

import gc
import weakref
from dataclasses import dataclass
from typing import Any

from zero_ext._deepspeed import inventory
from zero_ext.memory.watch import findings
from zero_ext.memory.watch.census import holder_of

IDLE_STEPS = 40


@dataclass
class _Engine:
    reference: "weakref.ref[Any]"
    replaced_at: int | None = None
    """The step at which a newer engine was built, if this one has not run since."""
    has_run: bool = False


class IdleEngines:
    def __init__(self) -> None:
        self._engines: dict[int, _Engine] = {}

    def __bool__(self) -> bool:
        return any(engine.reference() is not None for engine in self._engines.values())

    def add(self, number: int, engine: Any, step: int) -> None:
        self._engines = {key: old for key, old in self._engines.items() if old.reference() is not None}
        for old in self._engines.values():
            # Engines that are built together, before any of them runs, are meant to live together.
            if old.has_run:
                old.replaced_at, old.has_run = step, False
        self._engines[number] = _Engine(weakref.ref(engine))

    def used(self, number: int) -> None:
        engine = self._engines[number]
        engine.replaced_at, engine.has_run = None, True

    def check(self, step: int) -> list[findings.Finding]:
        for old in self._engines.values():
            if old.replaced_at is not None and step - old.replaced_at >= IDLE_STEPS:
                old.replaced_at = None
                if (engine := old.reference()) is None:
                    continue
                size = sum(sizes.total() for sizes in inventory.held_bytes(engine).values())
                path = holder_of(id(engine), type(engine))
                if path is not None or not gc.isenabled():
                    for other in self._engines.values():  # one finding says enough
                        other.replaced_at = None
                    return [findings.of_idle_engine(path, size, IDLE_STEPS)]
        return []
