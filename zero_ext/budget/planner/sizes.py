"""The stages' costs for a micro-batch of any size, from those of the sizes that have been measured."""

import functools
import math
from collections.abc import Iterable
from typing import NamedTuple

from zero_ext.budget.planner.costs import Block, StageCost, combined

Costs = tuple[StageCost, ...]  # of every stage

_STRETCH = 1.06  # how much larger than a measured micro-batch another may be, and still not need measuring
_STEPS = 16  # distinct costs between two measured sizes


class Size(NamedTuple):
    """Of a micro-batch's inputs. Within one kind, no cost falls when one of the figures grows."""

    integers: int = 0  # elements, such as tokens
    floats: int = 0  # elements, such as pixels
    length: int = 0  # the longest dimension after the first
    unmasked: int = 0  # the ones in its masks, since some kernels leave out padding
    kept_logits: int = 0  # the tokens that get logits, if the call has a say in that
    counts: int = 0  # the product of its other integer arguments, which may be sizes too
    kind: int = 0  # plain, padded and packed rows take different kernels, and any of them may need the most

    def is_within(self, other: "Size", stretch: float = 1.0) -> bool:
        return self.kind == other.kind and all(a <= b * stretch for a, b in zip(self, other, strict=True))

    @property
    def elements(self) -> int:
        return self.integers + self.floats


def largest(costs: Iterable[Costs]) -> Costs:
    """Figure by figure."""
    return tuple(functools.reduce(lambda a, b: combined(a, b, max), stage) for stage in zip(*costs, strict=True))


class Measurements:
    """Every answer is an upper bound, as long as costs are convex in the size and at most quadratic."""

    def __init__(self) -> None:
        self.measured: dict[Size, Costs] = {}
        self._between: dict[tuple[Size, Size, int], Costs] = {}

    def covers(self, size: Size) -> bool:
        return any(size.is_within(known, _STRETCH) for known in self.measured)

    def fewest_elements(self, like: Size) -> int:
        return min(known.elements for known in self.measured if known.kind == like.kind)

    def at(self, size: Size) -> Costs:
        above = [known for known in self.measured if size.is_within(known)]
        if not above:
            return self._stretched(size)
        upper = min(above, key=lambda known: known.elements)
        below = [known for known in self.measured if known.is_within(upper) and known.elements < size.elements]
        if not below:
            return self.measured[upper]
        lower = max(below, key=lambda known: known.elements)
        way = max((mine - low) / (high - low) for mine, low, high in zip(size, lower, upper, strict=True) if high > low)
        if (key := (lower, upper, math.ceil(way * _STEPS))) not in self._between:
            share, pairs = key[2] / _STEPS, zip(self.measured[lower], self.measured[upper], strict=True)
            self._between[key] = tuple(_interpolated(*pair, share) for pair in pairs)
        return self._between[key]

    def _stretched(self, size: Size) -> Costs:
        def stretch(known: Size) -> float:
            return max(mine / theirs for mine, theirs in zip(size, known, strict=True) if theirs)

        nearest = min((known for known in self.measured if size.is_within(known, _STRETCH)), key=stretch)
        factor = stretch(nearest) ** 2
        return tuple(_scaled(stage, factor) for stage in self.measured[nearest])


def _interpolated(lower: StageCost, upper: StageCost, share: float) -> StageCost:
    """Tiles grow in number and not in size, so their costs are not convex. The upper ones stand for them."""
    between = combined(lower, upper, lambda low, high: low + share * (high - low))
    pairs = zip(between.blocks, upper.blocks, strict=True)
    return between._replace(blocks=tuple(block._replace(tiled=above.tiled) for block, above in pairs))


def _scaled(stage: StageCost, factor: float) -> StageCost:
    grown = combined(stage, stage, lambda figure, _: figure * factor)
    pairs = zip(grown.blocks, stage.blocks, strict=True)
    return grown._replace(blocks=tuple(_with_gradients(new, old.gradients) for new, old in pairs))


def _with_gradients(block: Block, gradients: float) -> Block:
    return block._replace(gradients=gradients, tiled=block.tiled and block.tiled._replace(gradients=gradients))
