"""What one micro-batch costs in one stage, in seconds and bytes, for each choice of how to save memory."""

import bisect
import functools
import itertools
import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

from zero_ext.budget import policy

# A weight pass that runs on its own reads activations and gradients from memory a second time.
_SPLIT_OVERHEAD = 1.1


class Block(NamedTuple):
    """A layer, or the work before a stage's first layer or after its last. Times are seconds, the rest bytes."""

    forward: float = 0.0
    input_backward: float = 0.0
    weight_backward: float = 0.0
    input: float = 0  # all that it keeps if it is recomputed
    saved: float = 0  # what it keeps otherwise, with the next two
    saved_input: float = 0
    saved_output: float = 0
    peak: float = 0  # the most that its own two passes hold, with what it keeps
    deferred: float = 0  # held from an input pass until the weight pass
    gradients: float = 0  # of its weights
    movable: float = 0  # of its input, which can wait in host memory
    may_keep: bool = True
    may_recompute: bool = False
    tiled: "Block | None" = None  # with its MLP and norms in tiles, if that changes anything

    @property
    def backward(self) -> float:
        return self.input_backward + self.weight_backward


class StageCost(NamedTuple):
    blocks: tuple[Block, ...]
    input: float  # bytes that it receives
    output: float  # bytes that it sends on
    splits: bool  # its input needs a gradient, without which the weight pass is the whole backward pass


def combined(one: StageCost, other: StageCost, mix: Callable[[float, float], float]) -> StageCost:
    """Two costs of the same stage made into one, figure by figure."""

    def mixed(a: Block, b: Block) -> Block:
        tiled = (a.tiled or b.tiled) and mixed(*((each.tiled or each)._replace(tiled=None) for each in (a, b)))
        return Block._make(
            (*map(mix, a[:-3], b[:-3]), a.may_keep & b.may_keep, a.may_recompute & b.may_recompute, tiled)
        )

    blocks = tuple(mixed(*pair) for pair in zip(one.blocks, other.blocks, strict=True))
    return StageCost(blocks, mix(one.input, other.input), mix(one.output, other.output), one.splits or other.splits)


class Link(NamedTuple):
    """The slowest link between two ranks."""

    bytes_per_second: float = math.inf
    latency: float = 0.0

    def seconds(self, size: float) -> float:
        return self.latency + size / self.bytes_per_second


class Device(NamedTuple):
    """Nominal rates. Plans use no measured ones, so that a job gets the same plan every time."""

    flops: float
    bytes_per_second: float
    link: Link
    has_host: bool  # whose memory is not its own
    host_bytes_per_second: float = 20e9

    def seconds(self, flops: float, moved_bytes: float) -> float:
        return flops / self.flops + moved_bytes / self.bytes_per_second


CPU = Device(6e10, 8e9, Link(1.25e9, 1e-4), has_host=False)
GPU = Device(4e14, 1.5e12, Link(12.5e9, 2e-5), has_host=True)


def nominal_device(kind: str) -> Device:
    return CPU if kind == "cpu" else GPU


class Memory(NamedTuple):
    """One micro-batch's bytes in a stage."""

    held: float  # between its forward and its backward pass
    deferred: float  # between its input and its weight pass
    peak: float  # during a forward or a backward pass
    first_peak: float  # the same, with the weight gradients that the step's first backward pass allocates
    split_peak: float  # during an input or a weight pass


class Choice(NamedTuple):
    """A stage with the blocks at the positions ``recomputed`` recomputed."""

    recomputed: frozenset[int]
    forward: float
    backward: float
    input_backward: float
    weight_backward: float
    memory: Memory
    is_tiled: bool
    is_offloaded: bool  # the inputs of the recomputed blocks wait in host memory

    @property
    def saves_memory(self) -> bool:
        return bool(self.recomputed) or self.is_tiled


def choice(stage: StageCost, recomputed: frozenset[int], is_tiled: bool = False, is_offloaded: bool = False) -> Choice:
    kept, shared = [], 0.0
    for position, block in enumerate(stage.blocks):
        again = position in recomputed
        # A tensor between two blocks counts once, though both keep it.
        shared = max(shared, block.movable * (again and is_offloaded))
        kept.append((block.input if again else block.saved) - min(shared, block.input if again else block.saved_input))
        shared = 0 if again else block.saved_output

    held = sum(kept)
    before = held + is_offloaded * max((stage.blocks[p].movable for p in recomputed), default=0)  # one is on its way
    peak = first_peak = split_peak = gradients = deferred = 0.0
    for block, own in zip(reversed(stage.blocks), reversed(kept), strict=True):
        before -= own
        gradients += block.gradients
        peak = max(peak, before + block.peak)
        first_peak = max(first_peak, before + block.peak + gradients)
        split_peak = max(split_peak, before + deferred + max(block.peak, block.deferred + block.input))
        deferred += block.deferred

    forward, weights = sum(b.forward for b in stage.blocks), sum(b.weight_backward for b in stage.blocks)
    inputs = sum(b.input_backward for b in stage.blocks) + sum(stage.blocks[p].forward for p in recomputed)
    if not stage.splits:
        memory = Memory(held, held, peak, first_peak, peak)
        return Choice(recomputed, forward, inputs + weights, 0.0, inputs + weights, memory, is_tiled, is_offloaded)
    memory = Memory(held, deferred, peak, first_peak, split_peak)
    return Choice(
        recomputed, forward, inputs + weights, inputs, weights * _SPLIT_OVERHEAD, memory, is_tiled, is_offloaded
    )


class Ladder:
    """Choices from the fastest up. Each rung recomputes one more layer, which frees the most bytes per second."""

    def __init__(self, stage: StageCost, is_tiled: bool = False, is_offloaded: bool = False) -> None:
        stage = stage._replace(blocks=tuple(block.tiled or block for block in stage.blocks)) if is_tiled else stage
        self._stage, self._order, self._ways = stage, _recomputation_order(stage.blocks), (is_tiled, is_offloaded)
        self._always = frozenset(position for position, block in enumerate(stage.blocks) if not block.may_keep)
        self._rungs: dict[int, Choice] = {}
        self.top = len(self._order)

    def at(self, rung: int) -> Choice:
        if rung not in self._rungs:
            self._rungs[rung] = choice(self._stage, self._always.union(self._order[:rung]), *self._ways)
        return self._rungs[rung]

    def lowest(self, fits: Callable[[Choice], bool]) -> Choice:
        """The top if none fits. No rung needs more memory than the one below it."""
        return self.at(bisect.bisect_left(range(self.top), True, key=lambda rung: fits(self.at(rung))))


class Choices:
    """All of a stage's ladders."""

    def __init__(self, stage: StageCost) -> None:
        self._can_tile = any(block.tiled for block in stage.blocks)
        self._can_offload = any(block.movable for block in stage.blocks)
        ways = itertools.product(sorted({False, self._can_offload}), sorted({False, self._can_tile}))
        self._ladders = {(offloaded, tiled): Ladder(stage, tiled, offloaded) for offloaded, tiled in ways}

    def leanest(self, size: Callable[[Choice], float] = lambda choice: choice.memory.peak) -> Choice:
        return min((ladder.at(ladder.top) for ladder in self._ladders.values()), key=size)

    def within(self, room: float, size: Callable[[Choice], float]) -> Choice | None:
        """What the policy chooses, with the fewest recomputed layers that fit. None if nothing does."""
        plain = self._ladders[False, False]
        if size(plain.at(0)) <= room:
            return plain.at(0)
        tops = {way: size(ladder.at(ladder.top)) for way, ladder in self._ladders.items()}
        offloads = self._can_offload
        tiles = self._can_tile and tops[False, True] < tops[False, False]
        rise = tops[offloads, tiles]
        for_whole_layers = max(tops[offloaded, False] - tops[offloaded, tiles] for offloaded in (False, offloads))
        chosen = policy.choose(policy.Need(rise, tops[False, tiles] - rise, for_whole_layers), room)
        way = chosen.is_offloaded and offloads, chosen.is_tiled and tiles
        if tops[way] > room:  # savings need not add up
            way = min(tops, key=tops.__getitem__)
        return self._ladders[way].lowest(lambda one: size(one) <= room) if tops[way] <= room else None


choices_of = functools.lru_cache(maxsize=4096)(Choices)


def _recomputation_order(blocks: Sequence[Block]) -> list[int]:
    """Of layers that are about alike the first goes first: it is recomputed after the others have been freed."""
    worth = {
        position: (block.saved - block.input) / max(block.forward, 1e-9)
        for position, block in enumerate(blocks)
        if block.may_keep and block.may_recompute and block.saved > block.input
    }
    best = max(worth.values(), default=1.0)
    return sorted(worth, key=lambda position: (int(math.log2(best / worth[position])), position))
