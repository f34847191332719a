"""Tells sustained growth from the ups and downs that varying batches cause.

Steps are grouped into blocks, and a figure's floor is its least value in a block. A leak lifts the
floor; a long batch lifts only the ceiling.
"""

from collections import deque
from collections.abc import Mapping
from typing import NamedTuple

COUNTS = ("tensors", "graphs")
"""All other figures are bytes."""
BLOCKS = 4
LEAST_NEW_TENSORS = 3
LEAST_BYTES_A_STEP = 2048


class _Range(NamedTuple):
    floor: int
    ceiling: int


class Trend:
    def __init__(self, block_steps: int) -> None:
        self.block_steps = block_steps
        self._blocks: deque[dict[str, _Range]] = deque(maxlen=BLOCKS)
        self._open_block: dict[str, _Range] = {}
        self._steps = 0

    def add(self, sample: Mapping[str, int]) -> bool:
        """Whether the sample completes a block."""
        for name, value in sample.items():
            seen = self._open_block.get(name)
            if seen is None:
                self._open_block[name] = _Range(value, value)
            elif not seen.floor <= value <= seen.ceiling:
                self._open_block[name] = _Range(min(seen.floor, value), max(seen.ceiling, value))
        self._steps += 1
        if self._steps % self.block_steps:
            return False
        self._blocks.append(self._open_block)
        self._open_block = {}
        return True

    def rates(self) -> dict[str, float]:
        """The growth per step of each figure that has kept growing over the last blocks."""
        if len(self._blocks) < BLOCKS:
            return {}
        series = {name: [block[name] for block in self._blocks] for name in self._blocks[-1]}
        steps = (BLOCKS - 1) * self.block_steps
        rates = {name: (ranges[-1].floor - ranges[0].floor) / steps for name, ranges in series.items()}
        return {
            name: rate
            for name, rate in rates.items()
            if (_count_grows(series[name]) if name in COUNTS else rate >= LEAST_BYTES_A_STEP and _grows(series[name]))
        }

    def has_risen(self, name: str) -> bool:
        """Whether the floor is higher in the last block than in the first."""
        return self._blocks[-1][name].floor > self._blocks[0][name].floor


def _count_grows(ranges: list[_Range]) -> bool:
    """A count does not depend on the batch's size, and may rise in stairs."""
    first, second, third, fourth = (block.floor for block in ranges)
    return first < third and second < fourth and fourth - first >= LEAST_NEW_TENSORS


def _grows(ranges: list[_Range]) -> bool:
    """Every floor is higher than the last, and has left the range of two blocks before."""
    first, second, third, fourth = ranges
    rising = first.floor < second.floor < third.floor < fourth.floor
    return rising and third.floor > first.ceiling and fourth.floor > second.ceiling
