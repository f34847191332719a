"""The votes that keep the ranks in step. Each says what it wants next, and a failure on one is heard by all."""

import enum
import weakref
from collections.abc import Sequence
from typing import NamedTuple

import torch

from zero_ext import comm
from zero_ext.errors import ZeroExtError
from zero_ext.pipe.runtime import failure
from zero_ext.pipe.runtime.clock import Activity
from zero_ext.pipe.runtime.failure import Failure, Place
from zero_ext.ring.calls.messages import Want, Wish, pack, unpack
from zero_ext.ring.clock import StepClock
from zero_ext.ring.update.gradients import Gradients
from zero_ext.ring.weights import reads
from zero_ext.ring.weights.store import Store
from zero_ext.wording import named_ranks

_CALLS = "the model, its backward pass and engine.step under the ring"
_ADVICE = "As under ZeRO-3, all ranks must make the same calls of the model, and the same backward passes."
_PHASES = {Wish.OPEN: 0, Wish.VISIT: 0, Wish.CHAIN: 0, Wish.BACK_THROUGH_VISIT: 1, Wish.BACK_THROUGH_CHAIN: 1}

_under_way: "weakref.WeakSet[Rounds]" = weakref.WeakSet()  # several, when one backward pass goes through two models


class State(enum.Enum):
    IDLE = enum.auto()
    FORWARD = enum.auto()
    GENERATING = enum.auto()
    BACKWARD = enum.auto()
    BETWEEN_CALLS = enum.auto()  # in a step, a gather or a checkpoint


class Dropped(BaseException):
    """Leaves the model's forward pass after a failure elsewhere, past any ``except Exception`` in it."""


class Outcome(NamedTuple):
    number: int  # of the round
    winner: Want
    served: list[Want]  # the wants that this round fulfils
    is_mine: bool
    is_everyones: bool


class Rounds:
    def __init__(self, name: str, store: Store, gradients: Gradients, clock: StepClock) -> None:
        self.state = State.IDLE
        self.place = ""
        self.error: BaseException | None = None  # that all ranks have agreed on
        self.world = comm.world("a call of the model under the ring")
        self._name = name
        self._store = store
        self._gradients = gradients
        self._clock = clock
        self.number = 0  # of the last round

    def begin(self, state: State, place: str) -> None:
        """Collective. The first vote shows whether the ranks are in the same ``place``."""
        comm.roll_call(_CALLS, _ADVICE)
        self.state = state
        self.place = f"{place} of {self._name}"
        self.error = None
        _under_way.add(self)
        reads.drop_retired()

    def end(self) -> None:
        self.state = State.IDLE
        _under_way.discard(self)

    def vote(self, want: Want, mine: Failure | None = None) -> Outcome:
        """Collective. It also starts to settle the gradients that any rank has ready."""
        if self.error is not None:
            self._leave()
        activity = self._clock.activity
        self._clock.begin(Activity.WAIT)
        heard = self.world.distinct(pack(want._replace(settling=self._gradients.ready())))
        wants: list[Want] = list(map(unpack, heard))
        if len(wants) > 1 or want.wish == Wish.FAILURE:
            self._check(wants, list(heard.values()), mine)
        self._settle(wants)
        self._clock.begin(activity)
        self.number += 1
        winner = min(wants, key=_urgency)
        served = [other for other in wants if _goes_with(other, winner)]
        return Outcome(self.number, winner, served, _goes_with(want, winner), len(served) == len(wants))

    def fail(self, mine: Failure | None) -> None:
        """Collective, and raises. With None, this rank has only heard of another's failure."""
        self.vote(Want(Wish.FAILURE.value, self.place, failure.urgency(mine)), mine)

    def noted(self, error: BaseException, caller: int | None = None) -> Failure:
        activity = Activity.BACKWARD if self.state is State.BACKWARD else Activity.FORWARD
        activity = Activity.OPTIMIZER if self.state is State.BETWEEN_CALLS else activity
        grid = self._store.grid
        place = Place(grid.rank, grid.stage, caller, activity.value)
        failure.note_place(error, place)
        return Failure(error, place)

    def _check(self, wants: Sequence[Want], ranks: Sequence[Sequence[int]], mine: Failure | None) -> None:
        places: dict[str, list[int]] = {}
        for want, givers in zip(wants, ranks, strict=True):
            places.setdefault(want.place, []).extend(givers)
        error: BaseException
        if urgencies := [want.target for want in wants if want.wish == Wish.FAILURE]:
            error = failure.error_for_this_rank(max(urgencies), mine, self.world)
        elif len(places) > 1:
            found = "; ".join(f"{named_ranks(sorted(givers))} in {place}" for place, givers in places.items())
            error = ZeroExtError(f"The ranks are in different places: {found}. {_ADVICE}")
        else:
            return
        for rounds in _under_way:
            rounds.error = error
        self._leave()

    def _leave(self) -> None:
        assert self.error is not None
        is_in_model = self.state in (State.FORWARD, State.GENERATING) and torch._C._current_graph_task_id() == -1
        raise Dropped if is_in_model else self.error

    def _settle(self, wants: Sequence[Want]) -> None:
        astray: dict[int, bool] = {}
        for want in wants:
            for number, is_astray in want.settling:
                astray[number] = is_astray or astray.get(number, False)
        if astray:
            self._clock.begin(Activity.REDUCTION)
        for number in sorted(astray):
            unit = self._store.units[number]
            self._gradients.settle(unit, over_ring=astray[number], is_final=unit.owner is None)


def _urgency(want: Want) -> tuple[int, int, int, int]:
    return _PHASES.get(want.wish, 2), want.order, want.wish, want.target  # type: ignore[call-overload]


def _goes_with(want: Want, winner: Want) -> bool:
    """Chains through one stack share a wave, whichever layers they have."""
    return (want.wish, want.target) == (winner.wish, winner.target)
