"""Runs one wave of the ring on one rank. The program stops wherever this rank's own model has to go on."""

from collections.abc import Callable, Sequence
from contextlib import ExitStack
from typing import Any

from zero_ext.pipe.runtime.clock import Activity
from zero_ext.pipe.runtime.runner import Runner
from zero_ext.pipe.runtime.wire import StageIO
from zero_ext.pipe.runtime.wiring import Wiring
from zero_ext.plan.lowering import Exchange
from zero_ext.plan.ring import RingPlacement, wave_program
from zero_ext.plan.routes import RoutedAction

_SKIP = "skip"  # in place of a request for a layer that the caller leaves out, and of the reply

Serve = Callable[[int, int, StageIO], StageIO]  # takes a layer's number, the caller and its request


class Wave(Runner):
    """``layers`` has the numbers of the layers in the wave's order, and ``owners`` has the rank of every layer."""

    def __init__(
        self, wiring: Wiring, gradients: Any, layers: Sequence[int], owners: Sequence[int], serve: Serve, kind: Activity
    ) -> None:
        super().__init__(wiring, gradients)
        self._layers, self._serve, self._kind = layers, serve, kind
        placement = RingPlacement(wiring.placement.ranks, tuple(owners[number] for number in layers))
        self._program = iter(wave_program(placement, wiring.rank, gradients.is_sharded))
        self._own_turn: RoutedAction | None = None
        self._asked = 0
        self._cleanup = ExitStack()
        wiring.transport.begin((kind, layers[0]), self.fail)
        self._cleanup.callback(wiring.transport.end)
        self._cleanup.enter_context(gradients.whole_step())

    def has_passed(self, number: int) -> bool:
        return self._layers.index(number) < self._asked

    def ask(self, number: int, request: StageIO) -> StageIO | None:
        """The owner's reply, or None once the wave has failed. This rank serves its own layers meanwhile."""
        while self._layers[self._asked] != number:
            self._ask(StageIO(_SKIP, [], []))
        return self._ask(request)

    def finish(self) -> None:
        with self._cleanup:
            while self._asked < len(self._layers):
                self._ask(StageIO(_SKIP, [], []))
            self._run_to_own_turn()
            self._wiring.transport.finish()

    def _ask(self, request: StageIO) -> StageIO | None:
        if not self._asked:
            self._run_to_own_turn()
        self._attempt(False, self._post, self._own_turn, request)
        del request
        self._asked += 1
        self._run_to_own_turn()
        assert self._own_turn is not None and self._own_turn.needs is not None
        self._receive(self._own_turn)
        self._clock.begin(self._kind, self._layers[self._asked - 1], self._wiring.rank)
        return None if self.dropped else self._open(self._own_turn.needs)

    def _run_to_own_turn(self) -> None:
        for item in self._program:
            if type(item) is Exchange:
                self._wiring.transport.exchange(item, self._take_outgoing)
            elif type(item) is not RoutedAction:
                if item.stage % 2:  # type: ignore[union-attr]
                    self._gather_or_reduce(item._replace(stage=self._layers[item.stage // 2]))  # type: ignore[union-attr, call-arg]
            elif item.action.stage % 2:
                self._receive(item)
                self._attempt(False, self._answer, item)
            else:
                self._own_turn = item
                return

    def _answer(self, routed: RoutedAction) -> None:
        assert routed.needs is not None
        number, caller = self._layers[routed.action.stage // 2], routed.action.micro_batch
        self._clock.begin(self._kind, number, caller)
        request = self._open(routed.needs)
        self._post(routed, request if request.description == _SKIP else self._serve(number, caller, request))
