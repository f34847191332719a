"""Runs the waves of a ring on one rank, which is a caller, an owner or both."""

import functools
import weakref
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from typing import NamedTuple, TypeVar

import torch
from torch.autograd.graph import saved_tensors_hooks

from zero_ext import comm
from zero_ext.errors import ZeroExtError
from zero_ext.pipe.runtime.clock import Activity
from zero_ext.pipe.runtime.failure import Failure
from zero_ext.pipe.runtime.wire import StageIO
from zero_ext.ring.calls import randomness
from zero_ext.ring.calls.chain import Tools
from zero_ext.ring.calls.knowledge import Knowledge
from zero_ext.ring.calls.messages import (
    Answer,
    BackwardRequest,
    Mode,
    RandomStates,
    Reply,
    Request,
    Spec,
    dtype_named,
    pack,
    spec_of,
    unpack,
)
from zero_ext.ring.calls.rounds import Outcome, Rounds
from zero_ext.ring.calls.running import Budget
from zero_ext.ring.calls.serving import Served, Server
from zero_ext.ring.calls.trial import pack_checked, unpack_checked
from zero_ext.ring.calls.wave import Courier, Parcel, Wave
from zero_ext.ring.clock import StepClock
from zero_ext.ring.layers import Layer
from zero_ext.ring.update.gradients import Gradients
from zero_ext.ring.weights.flat import Unit
from zero_ext.ring.weights.store import Store
from zero_ext.ring.weights.supply import Supply

# Keys of a wave's table are (caller, position) for a hidden state on its way, and otherwise begin with one of these.
_TAP, _ARGUMENT, _EXTRA = "tap", "argument", "extra"

Message = TypeVar("Message")


class Delivery(NamedTuple):
    """What a forward wave has brought back to its caller."""

    taps: list[torch.Tensor]
    answers: list[tuple[int, Answer, list[torch.Tensor]]]  # in the order of the chain's layers
    drew: tuple[str, ...]  # the generators that its layers have drawn from


class Parts(NamedTuple):
    """What the calls of one model work with."""

    layers: list[Layer]
    store: Store
    supply: Supply
    gradients: Gradients
    rounds: Rounds
    knowledge: Knowledge
    tools: Tools
    clock: StepClock


class Waves:
    def __init__(self, parts: Parts, forwards: Sequence[Callable[..., object]]) -> None:
        self._parts = parts
        self._grid = parts.store.grid
        self._forwards = forwards
        self._side = comm.group(self._grid.ring.ranks, "a wave of the ring")
        self.courier = Courier(self._grid, parts.clock)
        self.budget: Budget | None = None
        self.on_layer: Callable[[int], AbstractContextManager[None]] | None = (
            None  # times the next layer that runs, given its tokens
        )
        self.is_serving = False
        self._served: weakref.WeakValueDictionary[int, Served] = weakref.WeakValueDictionary()
        self._failure: Failure | None = None

    def exchange(self, message: Message) -> list[Message]:
        """Collective over the ring: every stage's message."""
        activity = self._parts.clock.activity
        self._parts.clock.begin(Activity.WAIT)
        heard = self._side.all_gather(pack(message))
        self._parts.clock.begin(activity)
        return [message if stage == self._grid.stage else unpack(text) for stage, text in enumerate(heard)]

    def forward(
        self, outcome: Outcome, own: Request | None, tensors: list[torch.Tensor]
    ) -> tuple[Served | None, Delivery | None]:
        """Collective over the job. ``tensors`` are those of this rank's own request."""
        parts, stage = self._parts, self._grid.stage
        requests: dict[int, Request] = {caller: r for caller, r in enumerate(self.exchange(own)) if r is not None}
        wave = Wave(self.courier, stage)
        for caller, request in requests.items():
            parts.tools.keeper.release(request.released)
            if request.mode.collects and not (own and own.mode.collects):
                parts.tools.library.prepare_collecting(parts.layers[request.layers[0]].stack)
            self._plan_forward(wave, caller, request)
        with self._serving():
            for place, tensor in enumerate(tensors):
                key = (_ARGUMENT, stage, place) if place else (stage, 0)
                wave.table[key] = tensor.clone() if tensor.is_inference() else tensor.detach()
            server = Server(
                parts.tools,
                parts.knowledge,
                self._forwards,
                self.budget,
                lambda caller, place: wave.table[_ARGUMENT, caller, place],
            )
            reply = self._serve_forward(outcome, wave, server, requests)
            for request in requests.values():
                parts.tools.keeper.release(request.consumed)
            replies: list[Reply] = self.exchange(reply)
            parts.store.shelf.advance()
            if any(other.has_failed for other in replies):
                self._fail()
            extras = self._send_extras(server, replies)
        served = server.served if server.served.graphs else None
        if served is not None:
            self._served[outcome.number] = served
        return served, None if own is None else self._delivery(own, wave, replies, extras)

    def backward(
        self, outcome: Outcome, own: BackwardRequest | None, gradients: list[torch.Tensor]
    ) -> tuple[torch.Tensor | None, list[tuple[int, torch.Tensor]]]:
        """Collective over the job. ``gradients`` are those of the taps and then of the extras, and are given away."""
        stage = self._grid.stage
        requests: dict[int, BackwardRequest] = {c: r for c, r in enumerate(self.exchange(own)) if r is not None}
        wave = Wave(self.courier, stage)
        for caller, request in requests.items():
            self._plan_backward(wave, caller, request)
        if own is not None:
            keys: list[Hashable] = [(_TAP, stage, layer) for layer in own.taps]
            keys += [(_EXTRA, stage, layer, index) for layer, index, _ in own.extras]
            wave.table.update(zip(keys, gradients, strict=True))
            gradients.clear()
        served = self._served.get(outcome.winner.target) or Served()
        on_error = functools.partial(self._note_failure, wave, served)
        with self._serving(), _Bringer(self._parts, outcome, is_backward=True) as bringer:
            for caller, position in wave.jobs(on_error):
                bringer.reach(requests[caller].layers[position])
                try:
                    if not wave.has_failed:
                        self._run_backward(wave, served, caller, requests[caller], position)
                except Exception as error:
                    on_error(error, caller)
        if self._side.max(wave.has_failed)[0]:
            self._fail()
        if own is None:
            return None, []
        others = [(place, wave.table[_ARGUMENT, stage, owner, place]) for owner, place, _ in own.wanted]
        return wave.table.get((stage, len(own.layers))), others

    @contextmanager
    def _serving(self) -> Iterator[None]:
        """Others' batches must not come under the modes and hooks that this rank's own call happens to be in."""
        has_hooks = torch._C._autograd._top_saved_tensors_default_hooks(False) is not None
        hooks = saved_tensors_hooks(pack_checked, unpack_checked) if has_hooks else nullcontext()
        self._failure = None
        self.is_serving = True
        try:
            with torch.inference_mode(False), torch.no_grad(), hooks:
                yield
        finally:
            self.is_serving = False

    def _fail(self) -> None:
        failure, self._failure = self._failure, None
        self._parts.rounds.fail(failure)

    def _note_failure(self, wave: Wave, served: Served, error: BaseException, caller: int | None = None) -> None:
        self._failure = self._failure or self._parts.rounds.noted(error, caller)
        wave.has_failed = True
        for held in (wave.table, served.graphs, served.leaves):
            held.clear()

    def _plan_forward(self, wave: Wave, caller: int, request: Request) -> None:
        layers = [self._parts.layers[number] for number in request.layers]
        hidden = Parcel(request.tensors[0])
        ticks = wave.route(caller, layers, hidden, caller)
        for position in request.taps:
            wave.move(ticks[position] + 1, layers[position].owner, caller, (_TAP, caller, position), hidden)
        sent = set()
        for position, layer in enumerate(layers):
            if self._grid.stage in (caller, layer.owner):
                call = request.calls[request.of_layers_call[position]]
                for place in call.tensors + request.of_layers_tensors[position]:
                    if (layer.owner, place) not in sent:
                        sent.add((layer.owner, place))
                        wave.shared.add(key := (_ARGUMENT, caller, place))
                        wave.move(ticks[position], caller, layer.owner, key, Parcel(request.tensors[place]))

    def _serve_forward(self, outcome: Outcome, wave: Wave, server: Server, requests: dict[int, Request]) -> Reply:
        on_error = functools.partial(self._note_failure, wave, server.served)
        dice = _Dice(self._parts.layers, self._side, self._grid.stage, self._grid.device)
        with _Bringer(self._parts, outcome, is_backward=False) as bringer, _Modes(self._grid.device) as modes:
            for caller, position in wave.jobs(on_error):
                request = requests[caller]
                bringer.reach(request.layers[position])
                if request.random:
                    dice.take_over(caller, request, position)
                try:
                    if not wave.has_failed:
                        modes.switch(request.mode)
                        self._run_forward(wave, server, caller, request, position)
                except Exception as error:
                    on_error(error, caller)
                if request.random:
                    dice.hand_on(caller, request, position)
        answers = {caller: pack(own) for caller, own in server.answers.items()}
        sizes = {caller: tuple(map(spec_of, extras)) for caller, extras in server.extras.items() if extras}
        return Reply(wave.has_failed, answers, sizes, dice.last, dice.drawn_unasked())

    def _run_forward(self, wave: Wave, server: Server, caller: int, request: Request, position: int) -> None:
        if self.on_layer is None or request.is_trial:
            hidden = server.forward(caller, request, position, wave.table.pop((caller, position)))
        else:
            with self.on_layer(wave.table[caller, position].shape[:-1].numel()):
                hidden = server.forward(caller, request, position, wave.table.pop((caller, position)))
        if hidden is not None and position + 1 < len(request.layers):
            wave.table[caller, position + 1] = hidden
        if hidden is not None and position in request.taps:
            wave.table[_TAP, caller, position] = hidden

    def _send_extras(self, server: Server, replies: list[Reply]) -> Wave:
        wave = Wave(self.courier, self._grid.stage)
        for owner, reply in enumerate(replies):
            for caller, specs in reply.sizes.items():
                for index, spec in enumerate(specs):
                    wave.move(0, owner, caller, (owner, caller, index), Parcel(spec))
        for caller, extras in server.extras.items():
            wave.table.update(((self._grid.stage, caller, index), tensor) for index, tensor in enumerate(extras))
        server.extras.clear()
        errors: list[Exception] = []
        list(wave.jobs(errors.append))
        if errors:
            raise errors[0]
        return wave

    def _delivery(self, own: Request, wave: Wave, replies: list[Reply], extras: Wave) -> Delivery:
        stage = self._grid.stage
        answers: list[tuple[int, Answer, list[torch.Tensor]]] = []
        drew = {name for reply in replies for name in reply.drew_unasked}
        for owner, reply in enumerate(replies):
            start = 0
            for position, answer in unpack(reply.answers[stage]).items() if stage in reply.answers else ():
                stop = start + len(answer.tensors)
                answers += ((position, answer, [extras.table[owner, stage, index] for index in range(start, stop)]),)
                start = stop
            if stage in reply.random and not any(answer.refusal for _, answer, _ in answers):
                drew.update(name for name, state in reply.random[stage].items() if state != own.random[name])
                randomness.write(reply.random[stage])
        answers.sort()
        return Delivery([wave.table[_TAP, stage, position] for position in own.taps], answers, tuple(sorted(drew)))

    def _plan_backward(self, wave: Wave, caller: int, request: BackwardRequest) -> None:
        layers = [self._parts.layers[number] for number in request.layers]
        hidden = Parcel(request.hidden)
        ticks = dict(zip(request.layers, wave.route(caller, layers, hidden, None), strict=True))
        for number in request.taps:
            wave.move(ticks[number], caller, self._parts.layers[number].owner, (_TAP, caller, number), hidden)
        for number, index, spec in request.extras:
            key = _EXTRA, caller, number, index
            wave.move(ticks[number], caller, self._parts.layers[number].owner, key, Parcel(spec))
        end = ticks[request.layers[-1]] + 1
        if request.wants_hidden:
            wave.move(end, layers[-1].owner, caller, (caller, len(layers)), hidden)
        for owner, place, spec in request.wanted:
            wave.move(end, owner, caller, (_ARGUMENT, caller, owner, place), Parcel(spec))

    def _run_backward(self, wave: Wave, served: Served, caller: int, request: BackwardRequest, position: int) -> None:
        number, table, stage = request.layers[position], wave.table, self._grid.stage
        if (caller, number) not in served.graphs:
            raise ZeroExtError(
                "The graph of this call has been freed. For a second backward pass, give the first "
                "retain_graph=True. All ranks must keep a call's result until its last backward pass."
            )
        take = served.graphs.__getitem__ if request.retains_graph else served.graphs.pop
        graph, is_predicted, count = take((caller, number))
        gradients = [table.pop((_EXTRA, caller, number, index), None) for index in range(count)]
        if is_predicted:
            parts = [table.pop(key) for key in ((caller, position), (_TAP, caller, number)) if key in table]
            gradients.insert(0, parts[0] + parts[1] if len(parts) == 2 else parts[0] if parts else None)
            del parts
        if request.retains_graph:
            found = graph.retained_backward(StageIO(False, gradients, [])).tensors
        else:
            graph.give(StageIO(False, gradients, []))
            gradients.clear()  # so that each is freed at its last use
            graph.backward()
            found = graph.take_input_gradients().tensors
        if request.wants_hidden or position + 1 < len(request.layers):
            table[caller, position + 1] = found[0] if found and found[0] is not None else self._zeros(request.hidden)
        layers = self._parts.layers
        if request.wanted and all(layers[later].owner != stage for later in request.layers[position + 1 :]):
            for owner, place, spec in request.wanted:
                if owner == stage:
                    gradient = served.take_gradient(caller, place, request.retains_graph)
                    table[_ARGUMENT, caller, owner, place] = self._zeros(spec) if gradient is None else gradient

    def _zeros(self, spec: Spec) -> torch.Tensor:
        return torch.zeros(spec[0], dtype=dtype_named(spec[1]), device=self._grid.device)


class _Bringer:
    """Goes through this rank's chunks of a wave in step with its replicas, and has the next one on its way."""

    def __init__(self, parts: Parts, outcome: Outcome, is_backward: bool) -> None:
        self._parts = parts
        self._is_backward = is_backward
        self._is_repeated = not any(want.has_gradients for want in outcome.served) and not is_backward
        stage = parts.store.grid.stage
        chunks: dict[int, list[Unit]] = {}
        for number in sorted({number for want in outcome.served for number in want.layers}, reverse=is_backward):
            if parts.layers[number].owner == stage:
                chunks.setdefault(parts.layers[number].chunk, []).append(parts.store.units[number])
        self._chunks = list(chunks.values())
        self._places = {unit.number: place for place, units in enumerate(self._chunks) for unit in units}
        self._place = -1
        self._brings = parts.supply.moves_own_layers

    def __enter__(self) -> "_Bringer":
        if self._brings and self._chunks:
            self._parts.supply.hold(self._around(0))
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        while kind is None and self._place < len(self._chunks):
            self._advance()

    def reach(self, number: int) -> None:
        while self._place < self._places[number]:
            self._advance()

    def _advance(self) -> None:
        supply = self._parts.supply
        for unit in self._chunks[self._place] if self._place >= 0 else ():
            if self._brings:
                supply.leave(unit)
            if self._is_backward:
                self._parts.gradients.settle(unit, over_ring=False)
        self._place += 1
        if self._brings and self._place < len(self._chunks):
            supply.hold(self._around(self._place))
            for unit in self._chunks[self._place]:
                supply.enter(unit)

    def _around(self, place: int) -> list[Unit]:
        """A chunk and the next. After the last comes the first again, or the way back."""
        following = place + 1
        if following == len(self._chunks):
            following = 0 if self._is_repeated else max(place - 1, 0)
        return [*self._chunks[place], *self._chunks[following]]


class _Modes(ExitStack):
    """Callers mostly have the same mode, so it is seldom switched."""

    def __init__(self, device: torch.device) -> None:
        super().__init__()
        self._device = device
        self._mode: Mode | None = None

    def switch(self, mode: Mode) -> None:
        if mode != self._mode:
            self.close()
            self._mode = mode
            dtype = dtype_named(mode.autocast) if mode.autocast else None
            self.enter_context(torch.set_grad_enabled(mode.has_gradients))
            # The cache would keep a 16-bit copy of every layer that has been brought.
            self.enter_context(torch.autocast(self._device.type, dtype, dtype is not None, cache_enabled=False))


class _Dice:
    """Hands a caller's random state from owner to owner. It lies in host memory, so it takes the side channel."""

    def __init__(self, layers: Sequence[Layer], side: comm.Group, stage: int, device: torch.device) -> None:
        self._layers = layers
        self._side = side
        self._stage = stage
        self._at_start = randomness.read(randomness.generators_of(device))
        self._own: RandomStates = {}
        self._waiting: dict[int, RandomStates] = {}
        self.last: dict[int, RandomStates] = {}  # by caller, after its last layer

    def take_over(self, caller: int, request: Request, position: int) -> None:
        before = self._layers[request.layers[position - 1]].owner
        self._own = randomness.read(request.random)
        if position == 0:
            randomness.write(request.random)
        elif before == self._stage:
            randomness.write(self._waiting.pop(caller))
        else:
            while caller not in self._waiting:
                self._waiting.update(unpack(self._side.recv(self._side.ranks[before])))
            randomness.write(self._waiting.pop(caller))

    def hand_on(self, caller: int, request: Request, position: int) -> None:
        states = randomness.read(request.random)
        randomness.write(self._own)
        if position + 1 == len(request.layers):
            self.last[caller] = states
        elif (following := self._layers[request.layers[position + 1]].owner) == self._stage:
            self._waiting[caller] = states
        else:
            self._side.send(pack({caller: states}), self._side.ranks[following])

    def drawn_unasked(self) -> tuple[str, ...]:
        """Layers that begin to draw only after their trial get this rank's numbers, once."""
        return randomness.changed_since(self._at_start)
