"""The factor with which each gradient enters the sum, so that the sum is the mean that ZeRO would have."""

from collections.abc import Iterator
from contextlib import contextmanager

from zero_ext.ring.calls.conductor import Conductor
from zero_ext.ring.calls.rounds import State

_by_engine: list[None] = []  # an entry for each engine.backward under way, whose loss may come from several models


class Scaling:
    """``over_ranks`` comes before the sum, or fp16 would overflow sooner than under ZeRO."""

    def __init__(self, conductor: Conductor, over_ranks: float) -> None:
        self._conductor = conductor
        self._rounds = conductor.parts.rounds
        self._over_ranks = over_ranks
        self.micro_batches = 1
        self.was_scaled = False  # by engine.scale, in this step
        self._was_plain = False

    @property
    def lacks_loss_scale(self) -> bool:
        return self._was_plain and not self.was_scaled

    @contextmanager
    def by_engine(self) -> Iterator[None]:
        _by_engine.append(None)
        try:
            yield
        finally:
            _by_engine.pop()

    def factor(self) -> float:
        """A plain ``loss.backward()`` has not been divided by the number of micro-batches."""
        if self._rounds.state is State.IDLE:
            self._conductor.begin_backward()
        if _by_engine:
            return self._over_ranks
        self._was_plain = True
        return self._over_ranks / self.micro_batches

    def after_step(self) -> None:
        self.was_scaled = False
        self._was_plain = False
