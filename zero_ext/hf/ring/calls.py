"""Turns the calls of a model's layers into waves, forward and backward, and keeps the ranks in step."""

import functools
import itertools
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch.utils.hooks import RemovableHandle
from transformers.modeling_layers import GradientCheckpointingLayer

from zero_ext import comm
from zero_ext.errors import ZeroExtError
from zero_ext.hf.replay.absent import running_on
from zero_ext.hf.ring import cache, messages, remembered
from zero_ext.hf.ring.budget import RingBudget
from zero_ext.hf.ring.generation_budget import GenerationBudget
from zero_ext.hf.ring.requests import Request, Sent
from zero_ext.hf.ring.serving import Server
from zero_ext.hf.ring.stacks import Stack, refuse_hooks_with_batch_data
from zero_ext.patching import Patches, overridden
from zero_ext.pipe.runtime import failure
from zero_ext.pipe.runtime.clock import Activity
from zero_ext.pipe.runtime.failure import Failure
from zero_ext.pipe.runtime.interrupts import DeferredInterrupt
from zero_ext.pipe.runtime.wave import Serve, Wave
from zero_ext.pipe.runtime.wire import StageIO
from zero_ext.wording import named_ranks

_CALL = "the model, its backward pass and engine.step under the ring"
_ADVICE = "As under ZeRO-3, all ranks must make the same calls of the model, and the same backward passes."
_ring_numbers = itertools.count()


class Dropped(BaseException):
    """Leaves the model's forward pass after a failure elsewhere, past any ``except Exception`` in it."""


class Ring:
    """One model's part in the ring. ``core`` is the engine that holds its layers."""

    def __init__(self, core: Any, model: Any, stacks: list[Stack], owners: tuple[int, ...]) -> None:
        self.core, self.stacks, self.owners = core, stacks, owners
        self.name = f"{type(model).__name__} (model {next(_ring_numbers)})"
        self.shared, self.store = messages.SharedObjects(model), cache.Store()
        self.world = comm.world("a call of the model under the ring")
        self.wave: Wave | None = None  # the one that is under way
        self.generation: Any = None  # while ``generate`` runs, it decides who takes part in each wave
        self.backward_waves = 0
        self._call: _Call | None = None
        self._call_numbers = itertools.count()
        self._hooks_seen: dict[str, int] = {}  # by stack, the count of all hooks ever made when it was last searched
        self._cached_layers: list[set[Any]] = [
            {part.layer_idx for part in layer.modules() if type(getattr(part, "layer_idx", None)) is int}
            for stack in stacks
            for layer in stack.layers
        ]
        self.budget = None if core.settings.memory_budget is None else RingBudget(self, model)
        self.generation_budget = None if self.budget is None else GenerationBudget(self.budget, model)

    def attach(self, patches: Patches) -> None:
        for stack in self.stacks:
            patches.wrap(stack.caller, "forward", functools.partial(self._call_stack, stack))
            for number, layer in zip(stack.numbers, stack.layers, strict=True):
                patches.wrap(layer, "forward", functools.partial(self._call_layer, number, layer))
        if self.budget is not None:
            self.budget.attach(patches)

    def mode(self) -> str:
        return _mode_of(self.stacks[-1])

    def agree(self, place: str) -> None:
        """Collective over the job. Raises on every rank unless all have come to the same ``place``."""
        if self.wave is not None:
            self.end_wave(ZeroExtError("An earlier backward pass through the model did not reach its end."))
        self.core.clock.begin(Activity.WAIT, self.core.clock.stage, None)
        comm.roll_call(_CALL, _ADVICE)
        if len(places := self.world.distinct(f"{place} of {self.name}".encode())) > 1:
            found = "; ".join(f"{named_ranks(ranks)} in {text.decode()}" for text, ranks in places.items())
            raise ZeroExtError(f"The ranks are in different places: {found}. {_ADVICE}")

    def begin_wave(self, layers: range, serve: Serve, kind: Activity) -> Wave:
        self.wave = Wave(self.core.wiring, self.core.gradients_of_wave(kind), layers, self.owners, serve, kind)
        return self.wave

    def drain(self, error: BaseException | None = None) -> Failure | None:
        """Serve the rest of the wave. Returns this rank's failure, if it had one."""
        wave, self.wave = self.wave, None
        assert wave is not None
        if error is not None and not isinstance(error, Dropped):
            wave.fail(error)
        wave.finish()
        return wave.failure

    def end_wave(self, error: BaseException | None = None) -> None:
        """Collective over the job. Raises on every rank if the wave has failed on one."""
        is_backward = self._call is None
        mine = self.drain(error)
        self.core.clock.begin(Activity.WAIT, self.core.clock.stage, None)
        if urgency := self.world.max(failure.urgency(mine))[0]:
            self.store.clear()
            if is_backward:
                self.core.drop_gradients()
                self.backward_waves = 0
            raise failure.error_for_this_rank(urgency, mine, self.world)
        self.core.clock.begin(Activity.BACKWARD if is_backward else Activity.FORWARD, self.core.clock.stage, None)

    def new_server(self) -> Server:
        return Server(self.core.own_layers, self.shared, self.store, self.core.device, self.budget)

    def _call_stack(self, stack: Stack, stock: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        if self._call is not None:
            raise ZeroExtError(f"{self.name} is called from within its own forward pass, which the ring cannot serve.")
        with (
            DeferredInterrupt(),
            self.core.clock.unless_training(),
            self._one_call(stack) as call,
            running_on(self.core.device),
            _without_checkpoints(stack, call.server),
        ):
            if self._hooks_seen.get(stack.name) != RemovableHandle.next_id:  # a search for each token would be slow
                refuse_hooks_with_batch_data(self.core.module.model, stack)
                self._hooks_seen[stack.name] = RemovableHandle.next_id
            return stock(*args, **kwargs)

    @contextmanager
    def _one_call(self, stack: Stack) -> Iterator["_Call"]:
        if self.generation is None:
            self.agree(f"a forward pass through {stack.name} {_mode_of(stack)}")
        else:
            self.generation.wait_for_turn(stack)
        call = self._call = _Call(self, stack, next(self._call_numbers) if self.generation is None else -1)
        self.begin_wave(stack.numbers, call.server.forward, Activity.FORWARD)
        end = self.end_wave if self.generation is None else self.generation.end_wave
        try:
            yield call
        except comm.CommError:
            self.wave = None
            raise
        except BaseException as error:
            end(error)
            raise
        else:
            end()
        finally:
            self._call = None
            call.end_forward()

    def _call_layer(self, number: int, layer: Any, stock: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        call, wave, device = self._call, self.wave, self.core.device
        if call is None or wave is None or number not in call.stack.numbers or wave.has_passed(number):
            raise ZeroExtError(
                f"Layer {number} of {self.name} is called by itself, or a second time, as by a checkpoint of the "
                "script's own around it. The ring passes each layer once in a call of the model. To recompute layers, "
                "use the model's gradient checkpointing or zero_ext.pipeline.memory_budget."
            )
        own = remembered.for_request(layer, self.core.module.layout.remembered.get(number, ()))
        request = Request(args, kwargs, own, self._cached_layers[number], self.store, owner := self.owners[number])
        if (reply := wave.ask(number, request.message(self.shared, call.sent.setdefault(owner, {}), device))) is None:
            raise Dropped
        *outputs, random_state = reply.tensors
        messages.set_random_state(random_state, device)
        if any(reply.needs_gradient):
            outputs = call.attach(number, request.inputs, outputs, reply.needs_gradient)
        result = request.result(reply.description, outputs, device)
        remembered.write(layer, own)
        return result


class _Call:
    """One call of a stack. The caller's autograd graph keeps it, and with it the graphs that this rank has served."""

    def __init__(self, ring: Ring, stack: Stack, number: int) -> None:
        self._ring, self.stack, self._number = ring, stack, number
        self.server = ring.new_server()
        self.sent: dict[int, Sent] = {}
        self._token: torch.Tensor | None = None  # chains the layers' nodes, so that each backward pass runs them all
        self._wave: Wave | None = None
        self._is_spent = False

    def attach(self, number: int, inputs: list[Any], outputs: list[Any], needs_gradient: list[bool]) -> list[Any]:
        if self._token is None:
            self._token = _WaveEnd.apply(torch.empty(0, device=self._ring.core.device, requires_grad=True), self)
            if self._ring.budget is not None:
                self._ring.budget.expect_backward(self)
        wanted = list(itertools.compress(outputs, needs_gradient))
        self._token, *attached = _RemoteLayer.apply(self._token, self, number, needs_gradient, wanted, *inputs)
        return [attached.pop(0) if needed else output for output, needed in zip(outputs, needs_gradient, strict=True)]

    def end_forward(self) -> None:
        self._token = None
        self.sent.clear()
        self.server.received.clear()

    def backward(self, number: int, gradients: list[Any], goes_on: bool) -> list[Any]:
        ring = self._ring
        if self._wave is None:
            if self._is_spent or torch.is_grad_enabled():
                raise ZeroExtError("The ring runs one backward pass for a call, with no retain_graph or create_graph.")
            ring.agree(f"the backward pass of call {self._number}")
            ring.backward_waves += 1
            self._wave = ring.begin_wave(self.stack.numbers[::-1], self.server.backward, Activity.BACKWARD)
            self._is_spent = True
        if not goes_on:
            self._wave.fail(
                ZeroExtError("The ring cannot run torch.autograd.grad, or backward(inputs=...), through a layer.")
            )
        if (reply := self._wave.ask(number, StageIO(None, gradients, []))) is None:
            self.end_backward()
        assert reply is not None
        return reply.tensors

    def end_backward(self) -> None:
        self._wave = None
        try:
            self._ring.end_wave()
        finally:
            self.server.graphs.clear()
        if self._ring.budget is not None:
            self._ring.budget.after_backward(self)


class _WaveEnd(torch.autograd.Function):
    """Comes last in a call's backward pass, and serves the other ranks until they are through."""

    @staticmethod
    def forward(ctx: Any, anchor: torch.Tensor, call: _Call) -> torch.Tensor:
        ctx.call = call
        return torch.empty_like(anchor)

    @staticmethod
    def backward(ctx: Any, _: Any) -> Any:
        ctx.call.end_backward()
        return None, None


class _RemoteLayer(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, token: Any, call: _Call, number: int, needed: list[bool], outputs: Any, *inputs: Any) -> Any:
        ctx.call, ctx.number, ctx.needed, ctx.device, ctx.inputs = call, number, needed, token.device, len(inputs)
        ctx.set_materialize_grads(False)
        return torch.empty_like(token), *outputs

    @staticmethod
    def backward(ctx: Any, _: Any, *gradients: Any) -> Any:
        supply = iter(gradients)
        goes_on = torch._C._will_engine_execute_node(ctx.next_functions[0][0])
        found = ctx.call.backward(ctx.number, [next(supply) if needed else None for needed in ctx.needed], goes_on)
        return torch.empty(0, device=ctx.device), None, None, None, None, *(found or [None] * ctx.inputs)


def _mode_of(stack: Stack) -> str:
    """An owner runs its layers as it has switched them itself, so the ranks must agree on that."""
    switches = [(vars(p).get("_disable_adapters"), vars(p).get("_active_adapter")) for p in stack.layers[-1].modules()]
    adapters = {"off" if is_off else f"{active}" for is_off, active in switches if active is not None}
    gradients = "with" if torch.is_grad_enabled() else "without"
    mode = f"({gradients} gradients, in {'train' if stack.caller.training else 'eval'} mode"
    return f"{mode}, adapters {', '.join(sorted(adapters))})" if adapters else f"{mode})"


@contextmanager
def _without_checkpoints(stack: Stack, server: Server) -> Iterator[None]:
    """No checkpoint may enclose a transfer. The owner recomputes the layers that the model would."""
    in_layers = isinstance(stack.layers[0], GradientCheckpointingLayer)
    with ExitStack() as cleanup:
        for number, layer in zip(stack.numbers, stack.layers, strict=True):
            if getattr(layer if in_layers else stack.caller, "gradient_checkpointing", False) and layer.training:
                server.checkpointed.add(number)
                cleanup.enter_context(overridden(layer, gradient_checkpointing=False))
        if server.checkpointed and not in_layers:
            cleanup.enter_context(overridden(stack.caller, gradient_checkpointing=False))
        yield
