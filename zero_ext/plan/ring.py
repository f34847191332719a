"""The ring schedule. Every rank brings one micro-batch, and all of them pass through the layers in a *wave*.

Micro-batch m belongs to rank m, its *caller*. Odd stages are the layers, and run on their owners. Even stages are the
model's own code between two layers, and run on the caller. A backward wave is a wave over the owners in reverse.
"""

import functools
import itertools
from collections.abc import Sequence
from typing import NamedTuple

from zero_ext.plan.collectives import with_gathers_and_reductions
from zero_ext.plan.lowering import Lowered, lower
from zero_ext.plan.routes import RoutedProgram, route
from zero_ext.plan.schedules import Action, F
from zero_ext.plan.verifier import prove


class RingPlacement(NamedTuple):
    ranks: int
    owners: tuple[int, ...]  # of each layer, in the order of the wave

    @property
    def stages(self) -> int:
        return 2 * len(self.owners) + 1

    def rank_of(self, stage: int, micro_batch: int = 0) -> int:
        return self.owners[stage // 2] if stage % 2 else micro_batch


def owners_of(chunks: Sequence[int], ranks: int) -> tuple[int, ...]:
    """``chunks`` has the number of layers in each. They are dealt to the ranks in turn."""
    return tuple(chunk % ranks for chunk, layers in enumerate(chunks) for _ in range(layers))


def lowered(placement: RingPlacement) -> Lowered:
    """Micro-batch m enters chunk c in round c + m. All ranks share that one order, so none can wait in a circle."""
    lengths = [len(list(run)) for _, run in itertools.groupby(placement.owners)]
    places = [(chunk, offset) for chunk, length in enumerate(lengths) for offset in range(length)] + [(len(lengths), 0)]

    def turn(action: Action) -> tuple[int, ...]:
        chunk, offset = places[action.stage // 2]
        return chunk + action.micro_batch, offset, action.stage % 2, action.micro_batch

    actions: list[list[Action]] = [[] for _ in range(placement.ranks)]
    every = (Action(F, stage, caller) for stage in range(placement.stages) for caller in range(placement.ranks))
    for action in sorted(every, key=turn):
        actions[placement.rank_of(action.stage, action.micro_batch)].append(action)
    return lower(actions, placement, None)


@functools.lru_cache(maxsize=16)
def wave_program(placement: RingPlacement, rank: int, is_sharded: bool) -> RoutedProgram:
    """Under ZeRO-2 and ZeRO-3, a layer is whole only while the micro-batches of one wave pass through it."""
    programs = lowered(placement).programs
    if is_sharded:
        programs = [with_gathers_and_reductions(program, placement.stages) for program in programs]
    prove(programs, placement, placement.ranks, training=False)
    return [route(item, placement, rank) if isinstance(item, Action) else item for item in programs[rank]]
