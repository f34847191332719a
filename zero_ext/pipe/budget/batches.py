"""The sizes of a step's micro-batches, which all ranks agree on before it starts."""

import itertools

from zero_ext import comm
from zero_ext.budget.measuring import size_of_inputs
from zero_ext.budget.planner.sizes import Size
from zero_ext.pipe.data import Feed
from zero_ext.tensors import size_of

# Of one micro-batch: for each kind that a replica has, the largest figures. Empty if it was not fetched ahead.
Sizes = tuple[Size, ...]


class Lookahead:
    def __init__(self, world: comm.Group, has_inputs: bool) -> None:
        self._world, self._has_inputs = world, has_inputs
        self._kinds: list[int] = []

    def sizes(self, feed: Feed, count: int, room: float) -> list[Sizes] | None:
        """Collective. It fetches micro-batches until they fill ``room`` bytes. None if a fetch has failed."""
        mine: list[Size] = []
        failed = False
        while self._has_inputs and len(mine) < count and room > 0 and not failed:
            if not (failed := (batch := feed.peek(len(mine))) is None):
                mine.append(size_of_inputs(batch[0]))
                room -= size_of(batch)
        unseen = count - len(mine) if self._has_inputs else 0
        mine += [Size()] * (count - len(mine))
        while True:
            new = max({size.kind for size in mine}.difference(self._kinds), default=0)
            table = (size if size.kind == kind else Size() for size in mine for kind in self._kinds)
            new, any_failed, unseen, *figures = self._world.max(new, failed, unseen, *itertools.chain(*table))
            if not new:
                break
            self._kinds.append(new)
        entries = map(Size, *[iter(figures)] * len(Size()))
        rows = [[*itertools.islice(entries, len(self._kinds))] for _ in range(count - unseen)]
        return None if any_failed else [tuple(size for size in row if size.kind) for row in rows] + [()] * unseen
