"""The messages of a program that is running."""

from collections.abc import Callable
from typing import Any

from zero_ext import holdings
from zero_ext.pipe.runtime import wire
from zero_ext.pipe.runtime.clock import Activity
from zero_ext.pipe.runtime.failure import Failure, forget_frames
from zero_ext.pipe.runtime.wiring import Wiring
from zero_ext.plan.lowering import Gather, Message
from zero_ext.plan.routes import RoutedAction


class Runner:
    """The mail of one run of a program, and what becomes of it after a failure."""

    def __init__(self, wiring: Wiring, gradients: Any) -> None:
        self._wiring, self._gradients, self._clock = wiring, gradients, wiring.clock
        self._mail: dict[Message, Any] = {}
        self.dropped = False
        self.failure: Failure | None = None

    def fail(self, error: BaseException) -> None:
        if self.failure is None:
            holdings.before_release(error)
            self.failure = Failure.noted(error, self._clock)
            forget_frames(error)
        self._drop()

    def _drop(self) -> None:
        self.dropped = True
        self._mail.clear()
        self._wiring.transport.discard_arrivals()

    def _receive(self, routed: RoutedAction) -> None:
        if routed.needs is not None and routed.sender is not None:
            self._mail[routed.needs] = self._wiring.transport.collect(routed.needs, routed.sender)
            if self._mail[routed.needs] is None or self.dropped:
                self._drop()

    def _gather_or_reduce(self, item: Any) -> None:
        gathers, gradients = isinstance(item, Gather), self._gradients
        self._clock.begin(Activity.GATHER if gathers else Activity.REDUCTION, item.stage, None)
        (gradients.gather if gathers else gradients.reduce)(item.stage)

    def _take_outgoing(self, message: Message) -> wire.PackedMessage | None:
        return None if self.dropped else self._mail.pop(message)

    def _attempt(self, is_collective: bool, work: Callable[..., None], *arguments: Any) -> None:
        if not self.dropped:
            try:
                work(*arguments)
            except (Exception, KeyboardInterrupt) as error:
                if is_collective or self._gradients.is_broken:
                    raise
                self.fail(error)

    def _open(self, message: Message) -> wire.StageIO:
        mail, replicated = self._mail.pop(message), self._wiring.replicated
        if type(mail) is wire.PackedMessage:
            return wire.unpack(mail, self._wiring.device, replicated and replicated.group)
        return mail

    def _post(self, routed: RoutedAction, produced: wire.StageIO) -> None:
        wiring, message = self._wiring, routed.makes
        assert message is not None
        if routed.leaves_rank:
            group = wiring.replicated and wiring.replicated.group_sharing(message, produced.tensors)
            self._mail[message] = wire.pack(produced, wiring.device, group, f"Stage {self._clock.stage}")
        else:
            self._mail[message] = produced
