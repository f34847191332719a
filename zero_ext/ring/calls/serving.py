"""The owner's side of a wave: it runs its layers on every caller's batch, and keeps the graphs for the way back."""

import functools
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any

import torch

from zero_ext.budget.offload import Offload
from zero_ext.errors import ZeroExtError
from zero_ext.pipe.runtime.backward import StageGraph
from zero_ext.pipe.runtime.wire import StageIO
from zero_ext.ring.calls import cached
from zero_ext.ring.calls.arguments import entries_in, put_entries
from zero_ext.ring.calls.chain import HIDDEN, Tools
from zero_ext.ring.calls.knowledge import Knowledge
from zero_ext.ring.calls.messages import Answer, Cached, Code, Given, Request, Same, spec_of, unpack
from zero_ext.ring.calls.running import Budget, Saving, run_layer
from zero_ext.ring.calls.trial import Refusal
from zero_ext.ring.calls.values import CannotTravel
from zero_ext.ring.layers import Layer
from zero_ext.ring.library import Table

_MOVE_WEIGHTS = 'Set zero_ext.pipeline.move to "weights".'


class Served:
    """What this rank keeps of one wave until its backward pass."""

    def __init__(self) -> None:
        # By caller and layer. Each has the number of its results beside the hidden state, if that was predicted.
        self.graphs: dict[tuple[int, int], tuple[StageGraph, bool, int]] = {}
        self.leaves: dict[tuple[int, int], torch.Tensor] = {}  # by caller and position, arguments with a gradient

    def take_gradient(self, caller: int, place: int, retains_graph: bool) -> torch.Tensor | None:
        leaf = self.leaves.get((caller, place)) if retains_graph else self.leaves.pop((caller, place), None)
        if leaf is None:
            return None
        gradient = leaf.grad
        leaf.grad = None
        return gradient


class _Arguments:
    """A ``Call`` with real tensors. Its caches are hollow until a layer's entries are put in."""

    def __init__(self, request: Request, number: int, tensors: list[torch.Tensor], tools: Tools) -> None:
        call = request.calls[number]
        self.tensors = tensors
        self.hidden_key = call.hidden_key
        self.args = tools.values.decode(call.args, lambda record: tensors[record.position])
        self.kwargs = tools.values.decode(call.kwargs, lambda record: tensors[record.position])
        caches = [self.args[place] if isinstance(place, int) else self.kwargs[place] for place in call.caches]
        self.tables: list[Table] = [table for cache in caches for table in tools.library.tables(cache, ())]


class Server:
    """For one forward wave. ``given`` finds a tensor that a caller has sent."""

    def __init__(
        self,
        tools: Tools,
        knowledge: Knowledge,
        forwards: Sequence[Callable[..., object]],
        budget: Budget | None,
        given: Callable[[int, int], torch.Tensor],
    ) -> None:
        self._tools = tools
        self._knowledge = knowledge
        self._forwards = forwards
        self._budget = budget
        self._given = given
        self._arguments: dict[tuple[int, int], _Arguments] = {}
        self._offloads: dict[int, Offload] = defaultdict(Offload)
        self._consumed: dict[int, frozenset[tuple[int, int]]] = {}
        self.served = Served()
        self.answers: dict[int, dict[int, Answer]] = defaultdict(dict)  # by caller and position
        self.extras: dict[int, list[torch.Tensor]] = defaultdict(list)  # by caller, in the order of the answers

    def forward(self, caller: int, request: Request, position: int, hidden: torch.Tensor) -> torch.Tensor | None:
        """The next hidden state, if the caller has predicted it."""
        known = self._knowledge.layers[request.layers[position]]
        layer = known.layer
        arguments = self._arguments_of(caller, request, request.of_layers_call[position])
        graph = None
        if request.mode.has_gradients:
            graph = StageGraph()
            [hidden] = graph.begin(StageIO(None, [hidden], [position >= request.first_with_gradient]))
        run = _Run(layer, self._forwards[layer.number], arguments, known.cache_keys, self._tools)
        if arguments.tables:
            given = [self._tensor(caller, request, place) for place in request.of_layers_tensors[position]]
            run.set_entries(unpack(request.of_layers_entries[position]), given)
        run.collects = request.mode.collects
        run.is_checkpointed = layer.number in request.checkpointed
        try:
            if request.is_trial:
                result = self._try(run, hidden, self._saving(caller, request, run))
            elif graph is None:
                result = run(hidden)
            else:
                result, let_go = run_layer(layer, run, hidden, self._saving(caller, request, run))
                let_go()
            if request.consumed:
                self._tools.keeper.release(self._consumed_by(caller, request).intersection(run.cached))
            return self._answer(caller, request, position, run, graph, hidden, result)
        except (Refusal, CannotTravel) as refusal:
            reason = str(refusal) if isinstance(refusal, Refusal) else f"it gives a {refusal}, which cannot travel"
        if request.is_predicted:
            raise ZeroExtError(f"{layer.name} cannot run on its owner, because {reason} in this call. {_MOVE_WEIGHTS}")
        self.answers[caller][position] = Answer(None, None, None, (), (), refusal=reason)
        return None

    def _consumed_by(self, caller: int, request: Request) -> frozenset[tuple[int, int]]:
        if caller not in self._consumed:
            self._consumed[caller] = frozenset(request.consumed)
        return self._consumed[caller]

    def _saving(self, caller: int, request: Request, run: "_Run") -> Saving:
        return Saving(self._budget, run.is_checkpointed, request.offloads, self._offloads[caller])

    def _try(self, run: "_Run", hidden: torch.Tensor, saving: Saving) -> Any:
        layer, arguments = run.layer, run.arguments
        trial = self._knowledge.trial(self._knowledge.layers[layer.number], is_remote=True)
        given = [hidden, *arguments.args, *arguments.kwargs.values()]
        trial.allow(run.entries())
        (result, let_go), finding = trial.run(lambda: run_layer(layer, run, hidden, saving), given, run.results)
        if finding.problem or finding.changes_settings:  # it has done here what belongs on its caller
            reason = self._knowledge.refusal_in(finding)
            raise ZeroExtError(f"{layer.name} differs from the layers before it in that {reason}. {_MOVE_WEIGHTS}")
        if reason := self._knowledge.refusal_in(finding):
            raise Refusal(reason)
        let_go()
        return result

    def _answer(
        self,
        caller: int,
        request: Request,
        position: int,
        run: "_Run",
        graph: StageGraph | None,
        hidden: torch.Tensor,
        result: Any,
    ) -> torch.Tensor | None:
        values, outputs = self._tools.values, list[torch.Tensor]()
        expected = request.results[request.of_layers_result[position]] if request.is_predicted else None
        code: Code = HIDDEN
        if type(result) is torch.Tensor and type(expected) is Given:
            outputs += (result,)
        else:
            code = values.encode(result, functools.partial(_record, outputs, hidden, run.arguments.tensors))
        if request.is_predicted and not (code == expected and _is_like(outputs[0], hidden)):
            raise ZeroExtError(f"{run.layer.name} gives another kind of result than it did before. {_MOVE_WEIGHTS}")
        predicted, outputs = (outputs, []) if request.is_predicted else ([], outputs)
        entries, collected = run.take_results()
        if entries or collected or not request.is_predicted:
            send = functools.partial(_record, outputs, None, [])
            answer = Answer(
                None if request.is_predicted else code,
                values.encode(entries, functools.partial(self._keep, send)),
                collected and values.encode(collected, send),
                tuple(map(spec_of, outputs)),
                tuple([index for index, tensor in enumerate(outputs) if graph and tensor.requires_grad]),
            )
            self.answers[caller][position] = answer
            self.extras[caller] += map(torch.Tensor.detach, outputs)
        if graph is None:
            return predicted[0] if predicted else None
        ended = graph.end_in_outputs(None, [*predicted, *outputs])
        self.served.graphs[caller, run.layer.number] = graph, request.is_predicted, len(outputs)
        return ended.tensors[0] if predicted else None

    def _keep(self, send: Callable[[torch.Tensor], Code], tensor: torch.Tensor) -> Code:
        if not tensor.dtype.is_floating_point:  # such as a length, which the caller reads
            return send(tensor)
        return Cached(None if torch.is_grad_enabled() else self._tools.keeper.keep(tensor), spec_of(tensor))

    def _arguments_of(self, caller: int, request: Request, number: int) -> _Arguments:
        if (caller, number) not in self._arguments:
            tensors = [self._tensor(caller, request, place) for place in request.calls[number].tensors]
            self._arguments[caller, number] = _Arguments(request, number, tensors, self._tools)
        return self._arguments[caller, number]

    def _tensor(self, caller: int, request: Request, place: int) -> torch.Tensor:
        if place not in request.with_gradient:
            return self._given(caller, place)
        if (caller, place) not in self.served.leaves:
            self.served.leaves[caller, place] = self._given(caller, place).detach().requires_grad_()
        return self.served.leaves[caller, place]


class _Run:
    """Calls a layer. A recomputation finds the cache as it first was, and collects nothing."""

    def __init__(
        self, layer: Layer, forward: Callable[..., object], arguments: _Arguments, keys: tuple[int, ...], tools: Tools
    ) -> None:
        self.layer = layer
        self.arguments = arguments
        self.collects: tuple[str, ...] = ()
        self.is_checkpointed = False
        self.results: list[object] = []  # the entries and the collected outputs that the first run has left
        self.cached: list[tuple[int, int]] = []  # the owner and the number of each kept tensor that it has read
        self._forward = forward
        self._keys = keys
        self._tools = tools
        self._entries: Code = None
        self._given: list[torch.Tensor] = []
        self._fetched: dict[int, torch.Tensor] = {}
        self._has_run = False

    def set_entries(self, entries: Code, given: list[torch.Tensor]) -> None:
        self._entries = entries
        self._given = given

    def entries(self) -> Any:
        return self._tools.values.decode(self._entries, self._tensor)

    def take_results(self) -> tuple[object, Any]:
        entries, collected = self.results
        self.results.clear()
        return entries, collected

    def __call__(self, hidden: torch.Tensor) -> Any:
        arguments, library = self.arguments, self._tools.library
        if arguments.tables:
            put_entries(arguments.tables, self.entries())
        collected = None
        try:
            if self.collects or self.is_checkpointed or self._has_run:
                kinds = () if self._has_run else self.collects
                with library.around_layer(self.layer.module), library.collect(self.layer.stack, kinds) as collected:
                    result = self._call(hidden)
            else:
                result = self._call(hidden)
            if not self._has_run:
                self.results += (entries_in(arguments.tables, self._keys), collected)
            return result
        finally:
            self._has_run = True
            for table in arguments.tables:
                table.clear()

    def _call(self, hidden: torch.Tensor) -> Any:
        arguments = self.arguments
        if arguments.hidden_key is None:
            return self._forward(hidden, *arguments.args, **arguments.kwargs)
        return self._forward(**{arguments.hidden_key: hidden}, **arguments.kwargs)

    def _tensor(self, record: Any) -> torch.Tensor:
        if type(record) is Given:
            return self._given[record.position]
        if id(record) not in self._fetched:
            tensor = self._tools.keeper.get(record.number)
            self.cached += ((self.layer.owner, record.number),)
            if record.operations:
                tensor = cached.applied(tensor, self._tools.values.decode(record.operations, self._tensor))
            self._fetched[id(record)] = tensor
        return self._fetched[id(record)]


def _record(outputs: list[torch.Tensor], hidden: Any, given: list[torch.Tensor], tensor: torch.Tensor) -> Code:
    if tensor is hidden:
        return Same(-1)
    for kind, tensors in ((Same, given), (Given, outputs)):
        for position, known in enumerate(tensors):
            if known is tensor:
                return kind(position)
    outputs.append(tensor)
    return Given(len(outputs) - 1)


def _is_like(result: torch.Tensor, hidden: torch.Tensor) -> bool:
    return result.shape == hidden.shape and result.dtype == hidden.dtype
