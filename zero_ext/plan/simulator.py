"""Measures a schedule's bubble and peak of activations without a cluster."""

from collections import deque
from collections.abc import Sequence
from typing import NamedTuple

from zero_ext.plan import ring, schedules
from zero_ext.plan.lowering import TICKS, Exchange, Program, Transfer, in_flight, lower
from zero_ext.plan.schedules import Action, Placement, all_actions
from zero_ext.plan.verifier import prove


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


class WaveFigures(NamedTuple):
    starts: list[list[tuple[float, Action]]]  # of the layers' passes
    time: float
    transfers: int  # of all ranks


def simulate_wave(placement: ring.RingPlacement, layer_time: float, transfer_time: float) -> WaveFigures:
    """Proves the plan that the ring runs, and plays it with equal layers. The callers' own code takes no time."""
    programs = ring.lowered(placement).programs
    prove(programs, placement, placement.ranks, training=False)
    return _play(programs, layer_time, transfer_time)


def _play(programs: Sequence[Program], layer_time: float, transfer_time: float) -> WaveFigures:
    """A rank computes nothing during an exchange. Its link carries one transfer at a time in each direction."""
    remaining, clocks = [deque(program) for program in programs], [0.0] * len(programs)
    starts: list[list[tuple[float, Action]]] = [[] for _ in programs]
    posted: dict[Transfer, dict[int, float]] = {}  # when each end was ready

    def advance(rank: int, item: Action | Exchange) -> bool:
        if isinstance(item, Action):
            if item.stage % 2:
                starts[rank].append((clocks[rank], item))
                clocks[rank] += layer_time
            return True
        for transfer in item.sends + item.receives:
            posted.setdefault(transfer, {})[rank] = clocks[rank]
        if any(len(posted[transfer]) < 2 for transfer in item.sends + item.receives):
            return False
        for direction in item:
            end = 0.0
            for ready in sorted(max(posted[transfer].values()) for transfer in direction):
                end = max(end, ready) + transfer_time
            clocks[rank] = max(clocks[rank], end)
        return True

    while any(remaining):
        for rank, mine in enumerate(remaining):
            while mine and advance(rank, mine[0]):  # type: ignore[arg-type]
                mine.popleft()
    return WaveFigures(starts, max(clocks), len(posted))
