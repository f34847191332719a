"""Runs one rank's program for one step.

The step's tensors live in this object's tables. Each is popped at its last use, and the tables end
empty. After a failure the rank *drops* the step: it frees everything and computes nothing more, but
takes part in each remaining transfer, which tells its neighbours to drop the step too, and in each of
ZeRO's gathers and reductions.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from zero_ext import holdings
from zero_ext.budget.randomness import StepSeeds
from zero_ext.errors import ZeroExtError
from zero_ext.pipe.data import Feed, Part
from zero_ext.pipe.loss import LossSum, Objective, Outcome
from zero_ext.pipe.runtime import boundary
from zero_ext.pipe.runtime.backward import StageGraph
from zero_ext.pipe.runtime.clock import Activity
from zero_ext.pipe.runtime.failure import Place, note_place
from zero_ext.pipe.runtime.interrupts import DeferredInterrupt
from zero_ext.pipe.runtime.results import LossAccumulator
from zero_ext.pipe.runtime.runner import Runner
from zero_ext.pipe.runtime.stage import Stage
from zero_ext.pipe.runtime.wiring import Wiring
from zero_ext.plan.lowering import Exchange, Expect
from zero_ext.plan.routes import Fetch, RoutedAction, RoutedProgram
from zero_ext.plan.schedules import Action, B, F, I, W

_ACTIVITIES = {F: Activity.FORWARD, B: Activity.BACKWARD, I: Activity.INPUT_BACKWARD, W: Activity.WEIGHT_BACKWARD}


class Step(NamedTuple):
    """What belongs to one step."""

    training: bool
    feed: Feed
    objective: Objective | None
    losses: LossAccumulator
    gradients: Any  # a strategy from ``optim``
    interrupt: DeferredInterrupt
    seeds: StepSeeds
    # Calls one of a stage's two forward methods as the module's forward pass.
    call_stage: Callable[[Stage, Callable[[Any], Any], Any], Any]


_running: list["Executor"] = []
holdings.register("micro-batches in flight", lambda: [line for executor in _running for line in executor.in_flight()])


class Executor(Runner):
    def __init__(self, wiring: Wiring, step: Step) -> None:
        super().__init__(wiring, step.gradients)
        self._step = step
        self._last_stage = wiring.placement.stages - 1
        self._graphs: dict[tuple[int, int], StageGraph] = {}
        self._got_gradient: dict[int, bool] = {}  # by stage, for those that had to expect one
        self._peers_dropped = False

    def run(self, program: RoutedProgram) -> None:
        """Raises only for a failure that cannot be recovered from; any other is left in ``failure``."""
        transport, gradients = self._wiring.transport, self._step.gradients
        transport.begin(self._step.training, self.fail)
        _running.append(self)
        try:
            with gradients.whole_step():
                for item in program:
                    if type(item) is RoutedAction:
                        self._act(item)
                    elif type(item) is Exchange:
                        transport.exchange(item, self._take_outgoing)
                    elif type(item) is Fetch:
                        self._fetch(item.action)
                    elif type(item) is Expect:
                        transport.expect(item)
                    else:
                        self._gather_or_reduce(item)
            transport.finish()
            self._attempt(False, self._check_gradients_arrived)
        except BaseException as error:
            holdings.before_release(error)
            note_place(error, Place.of(self._clock))
            self._drop()
            raise
        finally:
            _running.remove(self)
            transport.end()
            for stage in self._wiring.stages.values():
                stage.end_step()

    def in_flight(self) -> list[str]:
        return [f"stage {stage}, micro-batch {micro_batch}" for stage, micro_batch in self._graphs]

    def _drop(self) -> None:
        super()._drop()
        for graph in self._graphs.values():
            graph.discard()
        self._graphs.clear()
        self._step.feed.discard()
        self._step.losses.discard()

    def _act(self, routed: RoutedAction) -> None:
        kind, index, micro_batch = action = routed.action
        wiring, step = self._wiring, self._step
        self._receive(routed)
        self._fail_if_interrupted()
        if kind is F:
            graph = StageGraph()
            if step.training and not self.dropped:
                self._graphs[index, micro_batch] = graph
        else:
            if index == self._last_stage:
                step.losses.settle_scale()
            graph = self._graphs.get((index, micro_batch)) or StageGraph()
        if has_peers := wiring.pass_peers is not None:
            self._agree_with_peers()
        self._clock.begin(_ACTIVITIES[kind], index, micro_batch)
        work = self._forward if kind is F else self._backward
        with step.gradients.around_pass(action, wiring.stages[index], graph):
            self._attempt(has_peers, work, routed, graph)

    def _fail_if_interrupted(self) -> None:
        if self._step.interrupt.is_pending and not self.dropped:
            self.fail(KeyboardInterrupt())

    def _fetch(self, action: Action) -> None:
        self._fail_if_interrupted()
        for part in self._step.feed.parts_to_draw(action.stage == 0, action.stage == self._last_stage):
            self._load(action, part)

    def _load(self, action: Action, part: Part) -> None:
        feed = self._step.feed
        self._clock.begin(Activity.FETCH, action.stage, action.micro_batch, "batch_input")
        self._attempt(False, feed.draw, part)
        # Tensor-parallel models broadcast their data in the batch function.
        broadcasts = self._wiring.replicated is not None and feed.has_batch_fn
        if broadcasts:
            self._agree_with_peers()
        self._clock.activity = Activity.BATCH
        self._attempt(broadcasts, feed.prepare, part)

    def _agree_with_peers(self) -> None:
        """A rank must not enter a collective that a peer who has dropped the step will skip."""
        if self._wiring.pass_peers is not None and not self._peers_dropped:
            self._peers_dropped = bool(self._wiring.pass_peers.max(int(self.dropped))[0])
            if self._peers_dropped:
                self._drop()

    def _forward(self, routed: RoutedAction, graph: StageGraph) -> None:
        step, stage = self._step, self._wiring.stages[routed.action.stage]
        forward = functools.partial(stage.forward, objective=step.objective)
        if routed.makes is not None:
            outputs = self._call(forward, routed, graph)
            self._post(routed, graph.end_in_outputs(*boundary.take_apart(outputs, stage.name)))
            return
        labels, keep = step.feed.take(Part.LABELS), step.losses.keeps_logits
        if step.losses.computes_loss:
            forward = functools.partial(
                stage.forward_with_loss, objective=step.objective, labels=labels, keep_outputs=keep
            )
        result = self._call(forward, routed, graph)
        loss, metrics, outputs = result if step.losses.computes_loss else Outcome(result, outputs=result)
        self._clock.begin_loss()
        if step.training:
            loss = loss._replace(total=_scalar(loss.total)) if isinstance(loss, LossSum) else _scalar(loss)
            if (trainable := _trainable(loss)) is not None:
                graph.loss = trainable.detach()
                graph.end_in(step.gradients.scaled(trainable))
        step.losses.add(loss, outputs, metrics)

    def _call(self, forward: Callable[[Any], Any], routed: RoutedAction, graph: StageGraph) -> Any:
        _, index, micro_batch = routed.action
        with self._step.seeds.of_pass(index, micro_batch):
            return self._step.call_stage(self._wiring.stages[index], forward, self._inputs(routed, graph))

    def _inputs(self, routed: RoutedAction, graph: StageGraph) -> Any:
        if routed.needs is None:
            return self._step.feed.take(Part.INPUTS)
        received = self._open(routed.needs)
        return boundary.put_together(received.description, graph.begin(received))

    def _backward(self, routed: RoutedAction, graph: StageGraph) -> None:
        kind, index, micro_batch = routed.action
        if routed.needs is not None and (arrived := graph.give(self._open(routed.needs))) is not None:
            self._got_gradient[index] = arrived or self._got_gradient.get(index, False)
        losses, gradients = self._step.losses, self._step.gradients
        run = graph.backward if kind is B else graph.backward_to_weights if kind is W else graph.backward_to_inputs
        gradients.backward(run, losses.scale / losses.num_micro_batches if index == self._last_stage else 1.0)
        if routed.makes is not None:
            self._post(routed, graph.take_input_gradients())
        if kind is not I:
            del self._graphs[index, micro_batch]

    def _check_gradients_arrived(self) -> None:
        """Over the whole step, since a single micro-batch may take a path that leaves a stage out."""
        for index, arrived in self._got_gradient.items():
            stage = self._wiring.stages[index]
            if not arrived and any(parameter.requires_grad for parameter in stage.parameters()):
                self._clock.begin(Activity.BACKWARD, index, None)
                raise ZeroExtError(
                    f"{stage.name} has parameters to train, and no micro-batch of this step gave it a gradient. "
                    "A later stage detaches its input, or uses it with autograd off, as under torch.no_grad(). "
                    "If that is meant, freeze the layers before that point with requires_grad_(False)."
                )


def _scalar(loss: Any) -> torch.Tensor:
    if not isinstance(loss, torch.Tensor) or loss.numel() != 1:
        what = f"has shape {tuple(loss.shape)}" if isinstance(loss, torch.Tensor) else f"is a {type(loss).__name__}"
        raise ZeroExtError(
            f"Training needs one scalar loss, and this one {what}. Return the sum from loss_fn, "
            "and report its parts through the module's get_additional_losses()."
        )
    return loss.reshape(()) if loss.dim() else loss


def _trainable(loss: torch.Tensor | LossSum) -> torch.Tensor | None:
    """None for a micro-batch that has no targets, and so may have no graph."""
    total = loss.total if isinstance(loss, LossSum) else loss
    if total.requires_grad:
        return total
    if isinstance(loss, LossSum) and not loss.count:
        return None
    raise ZeroExtError("The loss does not depend on any parameter that needs a gradient.")
