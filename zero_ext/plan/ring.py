"""The ring's forward wave on paper, with one layer in each chunk. Caller c enters layer k at tick k + c."""

import itertools
from typing import NamedTuple


class WaveFigures(NamedTuple):
    callers: list[dict[int, int]]  # for each rank, whose batch it runs at each tick
    ticks: int
    transfers: int  # of all ranks


def simulate_wave(ranks: int, layers: int) -> WaveFigures:
    """Layers take one tick each, and transfers and the callers' own code none."""
    callers: list[dict[int, int]] = [{} for _ in range(ranks)]
    transfers = 0
    for caller in range(ranks):
        owners = [layer % ranks for layer in range(layers)]
        for layer, owner in enumerate(owners):
            callers[owner][layer + caller] = caller
        way = [caller, *owners, caller]
        transfers += sum(source != target for source, target in itertools.pairwise(way))
    return WaveFigures(callers, layers + ranks - 1, transfers)
