"""Chooses how many layers each stage gets."""

import functools
import itertools
import math
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

from zero_ext.budget.planner.costs import Block, StageCost
from zero_ext.budget.planner.search import Job, Mode, Plan, RankPlan, fit_rank, plan_for
from zero_ext.budget.planner.state import Weights
from zero_ext.plan.schedules import Placement

Partition = tuple[int, ...]

# Of two partitions of about the same speed the leaner is better: 4% less memory is worth 1% more time.
_WORTH_OF_MEMORY = 0.25
_TAKERS = 3  # the idlest ranks, and the emptiest, that are offered a layer


class Part(NamedTuple):
    block: Block
    weights: Weights
    all_weights: float = 0  # elements of a layer's matrices
    active_weights: float = 0  # of those, the ones that a token passes through


class ModelCost(NamedTuple):
    embedding: Part
    layers: tuple[Part, ...]
    head: Part
    tied: Weights  # in both the embedding and the head
    hidden: float  # bytes between two layers
    plain_head: Block = Block()  # with whole logits, and not the chunked loss


def total_weights(parts: Iterable[Part], tied: Weights) -> Weights:
    """``tied`` is what two of the parts share."""
    shared = Weights(-tied.trainable, -tied.frozen_bytes)
    return functools.reduce(Weights.plus, (part.weights for part in parts), shared)


def can_cut(model: ModelCost, stages: int) -> bool:
    """The first stage may hold the embedding alone, and the last the head. Any other needs a layer."""
    return stages <= len(model.layers) + 2


def plan_of(model: ModelCost, partition: Partition, mode: Mode, placement: Placement, job: Job) -> Plan:
    bounds = (0, *itertools.accumulate(partition))
    stages = [_stage(model, bounds, stage) for stage in range(placement.stages)]
    weights = [_weights(model, bounds, placement.stages_of(rank)) for rank in range(placement.ranks)]
    return plan_for(mode, placement, stages, weights, job)


def best_partition(model: ModelCost, mode: Mode, placement: Placement, job: Job) -> Partition:
    """Balance the stages by time, then move layers off the worst rank for as long as that helps."""
    kinds = tuple(map({part: kind for kind, part in enumerate(model.layers)}.__getitem__, model.layers))
    stages_of = [placement.stages_of(rank) for rank in range(placement.ranks)]
    fitted: dict[Any, RankPlan] = {}

    def ranks_for(bounds: Sequence[int]) -> list[RankPlan]:
        plans = []
        for rank, mine in enumerate(stages_of):
            if (key := (rank, *(kinds[bounds[stage] : bounds[stage + 1]] for stage in mine))) not in fitted:
                costs = [_stage(model, bounds, stage) for stage in mine]
                fitted[key] = fit_rank(mode, placement, rank, costs, _weights(model, bounds, mine), job)
            plans.append(fitted[key])
        return plans

    def score(bounds: Sequence[int]) -> tuple[list[float], float, list[float]]:
        ranks = ranks_for(bounds)
        excess, busy = [max(rank.load, 1) for rank in ranks], [rank.busy_seconds for rank in ranks]
        # A rank's stages make up for each other only in part: the schedule waits for the slowest stage.
        slowest = max(choice.forward + choice.backward for rank in ranks for choice in rank.choices)
        seconds = max(busy) + slowest * placement.stages_per_rank * job.num_micro_batches
        lean = 1 if math.isfinite(job.budgets[0]) else max(rank.peak for rank in ranks) ** _WORTH_OF_MEMORY
        return sorted(excess, reverse=True), seconds * lean, sorted(busy, reverse=True)

    bounds = _balanced(model, placement.stages)
    while True:
        ranks = ranks_for(bounds)
        by_time = sorted(range(placement.ranks), key=lambda rank: ranks[rank].busy_seconds)
        by_memory = sorted(range(placement.ranks), key=lambda rank: (ranks[rank].load, ranks[rank].peak))
        donors = sorted({*stages_of[by_time[-1]], *stages_of[by_memory[-1]]})
        takers = sorted({stage for rank in by_time[:_TAKERS] + by_memory[:_TAKERS] for stage in stages_of[rank]})
        if (moved := min([bounds, *_moves(bounds, donors, takers)], key=score)) == bounds:
            return tuple(stop - start for start, stop in itertools.pairwise(bounds))
        bounds = moved


def _moves(bounds: tuple[int, ...], donors: Sequence[int], takers: Sequence[int]) -> Iterator[tuple[int, ...]]:
    sizes = [stop - start for start, stop in itertools.pairwise(bounds)]
    for donor, taker in itertools.product(donors, takers):
        if donor != taker and sizes[donor] > (0 < donor < len(sizes) - 1):
            yield (0, *itertools.accumulate(size - (i == donor) + (i == taker) for i, size in enumerate(sizes)))


@functools.lru_cache(maxsize=16)
def _balanced(model: ModelCost, stages: int) -> tuple[int, ...]:
    """The bounds that give the least sum of the stages' squared times."""
    seconds = (part.block.forward + part.block.backward for part in (model.embedding, *model.layers, model.head))
    *at, total = itertools.accumulate(seconds)
    last = len(at) - 1
    if stages == 1:
        return 0, last
    ways: dict[int, tuple[float, tuple[int, ...]]] = {bound: (time**2, (0, bound)) for bound, time in enumerate(at)}
    for _ in range(stages - 2):
        ways = {
            bound: min(
                (cost + (at[bound] - at[end]) ** 2, (*path, bound)) for end, (cost, path) in ways.items() if end < bound
            )
            for bound in range(min(ways) + 1, last + 1)
        }
    return min((cost + (total - at[end]) ** 2, (*path, last)) for end, (cost, path) in ways.items())[1]


def _parts(model: ModelCost, bounds: Sequence[int], stage: int) -> list[Part]:
    layers = model.layers[bounds[stage] : bounds[stage + 1]]
    return [*[model.embedding] * (stage == 0), *layers, *[model.head] * (stage == len(bounds) - 2)]


def _stage(model: ModelCost, bounds: Sequence[int], stage: int) -> StageCost:
    blocks = tuple(part.block for part in _parts(model, bounds, stage))
    splits = stage > 0 and any(part.weights.trainable for part in (model.embedding, *model.layers[: bounds[stage]]))
    return StageCost(blocks, model.hidden * (stage > 0), model.hidden * (stage < len(bounds) - 2), splits)


def _weights(model: ModelCost, bounds: Sequence[int], stages: Sequence[int]) -> Weights:
    parts = [part for stage in stages for part in _parts(model, bounds, stage)]
    return total_weights(parts, model.tied if 0 in stages and len(bounds) - 2 in stages else Weights())
