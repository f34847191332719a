"""Schedules as data: pure functions that give one rank's actions in order.

Transfers are no part of a schedule; the planner derives them.
"""

import enum
import itertools
from collections import Counter, deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import NamedTuple, Protocol

from zero_ext.errors import ConfigError


class Pass(str, enum.Enum):
    FORWARD = "F"
    BACKWARD = "B"
    INPUT_BACKWARD = "I"
    WEIGHT_BACKWARD = "W"


F, B, I, W = Pass  # noqa: E741


class Action(NamedTuple):
    kind: Pass
    stage: int
    micro_batch: int


class StageMap(Protocol):
    """Where each pass runs. It is all that the planner and the verifier ask of a placement."""

    @property
    def stages(self) -> int: ...

    def rank_of(self, stage: int, micro_batch: int) -> int: ...


class Placement(NamedTuple):
    """Which rank of a pipeline holds which stage. Stages go round the ranks, or out and back in a V."""

    ranks: int
    stages_per_rank: int = 1
    v_shaped: bool = False
    slow_link_to: int | None = None  # a rank whose link to the rank before it the schedule may make room for

    @property
    def stages(self) -> int:
        return self.ranks * self.stages_per_rank

    def rank_of(self, stage: int, micro_batch: int = 0) -> int:
        return min(stage, self.stages - 1 - stage) if self.v_shaped else stage % self.ranks

    def stages_of(self, rank: int) -> tuple[int, ...]:
        return (rank, self.stages - 1 - rank) if self.v_shaped else tuple(range(rank, self.stages, self.ranks))

    def across(self, nodes: Sequence[int]) -> "Placement":
        """With each rank on the given node. Of several links between nodes, the middle one counts as slow."""
        crossings = [rank for rank in range(1, self.ranks) if nodes[rank] != nodes[rank - 1]]
        return self._replace(slow_link_to=crossings[len(crossings) // 2] if crossings else None)


# A step names a pass and a stage. Each stage takes its micro-batches in order, so the steps say it all.
Steps = list[tuple[Pass, int]]


def one_f_one_b(placement: Placement, num_micro_batches: int, rank: int) -> Steps:
    return _alternate(
        [(F, rank)] * num_micro_batches, [(B, rank)] * num_micro_batches, warm_up=placement.ranks - rank - 1
    )


def zb1p(placement: Placement, num_micro_batches: int, rank: int) -> Steps:
    """1F1B in which rank r delays r weight passes, to fill the wait at the end of the step.

    Stages before a slow link run one extra warm-up forward. Stages after it delay one more weight pass.
    """
    warm_up, kept = placement.ranks - rank - 1, rank
    if placement.slow_link_to is not None:
        warm_up, kept = (warm_up + 1, kept) if rank < placement.slow_link_to else (warm_up, kept + 1)
    steps: Steps = []
    backwards = itertools.count()
    for kind, _ in _alternate([(F, rank)] * num_micro_batches, [(B, rank)] * num_micro_batches, warm_up):
        steps += [(F, rank)] if kind is F else [(I, rank)] + [(W, rank)] * (next(backwards) >= kept)
    return steps + [(W, rank)] * min(kept, num_micro_batches)


def interleaved(placement: Placement, num_micro_batches: int, rank: int) -> Steps:
    """1F1B over rounds of one micro-batch per rank, each round passing through the rank's stages in turn."""
    ranks, mine = placement.ranks, placement.stages_of(rank)
    forwards = [(F, stage) for stage in mine for _ in range(ranks)] * (num_micro_batches // ranks)
    backwards = [(B, stage) for stage in reversed(mine) for _ in range(ranks)] * (num_micro_batches // ranks)
    return _alternate(forwards, backwards, warm_up=2 * (ranks - rank - 1) + (len(mine) - 1) * ranks)


def dualpipev(placement: Placement, num_micro_batches: int, rank: int) -> Steps:
    out, back = placement.stages_of(rank)
    later, so_far = placement.ranks - rank - 1, rank + 1
    fill = [(F, out)] * 2 * later + [(F, out), (F, back)] * so_far + [(I, back), (W, back), (F, back)] * later
    steady = [(F, out), (B, back), (F, back), (B, out)] * (num_micro_batches - placement.stages + so_far)
    last_forwards = [(B, back), (F, back), (B, out)] * later
    # The second half of these backward passes leaves its weight gradients for the idle time to come.
    last_backwards = [(B if index < so_far else I, stage) for index, stage in enumerate([back, out] * so_far)]
    deferred = deque(stage for kind, stage in last_backwards if kind is I)
    drain: Steps = []
    for _ in range(later):
        drain += [(W, deferred.popleft()), (I, out)]
        deferred.append(out)
    return fill + steady + last_forwards + last_backwards + drain + [(W, stage) for stage in deferred]


def zbv(placement: Placement, num_micro_batches: int, rank: int) -> Steps:
    """The zero-bubble V. The pattern needs 2 * ranks - 1 micro-batches; with fewer, the surplus steps fall away."""
    out, back = placement.stages_of(rank)
    rest = placement.ranks - rank
    turn_out, turn_back = [(I, out), (W, out)], [(F, back), (I, back), (W, back)]
    fill = [(F, out)] * (2 * rest - 1) + [(F, back), (F, out)] * rank + turn_back * rest
    steady = [(F, out), *turn_out, *turn_back] * (max(num_micro_batches, placement.stages - 1) - placement.ranks)
    drain = [(I, out), (I, back)] * rank + turn_out * rest + [(W, back)] * rank + [(W, out)] * rank
    return fill + steady + drain


def v_half(placement: Placement, num_micro_batches: int, rank: int) -> Steps:
    """One micro-batch's passes form a block that repeats every six slots.

    Going out the block takes two slots a rank and coming back one, which halves the time for which
    an activation lives. The input passes follow the same path a lag later: the shortest lag at which
    repeated blocks leave no bubble.
    """
    ranks = placement.ranks
    out, back = placement.stages_of(rank)
    going, returning = 2 * rank, 3 * ranks - 2 - rank
    lag = 3 * ranks - 1 if ranks % 2 else 3 * ranks + 2
    block = {(F, out): going, (F, back): returning, (I, back): lag + going, (I, out): lag + returning}
    passes = [
        step
        for _, step in sorted((slot + 6 * n, step) for step, slot in block.items() for n in range(num_micro_batches))
    ]
    # A weight pass follows at once. While it waits it holds gradients as well as activations.
    return [step for kind, stage in passes for step in ([(F, stage)] if kind is F else [(I, stage), (W, stage)])]


def forward_only(placement: Placement, num_micro_batches: int, rank: int) -> Steps:
    """Evaluation, for any placement: micro-batches start as densely as the ranks can take them."""

    def start(micro_batch: int) -> int:
        rounds, offset = divmod(micro_batch, placement.ranks)
        return 2 * micro_batch if placement.v_shaped else rounds * placement.stages + offset

    slots = sorted((start(n) + stage, stage) for stage in placement.stages_of(rank) for n in range(num_micro_batches))
    return [(F, stage) for _, stage in slots]


def _alternate(forwards: Steps, backwards: Steps, warm_up: int) -> Steps:
    pairs = itertools.zip_longest(forwards[warm_up:], backwards)
    return forwards[:warm_up] + [step for pair in pairs for step in pair if step]


def _one(placement: Placement) -> int:
    return 1


class Schedule(NamedTuple):
    """A schedule and its traits. No other file knows schedules by name."""

    steps: Callable[[Placement, int, int], Steps]
    module: str  # the kind of pipeline module whose placement it runs on
    needs_split_backward: bool = False  # it loses its point when every backward pass runs whole
    in_stock: bool = False  # DeepSpeed's own executor has it too
    fewest_micro_batches: Callable[[Placement], int] = _one
    micro_batches_multiple: Callable[[Placement], int] = _one

    def rounded_up(self, placement: Placement, num_micro_batches: int) -> int:
        """The next number of micro-batches that fills the schedule's pattern."""
        fitting = max(num_micro_batches, self.fewest_micro_batches(placement))
        return fitting + -fitting % self.micro_batches_multiple(placement)


_PLAIN, _INTERLEAVED, _V = "PipelineModule", "PipelineModule(stages_per_rank=2 or more)", "DualPipeVModule"

# The first schedule of each module is its default.
SCHEDULES = {
    "1f1b": Schedule(one_f_one_b, _PLAIN, in_stock=True),
    "zb1p": Schedule(zb1p, _PLAIN, needs_split_backward=True),
    "interleaved": Schedule(interleaved, _INTERLEAVED, micro_batches_multiple=lambda placement: placement.ranks),
    "dualpipev": Schedule(dualpipev, _V, in_stock=True, fewest_micro_batches=lambda placement: placement.stages),
    "zbv": Schedule(zbv, _V, needs_split_backward=True),
    "v_half": Schedule(v_half, _V, needs_split_backward=True),
}
EVALUATION = "evaluation"
RING = "ring"  # it has an engine of its own, in zero_ext.ring


def schedules_for(placement: Placement) -> list[str]:
    module = _V if placement.v_shaped else _PLAIN if placement.stages_per_rank == 1 else _INTERLEAVED
    return [name for name, schedule in SCHEDULES.items() if schedule.module == module]


def filled_by(num_micro_batches: int, placement: Placement) -> list[str]:
    """The placement's schedules whose pattern that many micro-batches fill."""
    names = schedules_for(placement)
    return [name for name in names if SCHEDULES[name].rounded_up(placement, num_micro_batches) == num_micro_batches]


def placement_for(name: str, ranks: int, stages_per_rank: int = 2) -> Placement:
    """The placement on which a schedule runs. ``stages_per_rank`` counts for interleaving alone."""
    module = SCHEDULES[name].module
    return Placement(ranks, {_PLAIN: 1, _INTERLEAVED: stages_per_rank, _V: 2}[module], module == _V)


def check_fit(name: str, placement: Placement, num_micro_batches: int) -> None:
    """Refuse, with the remedy, a schedule that does not fit the module or the number of micro-batches."""
    if name == RING:
        raise ConfigError("The schedule ring needs a plain module and zero_ext.pipeline.stages, at initialize.")
    if name not in (fitting := schedules_for(placement)):
        raise ConfigError(
            f"The schedule {name} needs a {SCHEDULES[name].module}, and the model is a {SCHEDULES[fitting[0]].module}. "
            f"Build that module, or set zero_ext.pipeline.schedule to {' or '.join(fitting)}."
        )
    schedule = SCHEDULES[name]
    if (rounded := schedule.rounded_up(placement, num_micro_batches)) != num_micro_batches:
        multiple = schedule.micro_batches_multiple(placement)
        needs = f"a multiple of {multiple}" if num_micro_batches % multiple else f"at least {rounded}"
        more, others = "" if num_micro_batches % multiple else " or more", filled_by(num_micro_batches, placement)
        instead = f", or zero_ext.pipeline.schedule to {others[0]}" if others else ""
        raise ConfigError(
            f"The schedule {name} needs {needs} micro-batches, and has {num_micro_batches}. "
            f"Set gradient_accumulation_steps to {rounded}{more}{instead}."
        )


def actions_of(name: str, placement: Placement, num_micro_batches: int, rank: int) -> list[Action]:
    """A step that does not fill the schedule's pattern, such as an epoch's last, leaves the surplus passes out."""
    if name == EVALUATION:
        steps = forward_only(placement, num_micro_batches, rank)
    else:
        steps = SCHEDULES[name].steps(placement, SCHEDULES[name].rounded_up(placement, num_micro_batches), rank)
    return [action for action in _numbered(steps) if action.micro_batch < num_micro_batches]


def all_actions(name: str, placement: Placement, num_micro_batches: int) -> list[list[Action]]:
    return [actions_of(name, placement, num_micro_batches, rank) for rank in range(placement.ranks)]


def _numbered(steps: Steps) -> Iterator[Action]:
    taken: Counter[tuple[Pass, int]] = Counter()
    for kind, stage in steps:
        counted_as = (I, W) if kind is B else (kind,)
        yield Action(kind, stage, taken[counted_as[0], stage])
        for part in counted_as:
            taken[part, stage] += 1


def unsplit(actions: Iterable[Action]) -> list[Action]:
    """The same order with every backward pass whole."""
    return [action._replace(kind=B) if action.kind is I else action for action in actions if action.kind is not W]
