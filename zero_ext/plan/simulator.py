"""Measures a schedule's bubble and peak of activations without a cluster."""

from typing import NamedTuple

from zero_ext.plan import schedules
from zero_ext.plan.lowering import TICKS, in_flight, lower
from zero_ext.plan.schedules import Action, Placement, all_actions


class Figures(NamedTuple):
    """A schedule on equal stages with free transfers, where a backward pass takes twice a forward pass."""

    starts: list[list[tuple[int, Action]]]
    ticks: int
    busy_ticks: int
    stages_in_flight: list[int]
    stages_per_rank: int

    @property
    def over_limit(self) -> float:
        return self.ticks / self.busy_ticks

    @property
    def bubble(self) -> float:
        return 1 - self.busy_ticks / self.ticks

    @property
    def peak_activations(self) -> float:
        """On the worst rank, in units of one micro-batch through all of that rank's layers."""
        return max(self.stages_in_flight) / self.stages_per_rank


def simulate(name: str, placement: Placement, num_micro_batches: int) -> Figures:
    schedules.check_fit(name, placement, num_micro_batches)
    actions = all_actions(name, placement, num_micro_batches)
    _, starts, ticks = lower(actions, placement, latency=0)
    busy = sum(TICKS[action.kind] for action in actions[0])
    return Figures(starts, ticks, busy, [max(in_flight(mine)) for mine in actions], placement.stages_per_rank)
