"""Notices an engine that was replaced but not deleted. It wastes memory without making anything grow."""

import gc
import weakref
from dataclasses import dataclass

from zero_ext.engine_view import Engine
from zero_ext.memory import inventory
from zero_ext.memory.watch import findings
from zero_ext.memory.watch.census import holder_of

IDLE_STEPS = 40


@dataclass
class Activity:
    engine: "weakref.ref[Engine]"
    replaced_at: int | None = None
    """The step at which a newer engine was built, if this one has not run since."""
    has_run: bool = False

    def note_use(self) -> None:
        self.replaced_at, self.has_run = None, True


class IdleEngines:
    def __init__(self) -> None:
        self._activities: list[Activity] = []

    def any_alive(self) -> bool:
        return any(activity.engine() is not None for activity in self._activities)

    def add(self, engine: Engine, step: int) -> Activity:
        self._activities = [old for old in self._activities if old.engine() is not None]
        for old in self._activities:
            # Engines that are built together, before any of them runs, are meant to live together.
            if old.has_run:
                old.replaced_at, old.has_run = step, False
        self._activities.append(Activity(weakref.ref(engine)))
        return self._activities[-1]

    def check(self, step: int) -> list[findings.Finding]:
        for old in self._activities:
            if old.replaced_at is None or step - old.replaced_at < IDLE_STEPS:
                continue
            old.replaced_at = None
            if (engine := old.engine()) is None:
                continue
            path = holder_of(id(engine), type(engine))
            if path is not None or not gc.isenabled():
                for other in self._activities:  # one finding says enough
                    other.replaced_at = None
                size = sum(sizes.total() for sizes in inventory.held_bytes(engine).values())
                return [findings.of_idle_engine(path, size, IDLE_STEPS)]
        return []
