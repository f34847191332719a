"""Takes this rank through the rounds of a call or a backward pass, in which it serves the others until its turn."""

import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any, Protocol

import torch
from torch import nn

from zero_ext import comm
from zero_ext.errors import ZeroExtError
from zero_ext.pipe.runtime.clock import Activity
from zero_ext.pipe.runtime.interrupts import DeferredInterrupt
from zero_ext.ring.calls import running
from zero_ext.ring.calls.chain import Chain
from zero_ext.ring.calls.choice import Chooser
from zero_ext.ring.calls.messages import Opening, Request, Want, Wish, pack, unpack
from zero_ext.ring.calls.rounds import Dropped, Outcome, State
from zero_ext.ring.calls.serving import Served
from zero_ext.ring.calls.visits import Visit, Visits
from zero_ext.ring.calls.waves import Delivery, Parts, Waves
from zero_ext.ring.layers import Layer, Stack
from zero_ext.ring.weights.flat import Unit

_ACTIVITIES = {State.BACKWARD: Activity.BACKWARD, State.BETWEEN_CALLS: Activity.REDUCTION}

Inputs = Mapping[Any, object]  # by position or name


class Budget(running.Budget, Protocol):
    def around_call(self, inputs: Inputs, context: tuple[bool, bool]) -> AbstractContextManager[None]: ...

    def note_stack(self, stack: Stack, hidden_bytes: int, moves_weights: bool) -> None: ...

    def has_room_for_visits(self) -> bool: ...

    def expect_backward(self, call: "Call") -> None: ...

    def after_backward(self, call: "Call") -> None: ...


class Call:
    """One call of the model. This rank's autograd graph keeps it, and with it the graphs that this rank has served."""

    def __init__(self) -> None:
        self.served: list[Served] = []
        self.has_graph = False
        self.last_visited: tuple[int, ...] = ()


class Conductor:
    def __init__(
        self, parts: Parts, model: nn.Module, chooser: Chooser, forwards: Sequence[Callable[..., object]]
    ) -> None:
        self.parts = parts
        self.chooser = chooser
        self.waves = Waves(parts, forwards)
        self.visits = Visits(parts, self._return_to)
        self.budget: Budget | None = None
        self.lent_room = 0.0  # bytes of other ranks' layers that may stay from a call until its backward pass
        self.has_spare_memory = True  # for them, where there is no budget
        self.opened_for_generation: dict[Stack, tuple[str, frozenset[int]]] = {}
        self.visited_because: dict[int, str] = {}  # by layer
        self.on_dropped_gradients: Callable[[], None] = lambda: None
        self._model = model
        self._rounds = parts.rounds
        self._stacks = list(dict.fromkeys(layer.stack for layer in parts.layers))
        # Where the ranks want different stacks, some have an image or the like, whose tower is the lighter one.
        by_size = sorted(self._stacks, key=lambda stack: stack.size)
        self._orders = {stack: place * (len(parts.layers) + 1) for place, stack in enumerate(by_size)}
        self._call = Call()
        self._unowned: list[Call] = []  # in which this rank has served others, and has no graph of its own
        self._passed: set[Call] = set()  # by the backward pass that is under way
        self._returned_to: Unit | None = None
        self._ends_by_itself = False  # the backward pass, by a call from autograd

    @property
    def state(self) -> State:
        if self._rounds.state is State.BACKWARD and self._is_abandoned():
            self.end_backward(ZeroExtError("An earlier backward pass through the model did not reach its end."))
        return self._rounds.state

    # Calls, backward passes and what lies between them

    @contextmanager
    def forward(self, inputs: Inputs, is_generating: bool = False) -> Iterator[None]:
        """Collective, around the outermost call. Within another, or within a backward pass, it does nothing."""
        if self.state is not State.IDLE:
            yield
            return
        has_gradients = torch.is_grad_enabled() and not is_generating
        place = f"a forward pass ({'with' if has_gradients else 'without'} gradients)"
        state = State.GENERATING if is_generating else State.FORWARD
        budget = None if is_generating else self.budget
        with DeferredInterrupt(), self._collective(state, "generate" if is_generating else place, has_gradients):
            self.parts.knowledge.call += 1
            self.parts.supply.release_lent()
            self.parts.supply.keep_lent(self.lent_room * has_gradients)
            if budget is not None:
                self.agree()
            with nullcontext() if budget is None else budget.around_call(inputs, (has_gradients, self._model.training)):
                yield
                self.agree()
            if is_generating:
                self.release_caches()
            if not has_gradients:
                self.parts.supply.release_gathered()

    @contextmanager
    def between_calls(self, place: str) -> Iterator[None]:
        """Collective. All ranks are at ``place`` when the block begins, and an error within it is raised on all."""
        self.check_idle(place)
        with self._collective(State.BETWEEN_CALLS, place, counts=True):
            self.agree()
            yield
            self.agree()
        self.parts.store.shelf.advance()

    def check_idle(self, action: str) -> None:
        if self.state is not State.IDLE:
            raise ZeroExtError(f"The ring cannot run {action} within a call of the model or its backward pass.")

    def begin_backward(self, ends_by_itself: bool = True) -> None:
        """Collective. Autograd calls it with the first gradient that reaches the ring."""
        if self._rounds.state is State.IDLE:
            self._begin(State.BACKWARD, "the backward pass", counts=True)
            self.parts.gradients.is_settled = False
            self._ends_by_itself = ends_by_itself
            if ends_by_itself:
                torch.autograd.Variable._execution_engine.queue_callback(self.end_backward)

    def end_backward(self, error: BaseException | None = None) -> None:
        """Collective. After a failure on any rank, all drop the step's gradients and raise."""
        rounds = self._rounds
        if rounds.state is not State.BACKWARD:
            return
        self._ends_by_itself = False
        try:
            self._leave_visit()
            if error is not None and rounds.error is None and not isinstance(error, comm.CommError):
                rounds.fail(rounds.noted(error))
            elif error is not None:
                raise error
            self.agree()
            self.parts.gradients.finish()
            for call in self._passed if self.budget is not None else ():
                self.budget.after_backward(call)  # type: ignore[union-attr]
        except BaseException:
            self._after_failure()
            self.drop_gradients()
            raise
        finally:
            self.parts.supply.release_lent()
            self._passed.clear()
            self._end()

    def drop_gradients(self) -> None:
        self.parts.gradients.drop()
        self._unowned.clear()
        self.on_dropped_gradients()

    def after_step(self) -> None:
        self._unowned.clear()

    def agree(self) -> None:
        """Serve the others until all have come here."""
        self._win(Want(Wish.END.value, self._rounds.place))

    def release_caches(self) -> None:
        """Collective over the ring. Owners free the caches that their callers have let go."""
        keeper = self.parts.tools.keeper
        for released in self.waves.exchange(keeper.take_released()):
            keeper.release(released)

    @contextmanager
    def _collective(self, state: State, place: str, counts: bool) -> Iterator[None]:
        rounds = self._rounds
        self._begin(state, place, counts)
        try:
            try:
                self.parts.store.adopt()
                yield
            except (Dropped, comm.CommError):
                raise
            except BaseException as error:
                self._leave_visit()
                if rounds.error is not None or getattr(error, "is_on_all_ranks", False):
                    raise
                rounds.fail(rounds.noted(error))
        except BaseException as error:
            self._after_failure()
            if isinstance(error, Dropped) and rounds.error is not None:
                raise rounds.error from rounds.error.__cause__
            raise
        finally:
            self._end()

    def _begin(self, state: State, place: str, counts: bool) -> None:
        self._rounds.begin(state, place)
        self.parts.store.after_roll_call()
        self.parts.clock.begin_call(_ACTIVITIES.get(state, Activity.FORWARD), counts)

    def _end(self) -> None:
        self._leave_visit()
        if self._call.served and not self._call.has_graph:
            self._unowned.append(self._call)
        self._call = Call()
        self.opened_for_generation.clear()
        self._rounds.end()
        self.parts.clock.end_call()

    def _after_failure(self) -> None:
        self._call = Call()
        self.parts.tools.keeper.tensors.clear()
        self.parts.supply.release_lent()

    def _is_abandoned(self) -> bool:
        """Autograd calls nobody back after an error."""
        return self._ends_by_itself and torch._C._current_graph_task_id() == -1

    # What this rank can want

    def digests(self, stack: Stack) -> tuple[int, ...]:
        settings = [self.parts.knowledge.layers[layer.number].settings for layer in stack.layers]
        for each in settings:
            each.refresh()
        return tuple([each.digest for each in settings])

    def has_room_for_visits(self) -> bool:
        return self.has_spare_memory if self.budget is None else self.budget.has_room_for_visits()

    def open(self, stack: Stack, opening: Opening) -> tuple[str, frozenset[int]]:
        """What moves in this pass, and the layers that the ranks have set up differently."""
        move, unlike, openings = "weights", frozenset[int](), [opening]
        is_generating = self._rounds.state is State.GENERATING
        if self.parts.store.grid.stages > 1:
            want = Want(Wish.OPEN.value, self._rounds.place, stack.number, self._orders[stack], opening=opening)
            outcome, unlike = self._win(want)
            openings = [other.opening for other in outcome.served if other.opening]
            move = self.chooser.choose(stack, openings, is_generating)
        if opening.trains:
            self.parts.gradients.weights_move = move == "weights"
        if is_generating:
            self.opened_for_generation[stack] = move, unlike
        elif self.budget is not None and self._rounds.state is State.FORWARD:
            is_chosen = move == "weights" and self.chooser.move == "auto" and self.parts.store.grid.stages > 1
            self.budget.note_stack(stack, max(other.hidden_bytes for other in openings), is_chosen)
        return move, unlike

    def run_chain(self, chain: Chain, request: Request, timed: Stack | None) -> Delivery:
        first = chain.layers[0]
        order = self._orders[first.stack] + first.number + 1
        want = Want(Wish.CHAIN.value, self._rounds.place, first.stack.number, order, request.layers)
        self.waves.on_layer = None if timed is None else functools.partial(self.chooser.timing, timed)
        try:
            outcome, delivery = self._win(want._replace(has_gradients=chain.mode.has_gradients), request, chain.tensors)
        finally:
            self.waves.on_layer = None
        chain.round = outcome.number
        chain.call = self._call
        if chain.has_gradient or any(answer.with_gradient for _, answer, _ in delivery.answers):
            self._note_graph()
        return delivery

    def back_through_chain(self, chain: Chain) -> list[torch.Tensor | None]:
        self.begin_backward()
        self._leave_visit()
        self._passed.add(chain.call)
        request = chain.backward_request()
        keys = sorted(key for key in chain.gradients if isinstance(key, int))
        gradients = [chain.gradients.pop(key) for key in keys]
        gradients += [chain.gradients.pop(key) for key in list(chain.gradients)]
        want = Want(Wish.BACK_THROUGH_CHAIN.value, self._rounds.place, chain.round, -chain.round, request.layers)
        return chain.input_gradients(*self._win(want, request, gradients)[1])

    def visit(self, layer: Layer, likely_next: tuple[int, ...]) -> Visit:
        unit, call = self.parts.store.units[layer.number], self._call
        number = self._rounds.number
        if not self.parts.supply.is_in_use(unit):
            order = self._orders[layer.stack] + layer.number + 1
            number = self._win(Want(Wish.VISIT.value, self._rounds.place, layer.number, order, likely_next))[0].number
        visit = Visit(unit, number, call.last_visited, call)
        if torch.is_grad_enabled():
            call.last_visited = (layer.number,)
            self._note_graph()
        return visit

    @contextmanager
    def timing(self, stack: Stack, visit: Visit, hidden: torch.Tensor) -> Iterator[None]:
        """The wait for the weights does not count."""
        with self.parts.supply.using(visit.unit), self.chooser.timing(stack, hidden.shape[:-1].numel()):
            yield

    def _note_graph(self) -> None:
        if not self._call.has_graph and self.budget is not None:
            self.budget.expect_backward(self._call)
        self._call.has_graph = True

    def _return_to(self, visit: Visit) -> None:
        self.begin_backward()
        self._leave_visit()
        self._passed.add(visit.call)
        wish = Wish.BACK_THROUGH_VISIT.value
        self._win(Want(wish, self._rounds.place, visit.unit.number, -visit.round, visit.earlier))
        self.parts.supply.enter(visit.unit)
        self._returned_to = visit.unit

    def _leave_visit(self) -> None:
        unit, self._returned_to = self._returned_to, None
        if unit is not None:
            self.parts.supply.leave(unit)

    # The rounds

    def _win(self, want: Want, request: Any = None, tensors: list[torch.Tensor] | None = None) -> tuple[Outcome, Any]:
        """Takes part in round after round, until one fulfils ``want``. Returns that one's outcome and result."""
        while True:
            outcome = self._rounds.vote(want)
            if outcome.is_mine:
                return outcome, self._play(outcome, request, [] if tensors is None else tensors)
            self._play(outcome, None, [])

    def _play(self, outcome: Outcome, request: Any, tensors: list[torch.Tensor]) -> Any:
        winner = outcome.winner
        if winner.wish == Wish.CHAIN:
            served, delivery = self.waves.forward(outcome, request, tensors)
            self._call.served += [] if served is None else [served]
            return delivery
        if winner.wish == Wish.BACK_THROUGH_CHAIN:
            return self.waves.backward(outcome, request, tensors)
        if winner.wish == Wish.OPEN:
            return self._unlike_layers(outcome)
        if winner.wish in (Wish.VISIT, Wish.BACK_THROUGH_VISIT):
            activity = self.parts.clock.activity
            self.parts.clock.begin(Activity.GATHER)
            self.parts.supply.lend([self.parts.store.units[number] for number in (winner.target, *winner.layers)])
            self.parts.clock.begin(activity)
        return None

    def _unlike_layers(self, outcome: Outcome) -> frozenset[int]:
        stack = self._stacks[outcome.winner.target]
        digests = {want.opening.settings for want in outcome.served if want.opening}
        if not outcome.is_everyones:  # the others are owners too
            digests = set(map(unpack, self._rounds.world.distinct(pack(self.digests(stack)))))
        if len(digests) == 1:
            return frozenset()
        by_layer = zip(stack.layers, zip(*digests, strict=True), strict=True)
        return frozenset(layer.number for layer, found in by_layer if len(set(found)) > 1)
