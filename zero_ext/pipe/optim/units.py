"""The fixed order in which a stage's parameters are gathered and reduced.

Every replica goes through all of a stage's units in every pass, whichever branches its data takes and
even after it has failed. So their collectives always match, and no pass needs a vote.
"""

from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from zero_ext.pipe.runtime.stage import Stage, Unit


class StageUnits(NamedTuple):
    root: Unit  # whole through each of the stage's passes
    units: list[Unit]


def units_of(module: Any, stages: Sequence[Stage]) -> tuple[dict[int, StageUnits], Unit]:
    """Each stage's units, and the parameters that belong to no single stage."""
    own = [list(stage.parameters()) for stage in stages]
    holders = Counter(parameter for parameters in own for parameter in parameters)
    anywhere = [parameter for parameter in module.parameters() if not holders[parameter]]
    anywhere += getattr(module, "_external_params", {}).values()
    by_stage = {}
    for stage, parameters in zip(stages, own, strict=True):
        units = stage.units()
        uses = Counter([*(parameter for unit in units for parameter in unit), *anywhere, *anywhere])
        root = [parameter for parameter in dict.fromkeys(parameters + anywhere) if uses[parameter] != 1]
        by_stage[stage.index] = StageUnits(root, [[p for p in unit if uses[p] == 1] for unit in units])
    return by_stage, [parameter for parameter in module.parameters() if holders[parameter] != 1]


class Sweep:
    """One pass through ``units``, which are in the order of that pass."""

    def __init__(
        self, root: Unit, units: Sequence[Unit], enter: Callable[[Unit, Unit], None], leave: Callable[[Unit], None]
    ) -> None:
        """``enter`` gets a unit and the one after it."""
        self._root, self._units = root, [*units, [], []]
        self._enter, self._leave = enter, leave
        self.position, self.end = -1, len(units)
        self.is_broken = False  # a collective raised, and the replicas are out of step
        enter(root, self._units[0])

    def advance(self, target: int, must_stay: Callable[[Unit], bool] = lambda unit: False) -> None:
        while self.position < target:
            if self.position >= 0 and must_stay(self._units[self.position]):
                return
            self.is_broken = True
            if self.position >= 0:
                self._leave(self._units[self.position])
            self.position += 1
            self._enter(*self._units[self.position : self.position + 2])
            self.is_broken = False

    def finish(self) -> None:
        self.advance(self.end)
        self._leave(self._root)
