"""Runs one rank's program for one step.

The step's tensors live in this object's tables. Each is popped at its last use, and the tables end
empty. After a failure the rank *drops* the step: it frees everything and computes nothing more, but
takes part in each remaining transfer, which tells its neighbours to drop the step too.
"""

from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any, Protocol

import torch
import torch.distributed as dist

from zero_ext import holdings
from zero_ext.errors import ZeroExtError
from zero_ext.pipe.data import Feed
from zero_ext.pipe.plan.lowering import Exchange, Expect, Message, Program, made_by, needed_by
from zero_ext.pipe.plan.schedules import Action, B, F, Pass, Placement, W
from zero_ext.pipe.runtime import boundary, wire
from zero_ext.pipe.runtime.backward import StageGraph
from zero_ext.pipe.runtime.failure import Ballot, Failure, Place, forget_frames, note_place
from zero_ext.pipe.runtime.results import Tally
from zero_ext.pipe.runtime.transport import Transport

_INPUTS, _LABELS = 0, 1


class Host(Protocol):
    """What the executor needs of an engine."""

    module: Any

    def run_stage(self, stage: int, inputs: Any) -> Any: ...
    def backward_pass(self, stage: int) -> AbstractContextManager[None]: ...
    def scaled_loss(self, loss: torch.Tensor) -> torch.Tensor: ...
    def timed(self, timer: str) -> AbstractContextManager[None]: ...


@dataclass(frozen=True)
class Wiring:
    """What stays the same from step to step."""

    placement: Placement
    rank: int
    device: torch.device
    transport: Transport
    slices: Any
    shares_activations: bool
    shares_gradients: bool
    # Passes of these kinds hold collectives with the other ranks of this stage, the voters in ``mates``.
    collective_passes: frozenset[Pass]
    mates: Ballot | None


_running: list["Executor"] = []
holdings.register("micro-batches in flight", lambda: [line for executor in _running for line in executor.in_flight()])


class Executor:
    def __init__(self, host: Host, wiring: Wiring, feed: Feed, tally: Tally, training: bool, loss_fn: Any) -> None:
        self._host, self._wiring, self._feed, self._tally = host, wiring, feed, tally
        self._training, self._loss_fn = training, loss_fn
        self._last_stage = wiring.placement.stages - 1
        self._graphs: dict[tuple[int, int], StageGraph] = {}
        self._mail: dict[Message, Any] = {}
        self._place = (wiring.rank, 0, "transfer")
        self._mates_dropped = False
        self.dropped = False
        self.failure: Failure | None = None

    def run(self, program: Program) -> None:
        """Raises only for a failure that cannot be recovered from; any other is left in ``failure``."""
        transport = self._wiring.transport
        transport.begin(self._training, self.fail)
        _running.append(self)
        try:
            for step in program:
                if isinstance(step, Action):
                    self._act(step)
                else:
                    self._exchange(step)
            transport.finish()
        except BaseException as error:
            holdings.before_release(error)
            note_place(error, Place(dist.get_rank(), *self._place))
            self._drop()
            raise
        finally:
            _running.remove(self)
            transport.end()

    def fail(self, error: Exception) -> None:
        if self.failure is None:
            holdings.before_release(error)
            self.failure = Failure(error, Place(dist.get_rank(), *self._place))
            note_place(error, self.failure.place)
            forget_frames(error)
        self._drop()

    def in_flight(self) -> list[str]:
        return [f"stage {stage}, micro-batch {micro_batch}" for stage, micro_batch in self._graphs]

    def _drop(self) -> None:
        self.dropped = True
        self._graphs.clear()
        self._mail.clear()
        self._feed.discard()
        self._tally.discard()
        self._wiring.transport.discard_arrivals()

    def _exchange(self, step: Exchange | Expect) -> None:
        batch = step.exchange if isinstance(step, Expect) else step
        message = (batch.receives or batch.sends)[0].message
        self._place = (message.stage, message.micro_batch, "transfer")
        timers = ("pipe_recv_input", "pipe_recv_grad") if batch.receives else ("pipe_send_output", "pipe_send_grad")
        with self._host.timed(timers[message.is_gradient]):
            if isinstance(step, Expect):
                self._wiring.transport.expect(step)
            else:
                self._wiring.transport.exchange(step, lambda sent: None if self.dropped else self._mail.pop(sent))

    def _act(self, action: Action) -> None:
        self._collect(action)
        if action.kind is F:
            for half, stage in ((_INPUTS, 0), (_LABELS, self._last_stage)):
                if action.stage == stage and self._feed.draws_for(half):
                    self._load(action, half)
        work, activity = (self._forward, "forward pass") if action.kind is F else (self._backward, "backward pass")
        self._attempt(action, activity, work, action, action.kind in self._wiring.collective_passes)

    def _collect(self, action: Action) -> None:
        if (message := needed_by(action, self._last_stage + 1)) is None:
            return
        sender = self._wiring.placement.rank_of(action.stage + (1 if message.is_gradient else -1))
        if sender != self._wiring.rank:
            self._place = (action.stage, action.micro_batch, "transfer")
            with self._host.timed("pipe_recv_grad" if message.is_gradient else "pipe_recv_input"):
                self._mail[message] = self._wiring.transport.collect(message, sender)
            if self._mail[message] is None or self.dropped:
                self._drop()

    def _load(self, action: Action, half: int) -> None:
        # Tensor-parallel models broadcast their data in the batch function.
        broadcasts = self._wiring.slices is not None and self._feed.has_batch_fn
        with self._host.timed("batch_input"):
            self._attempt(action, "fetch", self._feed.draw, half, collective=False)
            self._attempt(action, "preparation of the batch", self._feed.prepare, half, broadcasts)

    def _attempt(
        self, action: Action, activity: str, work: Callable[[Any], None], given: Any, collective: bool
    ) -> None:
        self._place = (action.stage, action.micro_batch, activity)
        if collective and self._wiring.mates and not self._mates_dropped:
            # A rank must not enter a collective that a mate who has dropped the step will skip.
            self._mates_dropped = bool(self._wiring.mates.highest(self.dropped)[0])
            if self._mates_dropped:
                self._drop()
        if not self.dropped:
            try:
                work(given)
            except Exception as error:
                if collective:
                    raise
                self.fail(error)

    def _forward(self, action: Action) -> None:
        _, stage, micro_batch = action
        graph = StageGraph()
        if self._training:
            self._graphs[stage, micro_batch] = graph
        outputs = self._host.run_stage(stage, self._inputs(action, graph))
        if stage != self._last_stage:
            self._post(action, graph.end_in_outputs(*boundary.take_apart(outputs, f"Stage {stage}")))
            return
        self._place = (stage, micro_batch, "loss")
        self._tally.add_logits(outputs)
        labels = self._feed.take(_LABELS)
        loss = self._loss_fn(outputs, labels) if self._loss_fn else outputs
        if self._training:
            loss = _trainable_scalar(loss)
            graph.end_in_loss(self._host.scaled_loss(loss))
        self._tally.add(loss, self._host.module.get_additional_losses() if self._training else None)

    def _inputs(self, action: Action, graph: StageGraph) -> Any:
        if action.stage == 0:
            return self._feed.take(_INPUTS)
        received = self._open(action)
        return boundary.put_together(received.description, graph.begin(received))

    def _backward(self, action: Action) -> None:
        kind, stage, micro_batch = action
        graph = self._graphs[stage, micro_batch]
        if kind is not W and stage != self._last_stage:
            graph.give(self._open(action))
        with self._host.backward_pass(stage):
            (graph.backward if kind is B else graph.backward_to_weights if kind is W else graph.backward_to_inputs)()
        if kind is not W and stage != 0:
            self._post(action, graph.take_input_gradients())
        if kind in (B, W):
            del self._graphs[stage, micro_batch]

    def _open(self, action: Action) -> wire.Bundle:
        message = needed_by(action, self._last_stage + 1)
        assert message is not None
        mail = self._mail.pop(message)
        return wire.unpack(mail, self._wiring.device, self._wiring.slices) if isinstance(mail, wire.Parcel) else mail

    def _post(self, action: Action, bundle: wire.Bundle) -> None:
        wiring, message = self._wiring, made_by(action, self._last_stage + 1)
        assert message is not None
        if wiring.placement.rank_of(message.stage) == wiring.rank:
            self._mail[message] = bundle
        else:
            shares = wiring.shares_gradients if message.is_gradient else wiring.shares_activations
            slices = wiring.slices if shares else None
            self._mail[message] = wire.pack(bundle, wiring.device, slices, f"Stage {action.stage}")


def _trainable_scalar(loss: Any) -> torch.Tensor:
    if not isinstance(loss, torch.Tensor) or loss.numel() != 1:
        what = f"has shape {tuple(loss.shape)}" if isinstance(loss, torch.Tensor) else f"is a {type(loss).__name__}"
        raise ZeroExtError(
            f"Training needs one scalar loss, and this one {what}. Return the sum from loss_fn, "
            "and report its parts through the module's get_additional_losses()."
        )
    if not loss.requires_grad:
        raise ZeroExtError("The loss does not depend on any parameter that needs a gradient.")
    return loss.reshape(()) if loss.dim() else loss
