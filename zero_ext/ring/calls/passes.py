"""Decides for each call of a layer whether it joins the chain, runs on its owner at once, or is visited."""

import operator
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

import torch

from zero_ext.budget.offload import Offload
from zero_ext.errors import ZeroExtError
from zero_ext.ring.calls import lazy, randomness
from zero_ext.ring.calls.arguments import Arguments, check_plain, hidden_key
from zero_ext.ring.calls.chain import HIDDEN, Chain, Prediction, Step, step_of
from zero_ext.ring.calls.conductor import Conductor
from zero_ext.ring.calls.knowledge import Known, Situation
from zero_ext.ring.calls.messages import Answer, Code, Given, Mode, Opening, RandomStates, Same
from zero_ext.ring.calls.rounds import State
from zero_ext.ring.calls.running import Saving
from zero_ext.ring.calls.values import CannotTravel
from zero_ext.ring.calls.visits import LayerCall
from zero_ext.ring.layers import Stack
from zero_ext.ring.library import Checkpointing

_requires_grad = operator.attrgetter("requires_grad")
_SHORTEST_CHAINS = 3  # layers, as a mean. With fewer, the ring would be filling and draining most of the time.
_UNTRIED = "untried"


class Habits:
    """What earlier passes through a stack have shown."""

    def __init__(self) -> None:
        self.draws_between: set[str] = set()  # the generators that the model's own code draws from between layers
        self.draws_unasked: set[str] = set()
        self.is_broken_up: dict[bool, bool] = {}  # by whether gradients are on


class Pass:
    """One call of the module that goes through a stack."""

    def __init__(self, stack: Stack, checkpointing: Checkpointing) -> None:
        self.stack = stack
        self.checkpointing = checkpointing
        self.move = ""  # until its first layer is called
        self.unlike: frozenset[int] = frozenset()  # the layers that the ranks have set up differently
        self.is_timed = False
        self.arguments: dict[Hashable, Arguments] = {}
        self.offload = Offload()
        self.random_after_trial: RandomStates = {}
        self.chains = 0  # that had been foreseen
        self.chained_layers = 0


class Passes:
    def __init__(self, conductor: Conductor, stacks: list[Stack]) -> None:
        self._conductor = conductor
        self._parts = conductor.parts
        self._tools = conductor.parts.tools
        self._habits = {stack: Habits() for stack in stacks}
        self._open: dict[Stack, Pass] = {}
        self._chain: Chain | None = None
        self._chain_pass: Pass | None = None
        self._is_trial = False  # of that chain
        self._has_peers = conductor.parts.store.grid.stages > 1
        self._device_type = self._tools.device.type

    @contextmanager
    def through(self, stack: Stack) -> Iterator[None]:
        outer = self._open.get(stack)
        with self._tools.library.around_stack(stack) as checkpointing:
            current = self._open[stack] = Pass(stack, checkpointing)
            try:
                yield
                self.run_chain()
            finally:
                self.drop_chain()
                self._open.pop(stack)
                self._open.update({stack: outer} if outer else {})
        if current.chains > 1:
            is_short = current.chained_layers < _SHORTEST_CHAINS * current.chains
            self._habits[stack].is_broken_up[torch.is_grad_enabled()] = is_short

    def call_layer(self, known: Known, stock: Callable[..., object], /, *args: object, **kwargs: object) -> object:
        current = self._open.get(known.layer.stack)
        if current is None:
            return self._call_by_itself(known, stock, args, kwargs)
        key = None if args else hidden_key(args, kwargs)
        hidden = args[0] if args else kwargs.pop(key) if key else None
        call = LayerCall(stock, hidden, key, args[1:] if hidden is not None else args, kwargs)
        if not current.move:
            self._begin(current, hidden)
        hooks = torch._C._autograd._top_saved_tensors_default_hooks(False)
        if hooks is not None and not self._tools.library.is_offloading(hooks[0]):
            return self._visit(known, current, call, "the script has a checkpoint around it", is_plain=True)
        if current.move == "weights":
            return self._visit(known, current, call, "")
        if hooks is not None:  # they would see only this rank's layers, and in many backward passes
            current.checkpointing = Checkpointing(frozenset(layer.number for layer in current.stack.layers), True)
        try:
            return self._send(known, current, call)
        except CannotTravel as kind:
            reason = f"it takes a {kind}, which cannot travel"
        return self._visit(known, current, call, reason)

    def run_chain(self) -> Any:
        """Returns the result of a chain that was not predicted, or the owner's refusal."""
        chain, current = self._chain, self._chain_pass
        if chain is None or current is None:
            return None
        self._chain = None
        try:
            is_trial = self._is_trial
            request, taps = chain.request(is_trial, current.checkpointing)
            timed = current.stack if current.is_timed else None
            delivery = self._conductor.run_chain(chain, request, timed)
            for tap, values in zip(taps, delivery.taps, strict=True):
                lazy.fill(tap, values)
            if request.is_predicted:
                self._habits[current.stack].draws_unasked.update(set(delivery.drew) - chain.draws)
            else:
                chain.draws = set(delivery.drew)
            current.chains += not is_trial
            current.chained_layers += len(chain.layers) * (not is_trial)
            result = None
            with torch.inference_mode(False), torch.set_grad_enabled(chain.mode.has_gradients):
                for position, answer, tensors in delivery.answers:
                    result = answer, None if answer.refusal else chain.apply(position, answer, tensors)
            return result
        finally:
            chain.close()

    def drop_chain(self) -> None:
        if self._chain is not None:
            self._chain.close()
        self._chain = self._chain_pass = None

    def _call_by_itself(self, known: Known, stock: Callable[..., object], args: Any, kwargs: Any) -> Any:
        """As when a checkpoint of the script's own recomputes it."""
        stack = known.layer.stack
        with self._conductor.forward({**dict(enumerate(args)), **kwargs}), self.through(stack):
            if self._parts.rounds.state is State.BACKWARD:
                self._open[stack].move = "weights"
            return self.call_layer(known, stock, *args, **kwargs)

    def _begin(self, current: Pass, hidden: Any) -> None:
        self.run_chain()
        stack, conductor = current.stack, self._conductor
        is_tensor = isinstance(hidden, torch.Tensor) and not hidden.is_nested
        tokens = hidden.shape[:-1].numel() if is_tensor else 0
        if stack in conductor.opened_for_generation:
            current.move, current.unlike = conductor.opened_for_generation[stack]
            return
        opening = Opening(
            settings=conductor.digests(stack),
            hidden_bytes=hidden.numel() * hidden.element_size() if is_tensor else 0,
            tokens=tokens,
            trains=torch.is_grad_enabled(),
            seconds_per_token=conductor.chooser.seconds_per_token(stack, tokens),
            has_room=conductor.has_room_for_visits(),
            is_broken_up=self._habits[stack].is_broken_up.get(torch.is_grad_enabled(), False),
        )
        current.move, current.unlike = conductor.open(stack, opening)
        current.is_timed = self._parts.rounds.state is not State.GENERATING and conductor.chooser.wants_time(
            stack, tokens
        )

    def _send(self, known: Known, current: Pass, call: LayerCall) -> Any:
        layer, hidden, chain = known.layer, call.hidden, self._chain
        if not known.settings.is_current():
            return self._visit(known, current, call, "the model changes its settings during the call")
        if known.settings.problem or layer.number in current.unlike:
            reason = known.settings.problem or "its adapters, hooks, buffers or settings differ between the ranks"
            return self._visit(known, current, call, reason)
        is_next = chain is not None and hidden is chain.last()
        if not is_next:
            self.run_chain()
            if not isinstance(hidden, torch.Tensor) or hidden.device != self._tools.device:
                raise CannotTravel("first argument that is no tensor on the device")
            check_plain(hidden)
        arguments = self._arguments(current, call)
        has_gradients = torch.is_grad_enabled()
        situation = layer.module.training, has_gradients, bool(arguments.caches)
        reason = self._parts.knowledge.verdicts.get((known.kind, situation), _UNTRIED)
        reason = reason or known.problems.get(situation, "")
        if reason:
            return self._visit(known, current, call, reason)
        is_autocast = torch.is_autocast_enabled(self._device_type)
        autocast = str(torch.get_autocast_dtype(self._device_type)) if is_autocast else None
        mode = has_gradients, autocast, self._tools.library.collecting()
        step = step_of(layer, arguments, known.cache_keys, self._tools)
        chain = self._chain  # which an argument may have run
        if chain is not None and not (chain.mode == mode and self._chain_pass is current and chain.takes(step)):
            self.run_chain()
            chain = None
        form = (chain.hidden[1], chain.has_gradient) if chain else (str(hidden.dtype), hidden.requires_grad)
        key = arguments.form, situation, mode, form
        trains = has_gradients and any(map(_requires_grad, known.settings.weights))
        prediction = known.predictions.get(key)
        habits = self._habits[current.stack]
        if current.random_after_trial:
            habits.draws_between.update(randomness.changed_since(current.random_after_trial))
            current.random_after_trial = {}
        if prediction is None or (prediction.draws and not habits.draws_between.isdisjoint(prediction.draws)):
            return self._send_alone(known, current, call, step, Mode(*mode), key, situation, trains)
        if chain is None:
            chain = self._new_chain(current, hidden, Mode(*mode), is_trial=False)
            chain.draws.update(habits.draws_unasked)
        chain.add(step, trains or prediction.has_gradient)
        result = chain.predict(prediction)
        if mode[2] and layer is current.stack.layers[-1]:  # the model may return what it has collected without a read
            self.run_chain()
        return result

    def _send_alone(
        self,
        known: Known,
        current: Pass,
        call: LayerCall,
        step: Step,
        mode: Mode,
        key: Hashable,
        situation: Situation,
        trains: bool,
    ) -> Any:
        self.run_chain()
        is_trial = key not in known.predictions
        chain = self._new_chain(current, call.hidden, mode, is_trial)
        chain.add(step, trains)
        answer, result = self.run_chain()
        if answer.refusal:
            known.problems[situation] = answer.refusal
            return self._visit(known, current, call, answer.refusal)
        if is_trial:
            known.predictions[key] = _prediction(answer, chain)
            current.random_after_trial = randomness.read(randomness.generators_of(self._tools.device))
        return result

    def _new_chain(self, current: Pass, hidden: torch.Tensor, mode: Mode, is_trial: bool) -> Chain:
        self._chain = Chain(hidden, mode, self._tools, self.run_chain, self._conductor.back_through_chain)
        self._chain_pass = current
        self._is_trial = is_trial
        return self._chain

    def _arguments(self, current: Pass, call: LayerCall) -> Arguments:
        signature = call.hidden_key, *map(id, call.args), *call.kwargs, *map(id, call.kwargs.values())
        if signature in current.arguments:
            return current.arguments[signature]
        arguments = Arguments(call.args, call.kwargs, call.hidden_key, self._tools.values, self._tools.library)
        if arguments.is_reusable:
            current.arguments[signature] = arguments
        return arguments

    def _visit(self, known: Known, current: Pass, call: LayerCall, reason: str, is_plain: bool = False) -> Any:
        """``reason`` says why the layer cannot run on its owner, if it was meant to."""
        conductor, layer, knowledge = self._conductor, known.layer, self._parts.knowledge
        if reason not in ("", _UNTRIED) and self._has_peers:
            if conductor.chooser.move == "activations":
                raise ZeroExtError(
                    f"{layer.name} cannot run on its owner, because {reason}. Remove zero_ext.pipeline.move, and such "
                    "a layer runs on its caller."
                )
            conductor.visited_because[layer.number] = reason
        self.run_chain()
        has_cache = any(map(self._tools.library.is_cache, (*call.args, *call.kwargs.values())))
        situation = known.situation = layer.module.training, torch.is_grad_enabled(), has_cache
        is_untried = (known.kind, situation) not in knowledge.verdicts and not known.settings.problem
        may_recompute = conductor.budget is not None and torch.is_grad_enabled()
        tries = is_untried and not is_plain and (reason == _UNTRIED or may_recompute)
        saving = None
        if not is_plain:
            is_checkpointed = layer.number in current.checkpointing.layers
            saving = Saving(conductor.budget, is_checkpointed, current.checkpointing.offloads, current.offload)
        following = current.stack.layers[layer.number - current.stack.layers[0].number + 1 :][:1]
        goes_on = reason != _UNTRIED and self._parts.rounds.state is not State.BACKWARD
        likely = tuple(
            other.number for other in following if goes_on and self._is_visited(other.number, current, known)
        )
        visit = conductor.visit(layer, likely)
        is_timed = current.is_timed and not tries and isinstance(call.hidden, torch.Tensor)
        with conductor.timing(current.stack, visit, call.hidden) if is_timed else nullcontext():
            return conductor.visits.run(known, visit, call, saving, situation if tries else None)

    def _is_visited(self, number: int, current: Pass, like: Known) -> bool:
        """A guess, which decides only what is brought ahead."""
        other = self._parts.knowledge.layers[number]
        is_bound = bool(other.settings.problem) or number in current.unlike or number in self._conductor.visited_because
        has_problem = bool(self._parts.knowledge.verdicts.get((other.kind, like.situation)))
        return current.move == "weights" or is_bound or has_problem


def _prediction(answer: Answer, chain: Chain) -> Prediction | None:
    records = list(_records(answer.result))
    is_plain = all(record == HIDDEN or (type(record) is Same and record.position >= 0) for record in records)
    if not (is_plain and HIDDEN in records and answer.tensors[0] == chain.hidden):
        return None
    result = HIDDEN if type(answer.result) is Given else answer.result
    return Prediction(result, tuple(chain.draws), 0 in answer.with_gradient)


def _records(code: Code) -> Iterator[Any]:
    """All but the containers, the flags and None. A number may be another one next time."""
    if type(code) in (tuple, list, dict):
        for item in code.values() if type(code) is dict else code:
            yield from _records(item)
    elif code is not None and type(code) is not bool:
        yield code
