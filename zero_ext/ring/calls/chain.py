"""The caller's side of a wave: it records the calls of layers, writes one request, and acts on the answers."""

import weakref
from collections import defaultdict
from collections.abc import Callable, Hashable
from contextlib import ExitStack
from typing import Any, NamedTuple

import torch

from zero_ext.errors import ZeroExtError
from zero_ext.ring.calls import lazy, randomness
from zero_ext.ring.calls.arguments import Arguments, check_plain, entries_in, put_entries
from zero_ext.ring.calls.cached import Handle, Keeper, Kept
from zero_ext.ring.calls.messages import (
    Answer,
    BackwardRequest,
    Cached,
    Call,
    Code,
    Given,
    Mode,
    Request,
    Same,
    Spec,
    dtype_named,
    pack,
    spec_of,
)
from zero_ext.ring.calls.values import Values
from zero_ext.ring.layers import Layer
from zero_ext.ring.library import Checkpointing, Library, Table
from zero_ext.ring.weights import remote

HIDDEN = Given(0)


class Prediction(NamedTuple):
    """A layer's result for one form of arguments: one tensor like its hidden state, and perhaps some arguments."""

    result: Code
    draws: tuple[str, ...]
    has_gradient: bool


class Tools(NamedTuple):
    values: Values
    library: Library
    keeper: Keeper
    device: torch.device


class Step(NamedTuple):
    """One call of a layer, described for its owner."""

    layer: Layer
    arguments: Arguments
    tables: list[Table]
    keys: tuple[int, ...]
    entries: bytes
    tensors: list[torch.Tensor]  # that the entries name
    handles: list[Handle]  # which must live until the request is written


def step_of(layer: Layer, arguments: Arguments, keys: tuple[int, ...], tools: Tools) -> Step:
    """Raises ``CannotTravel``."""
    if not arguments.caches:
        return Step(layer, arguments, [], keys, b"", [], [])
    tables: list[Table] = []
    for cache in arguments.caches.values():
        tables += tools.library.tables(cache, keys)
    named = _Named(layer.owner, tools)
    entries = pack(tools.values.encode(entries_in(tables, keys), named.record))
    return Step(layer, arguments, tables, keys, entries, named.tensors, named.handles)


class _Named:
    """The tensors that a layer's entries in the caches name."""

    def __init__(self, owner: int, tools: Tools) -> None:
        self._owner = owner
        self._tools = tools
        self.tensors: list[torch.Tensor] = []
        self.handles: list[Handle] = []

    def record(self, tensor: torch.Tensor) -> Code:
        if type(tensor) is Kept:
            handle = tensor.handle
            if handle is not None and handle.keeper is self._tools.keeper and handle.owner == self._owner:
                self.handles += (handle,)
                operations = tensor.operations and self._tools.values.encode(tensor.operations, self.record)
                return Cached(handle.number, None, operations)
            tensor = tensor.fetch()
        check_plain(tensor)
        self.tensors.append(tensor)
        return Given(len(self.tensors) - 1)


class Chain:
    """``run`` is called when one of its results is first read, and ``backward`` by autograd, with the gradients."""

    def __init__(
        self,
        hidden: torch.Tensor,
        mode: Mode,
        tools: Tools,
        run: Callable[[], None],
        backward: Callable[["Chain"], list[torch.Tensor | None]],
    ) -> None:
        self.mode = mode
        self.hidden = spec_of(hidden)
        self.backward = backward
        self.layers: list[Layer] = []
        self.tensors = [hidden]
        self.draws: set[str] = set()
        self.round = 0  # in which it ran
        self.last: Callable[[], torch.Tensor | None] = lambda: None
        self.gradients: dict[Hashable, torch.Tensor] = {}
        self.call: Any = None  # which keeps what this rank has served beside this chain
        self._tools = tools
        self._run = run
        self._blank = remote.placeholder(self.hidden[0], hidden.dtype, tools.device)
        self._version = -1 if hidden.is_inference() else hidden._version
        self._steps: list[Step] = []
        self._positions: dict[int, int] = {}  # by id, of the tensors beside the hidden state
        self._calls: dict[Arguments, int] = {}
        self._results: list[Code] = []
        self._lazies: list[weakref.ref[torch.Tensor]] = []
        self._guards = ExitStack()
        self._token: torch.Tensor | None = None
        self._with_gradient: list[int] = [0] if mode.has_gradients and hidden.requires_grad else []
        self._first_with_gradient = 0 if self._with_gradient else None  # the first layer whose input needs one
        self._wanted: dict[tuple[int, int], Spec] = {}

    @property
    def has_gradient(self) -> bool:
        return self._first_with_gradient is not None

    def takes(self, step: Step) -> bool:
        """One autograd node stands for the chain, so all arguments that need a gradient must be known by then."""
        if step.layer.number <= self.layers[-1].number:
            return False
        if self._token is None or (step.arguments in self._calls and not step.tensors):
            return True
        return all(id(t) in self._positions or not t.requires_grad for t in (*step.arguments.tensors, *step.tensors))

    def add(self, step: Step, trains: bool) -> None:
        """``trains`` says whether the layer has a weight that needs a gradient."""
        self.layers += (step.layer,)
        self._steps += (step,)
        if step.arguments not in self._calls:
            self._calls[step.arguments] = len(self._calls)
            for cache in step.arguments.caches.values():
                self._guards.enter_context(self._tools.library.watching(cache, self._run))
        needs_gradient = False
        for tensor in (*step.arguments.tensors, *step.tensors):
            needs_gradient |= self._note(tensor, step.layer.owner)
        if self._first_with_gradient is None and self.mode.has_gradients and (trains or needs_gradient):
            self._first_with_gradient = len(self.layers)

    def predict(self, prediction: Prediction) -> Any:
        """The result of the layer that was added last, with a lazy hidden state."""
        self._results += (prediction.result,)
        self.draws.update(prediction.draws)
        hidden: Any = self._blank.data
        if self.has_gradient:
            hidden = self._attached(hidden, len(self.layers) - 1)
        hidden.run = self._run
        hidden.__class__ = lazy.Lazy
        self.last = weakref.ref(hidden)
        self._lazies += (self.last,)
        if prediction.result is HIDDEN:
            return hidden
        given = self._steps[-1].arguments.tensors
        return self._tools.values.decode(
            prediction.result, lambda record: hidden if type(record) is Given else given[record.position]
        )

    def request(self, is_trial: bool, checkpointing: Checkpointing) -> tuple[Request, list[torch.Tensor]]:
        """Also the lazy results that someone still holds, which must not die before they are filled."""
        self._guards.close()
        hidden = self.tensors[0]
        is_changed = self._version not in (-1, None if hidden.is_inference() else hidden._version)
        if is_changed or any(arguments.current_versions() != arguments.versions for arguments in self._calls):
            raise ZeroExtError(
                f"The model has changed a tensor in place after passing it to layer {self.layers[0].name} or a later "
                'one. Change a copy of it, or set zero_ext.pipeline.move to "weights".'
            )
        alive = [reference() for reference in self._lazies]
        forms = list({id(result): result for result in self._results}.values())
        numbers = {id(result): number for number, result in enumerate(forms)}
        generators = self.draws if self._results else randomness.generators_of(self._tools.device)
        layers = tuple([layer.number for layer in self.layers])
        released = self._tools.keeper.take_released()
        if self._results:
            self._vacate_caches()
        request = Request(
            layers=layers,
            mode=self.mode,
            is_predicted=bool(self._results),
            is_trial=is_trial,
            calls=tuple(map(self._call_of, self._calls)),
            of_layers_call=tuple([self._calls[step.arguments] for step in self._steps]),
            of_layers_entries=tuple([step.entries for step in self._steps]),
            of_layers_tensors=tuple([self._places(step.tensors) if step.tensors else () for step in self._steps]),
            first_with_gradient=len(layers) if self._first_with_gradient is None else self._first_with_gradient,
            of_layers_result=tuple(map(numbers.__getitem__, map(id, self._results))),
            results=tuple(forms),
            tensors=tuple(map(spec_of, self.tensors)),
            with_gradient=tuple(self._with_gradient),
            taps=tuple([position for position, tensor in enumerate(alive) if tensor is not None]),
            checkpointed=tuple(checkpointing.layers.intersection(layers)),
            offloads=checkpointing.offloads,
            random=randomness.read(sorted(generators)),
            released=released,
            consumed=self._tools.keeper.take_released(),
        )
        return request, [tensor for tensor in alive if tensor is not None]

    def apply(self, position: int, answer: Answer, tensors: list[torch.Tensor]) -> Any:
        """Does to the caches and the collected outputs what the layer did, and returns a result that was not lazy."""
        step, tools = self._steps[position], self._tools
        for index in answer.with_gradient:
            tensors[index] = self._attached(tensors[index], (position, index))

        def tensor_of(record: Any) -> torch.Tensor:
            if type(record) is Given:
                return tensors[record.position]
            if type(record) is Same:
                return self.tensors[0] if record.position < 0 else step.arguments.tensors[record.position]
            shape, dtype = record.spec
            handle = None if record.number is None else Handle(tools.keeper, step.layer.owner, record.number, shape)
            return Kept.of(shape, dtype_named(dtype), tools.device, handle)

        if step.tables:
            put_entries(step.tables, tools.values.decode(answer.entries, tensor_of))
        if answer.collected:
            tools.library.deliver(tools.values.decode(answer.collected, tensor_of))
        return None if self._results else tools.values.decode(answer.result, tensor_of)

    def close(self) -> None:
        """From here on the chain keeps no tensor, and only the autograd graph keeps the chain."""
        self._guards.close()
        self._token = None
        self._run = _has_failed
        for reference in self._lazies:
            if type(tensor := reference()) is lazy.Lazy:
                tensor.run = _has_failed
        for held in (self.tensors, self._steps, self._calls, self._positions, self._lazies):
            held.clear()

    def backward_request(self) -> BackwardRequest:
        """Counts its layers from the last that has a gradient."""
        last = max(key if isinstance(key, int) else key[0] for key in self.gradients)  # type: ignore[index]
        first = max((self._first_with_gradient or 0) - 1, 0)
        layers = self.layers[first : last + 1][::-1]
        extras = [(key, gradient) for key, gradient in self.gradients.items() if isinstance(key, tuple)]
        owners = {layer.owner for layer in layers}
        return BackwardRequest(
            layers=tuple([layer.number for layer in layers]),
            hidden=self.hidden,
            taps=tuple(sorted(self.layers[key].number for key in self.gradients if isinstance(key, int))),
            extras=tuple((self.layers[key[0]].number, key[1], spec_of(gradient)) for key, gradient in extras),
            wants_hidden=self._first_with_gradient == 0,
            wanted=tuple((*key, spec) for key, spec in self._wanted.items() if key[0] in owners),
            retains_graph=torch._C._autograd._get_current_graph_task_keep_graph(),
        )

    def input_gradients(self, hidden: Any, others: list[tuple[int, torch.Tensor]]) -> list[torch.Tensor | None]:
        """In the order of the node's inputs. ``others`` has each owner's part, with the tensor's position."""
        parts = defaultdict(list, {0: [hidden]})
        for position, gradient in others:
            parts[position].append(gradient)
        return [sum(parts[place][1:], parts[place][0]) if parts[place] else None for place in self._with_gradient]

    def _vacate_caches(self) -> None:
        """The answers replace these entries. What nobody else holds is freed layer by layer, not a wave later."""
        for step in self._steps:
            for table in step.tables if step.handles else ():
                for key in step.keys if type(table) is list else ():
                    table[key : key + 1] = [None] * (key < len(table))
            step.handles.clear()

    def _note(self, tensor: torch.Tensor, owner: int) -> bool:
        """Whether it needs a gradient."""
        key = id(tensor)
        if key not in self._positions:
            self._positions[key] = len(self.tensors)
            self.tensors.append(tensor)
            if self.mode.has_gradients and tensor.requires_grad:
                self._with_gradient.append(self._positions[key])
        if self._positions[key] not in self._with_gradient:
            return False
        self._wanted[owner, self._positions[key]] = spec_of(tensor)
        return True

    def _places(self, tensors: list[torch.Tensor]) -> tuple[int, ...]:
        return tuple([self._positions[id(tensor)] for tensor in tensors])

    def _call_of(self, arguments: Arguments) -> Call:
        places = self._places(arguments.tensors)
        return Call(arguments.args, arguments.kwargs, arguments.hidden_key, tuple(arguments.caches), places)

    def _attached(self, tensor: torch.Tensor, key: Hashable) -> torch.Tensor:
        if self._first_with_gradient is None:  # it needs one for a reason that the caller could not see
            self._first_with_gradient = 1
        if self._token is None:
            anchor = torch.empty(0, device=self._tools.device, requires_grad=True)
            with torch.enable_grad():
                inputs = [self.tensors[position] for position in self._with_gradient]
                self._token = _Start.apply(anchor.clone(), self, *inputs)
        if torch.is_grad_enabled():
            return _Result.apply(self._token, self, key, [tensor])
        with torch.enable_grad():
            return _Result.apply(self._token, self, key, [tensor])


def _has_failed() -> None:
    raise ZeroExtError("This tensor comes from a call of the model that has failed, and has no values.")


class _Start(torch.autograd.Function):
    """Runs the chain's backward wave, once all of its results have their gradients."""

    @staticmethod
    def forward(ctx: Any, anchor: torch.Tensor, chain: Chain, *inputs: torch.Tensor) -> torch.Tensor:
        ctx.chain = chain
        ctx.set_materialize_grads(False)
        return torch.empty_like(anchor)

    @staticmethod
    def backward(ctx: Any, _: object) -> Any:
        if torch.is_grad_enabled() or not torch._C._will_engine_execute_node(ctx.next_functions[0][0]):
            ctx.chain.gradients.clear()
            raise ZeroExtError(
                "With activations moving, the ring cannot run torch.autograd.grad, backward(inputs=...) or "
                'create_graph through a layer. Set zero_ext.pipeline.move to "weights".'
            )
        if not ctx.chain.gradients:
            return (None,) * len(ctx.needs_input_grad)
        return None, None, *ctx.chain.backward(ctx.chain)


class _Result(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, token: torch.Tensor, chain: Chain, key: Hashable, tensor: list[torch.Tensor]) -> torch.Tensor:
        ctx.chain = chain
        ctx.key = key
        ctx.set_materialize_grads(False)
        return tensor[0]

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor | None) -> Any:
        if gradient is not None:
            ctx.chain.gradients[ctx.key] = gradient.to_dense()
        return None, None, None, None
