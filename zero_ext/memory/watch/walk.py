"""A bounded breadth-first walk over Python's objects, which finds the shortest path from a root to each.

A process has about a million objects, so the walk leaves the per-object work to the collector's C
functions. It remembers only the batch through which it reached an object, and works out the exact
parent for the few objects whose path is asked for. It runs none of the objects' own code.
"""

import gc
import time
from collections import deque
from collections.abc import Iterable, Iterator
from itertools import compress
from typing import Any

from zero_ext.memory.watch.roots import Root

MOST_OBJECTS = 2_000_000
MOST_SECONDS = 10.0
_BATCH = 128
_CROWD = 50_000


class Walk:
    """It holds everything that it has seen, so it must not outlive the census."""

    def __init__(self, wanted_types: set[type], barriers: Iterable[Any]) -> None:
        self.found: list[Any] = []
        self.classes: list[type] = []
        """Classes met on the way. Nearly everything can be reached through them, so they are not entered."""
        self.cut_short = False
        self._wanted_types = wanted_types
        self._reached_through: dict[int, Root | list[Any] | None] = dict.fromkeys(map(id, barriers))
        self._crowds: list[Any] = []
        self._parents: dict[int, dict[int, Any]] = {}
        self._deadline = time.monotonic() + MOST_SECONDS

    def unseen(self, things: list[Any]) -> list[Any]:
        return [thing for thing in things if id(thing) not in self._reached_through]

    def enter(self, roots: Iterable[Root]) -> None:
        self._spread([thing for root in roots for thing in self._admit(list(root.variables.values()), root)])

    def enter_crowds(self) -> None:
        """Huge containers, such as data sets, come last, so that they cannot use up the walk's budget."""
        while self._crowds and not self._exhausted():
            crowd = self._crowds.pop(0)
            self._spread(self._admit(_children([crowd])[-MOST_OBJECTS // 4 :], [crowd]))

    def path_to(self, thing: Any) -> tuple[Root, list[Any]]:
        """The root, and the objects from one of its variables down to ``thing``."""
        chain = [thing]
        while isinstance(source := self._reached_through[id(chain[-1])], list):
            if id(source) not in self._parents:
                self._parents[id(source)] = {id(child): one for one in source[::-1] for child in _children([one])}
            chain.append(self._parents[id(source)].get(id(chain[-1]), source[0]))  # another thread may have moved it
        assert source is not None
        return source, chain[::-1]

    def _spread(self, things: list[Any]) -> None:
        batches = deque(_batched(things))
        while batches and not self._exhausted():
            batch = batches.popleft()
            children = _children(batch)
            if len(children) <= _CROWD:
                batches.extend(_batched(self._admit(children, batch)))
            elif len(batch) > 1:
                batches.extendleft([batch[len(batch) // 2 :], batch[: len(batch) // 2]])
            else:
                self._crowds += batch

    def _admit(self, things: list[Any], source: Root | list[Any]) -> list[Any]:
        """Note the things not seen before, and return those that are to be entered."""
        seen = self._reached_through
        new = {id(thing): thing for thing in things if id(thing) not in seen}
        seen.update(dict.fromkeys(new, source))
        types = list(map(type, new.values()))
        self.found += compress(new.values(), map(self._wanted_types.__contains__, types))
        is_class = [issubclass(kind, type) for kind in types]
        self.classes += compress(new.values(), is_class)
        return [thing for thing, skip in zip(new.values(), is_class, strict=True) if not skip]

    def _exhausted(self) -> bool:
        self.cut_short |= len(self._reached_through) > MOST_OBJECTS or time.monotonic() > self._deadline
        return self.cut_short


def _children(things: list[Any]) -> list[Any]:
    return list(filter(gc.is_tracked, gc.get_referents(*things)))


def _batched(things: list[Any]) -> Iterator[list[Any]]:
    return (things[start : start + _BATCH] for start in range(0, len(things), _BATCH))
