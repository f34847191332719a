"""The owner's side: runs a layer's forward and backward passes on other ranks' micro-batches, and on its own."""

import functools
from collections import defaultdict
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import nn
from transformers import cache_utils
from transformers.utils import output_capturing

from zero_ext.budget.offload import Offload
from zero_ext.budget.recompute import as_switched_now
from zero_ext.errors import ZeroExtError
from zero_ext.hf.replay import values
from zero_ext.hf.replay.absent import running_on
from zero_ext.hf.ring import cache, messages, remembered
from zero_ext.hf.ring.budget import RingBudget
from zero_ext.patching import overridden
from zero_ext.pipe.runtime import wire
from zero_ext.pipe.runtime.backward import StageGraph
from zero_ext.pipe.runtime.stage import Stage
from zero_ext.pipe.runtime.wire import StageIO


class OwnLayer(Stage):
    """One layer on its owner. ``home`` is the Transformers model around it, which installs the collector's hooks."""

    def __init__(self, number: int, module: nn.Module, private: list[nn.Parameter], home: Any) -> None:
        super().__init__(number, range(number, number + 1))
        self.model, self.home, self._private, self._forward = module, home, private, module.forward

    def parameters(self) -> list[nn.Parameter]:
        return self._private

    def forward(self, inputs: Any, objective: Any = None) -> Any:
        args, kwargs, collected, callers_own = inputs
        if collected:
            output_capturing.maybe_install_capturing_hooks(self.home)
        token = output_capturing._active_collector.set(collected)
        try:
            with overridden(self.model, gradient_checkpointing=False), remembered.lent(self.model, callers_own):
                return self._forward(*args, **kwargs)
        finally:
            output_capturing._active_collector.reset(token)


class _Run(NamedTuple):
    result: Any
    arguments: values.Arguments
    before: values.Snapshot
    versions: list[int]
    kept: set[int]  # the ids of the arguments that this rank keeps in its store
    rebound: list[tuple[int, int]]  # those that the caller has reordered or cut, with their new numbers there

    @property
    def reads_store(self) -> bool:
        return any(id(tensor) in self.kept and not isinstance(tensor, cache.Kept) for tensor in self.arguments.tensors)


class Server:
    """Serves one call of a stack. It holds the graphs of all callers until that call's backward wave."""

    def __init__(
        self,
        layers: dict[int, OwnLayer],
        shared: messages.SharedObjects,
        store: cache.Store,
        device: torch.device,
        budget: RingBudget | None,
    ) -> None:
        self._layers, self._shared, self._store, self._device, self._budget = layers, shared, store, device, budget
        self.received: dict[tuple[int, ...], torch.Tensor] = {}
        self.graphs: dict[tuple[int, int], StageGraph] = {}
        self.checkpointed: set[int] = set()
        self._offloads: dict[int, Offload] = defaultdict(Offload)  # by caller

    @torch.inference_mode(False)  # only versions show what a layer has written to, and inference tensors have none
    def forward(self, number: int, caller: int, request: StageIO) -> StageIO:
        code, keys, released, tracks, autocast = request.description
        self._store.release(released)
        *tensors, random_state = (t.clone() if t is not None and t.is_inference() else t for t in request.tensors)
        for index, key in enumerate(keys):
            if key is not None:
                tensors[index] = self.received.setdefault((caller, *key), tensors[index]).detach()
        own_state, graph, layer = messages.random_state(self._device), StageGraph(), self._layers[number]
        messages.set_random_state(random_state, self._device)
        dtype = getattr(torch, autocast) if autocast else None
        try:
            with torch.set_grad_enabled(tracks), torch.autocast(self._device.type, dtype, bool(autocast)):
                inputs = graph.begin(StageIO(None, tensors, request.needs_gradient))
                run: Callable[..., _Run] = functools.partial(
                    _run, layer, self._shared, self._store, self._device, caller, code
                )
                layer.checkpointed = frozenset(self.checkpointed)
                if tracks and (self._budget or layer.recomputes(number)):
                    run = as_switched_now(layer.model, run)
                if tracks and self._budget:
                    result = self._budget.run_layer(layer, self._offloads[caller], run, *inputs)
                else:
                    result = layer.run_layer(number, run, *inputs)
                reply = graph.end_in_outputs(*self._reply(result, caller))
            reply.tensors.append(messages.random_state(self._device))
        finally:
            messages.set_random_state(own_state, self._device)
        if any(reply.needs_gradient):
            graph.guard(functools.partial(_refuse_side_gradient, number))
            self.graphs[number, caller] = graph
        return reply

    def backward(self, number: int, caller: int, request: StageIO) -> StageIO:
        graph = self.graphs.pop((number, caller))
        graph.give(request)
        request.tensors.clear()  # so that each is freed at its last use
        graph.backward()
        return graph.take_input_gradients()

    def _reply(self, run: _Run, caller: int) -> tuple[Any, list[torch.Tensor]]:
        arguments, outputs = run.arguments, dict[int, tuple[int, torch.Tensor]]()
        written = {id(t): t for t, v in zip(arguments.tensors, run.versions, strict=True) if t._version != v}
        caches = [item for item in arguments.objects if isinstance(item, cache_utils.Cache)]
        in_caches = values.Arguments(caches).numbers

        def send(tensor: torch.Tensor) -> Any:
            if id(tensor) in arguments.numbers and id(tensor) not in written and id(tensor) not in in_caches:
                return ["argument", arguments.numbers[id(tensor)]]
            return ["tensor", "given", outputs.setdefault(id(tensor), (len(outputs), tensor))[0]]

        def keep(tensor: torch.Tensor) -> Any:
            if id(tensor) in arguments.numbers and (id(tensor) not in written or id(tensor) in run.kept):
                return ["argument", arguments.numbers[id(tensor)]]
            if not tensor.is_floating_point() or id(tensor) in arguments.numbers:
                return send(tensor)  # such as a length, which the caller reads
            number = None if torch.is_grad_enabled() else self._store.keep(caller, tensor)
            return ["tensor", "kept", number, list(tensor.shape), wire.name_of(tensor.dtype)]

        code, changes = values.encode(run.result, arguments, send), []
        for container, _ in values.changed_since(run.before):
            contents, encode_tensor = tuple(values.contents_of(container)), keep if id(container) in in_caches else send
            changes.append([arguments.numbers[id(container)], values.encode(contents, arguments, encode_tensor)])
        overwritten = [
            [arguments.numbers[key], send(tensor)[2]]
            for key, tensor in written.items()
            if not (tensor.requires_grad or key in run.kept)
        ]
        return [code, changes, overwritten, run.rebound], [tensor for _, tensor in outputs.values()]


class _Tensors:
    """Finds the tensors that a request names: among those that it brought, or in the store."""

    def __init__(self, inputs: tuple[Any, ...], store: cache.Store, device: torch.device) -> None:
        self._inputs, self._store, self._device = inputs, store, device
        self.from_cache: dict[int, torch.Tensor] = {}
        self.selected: list[torch.Tensor] = []

    def decode(self, kind: str, key: int, first: Any = None, second: Any = None) -> torch.Tensor:
        if kind == "given":
            return self._inputs[key]
        if key not in self.from_cache and kind == "absent":
            self.from_cache[key] = cache.Kept.of(first, getattr(torch, second), self._device, None)
        elif key not in self.from_cache:
            operations = values.decode(second, values.Arguments(), self.decode, self._device)
            self.from_cache[key] = self._store.fetch(first, operations)
            self.selected += [self.from_cache[key]] * bool(operations)
        return self.from_cache[key]


def _run(
    layer: OwnLayer,
    shared: messages.SharedObjects,
    store: cache.Store,
    device: torch.device,
    caller: int,
    code: Any,
    *inputs: Any,
) -> _Run:
    """The arguments are rebuilt for each run, so a recomputation finds them as they first were."""
    tensors = _Tensors(inputs, store, device)
    arguments = values.Arguments(call := shared.decode(code, tensors.decode, device))
    rebound = [(arguments.numbers[id(tensor)], store.keep(caller, tensor)) for tensor in tensors.selected]
    before, versions = arguments.snapshot(), [tensor._version for tensor in arguments.tensors]
    with running_on(device):
        return _Run(
            layer.forward(call), arguments, before, versions, set(map(id, tensors.from_cache.values())), rebound
        )


def _refuse_side_gradient(number: int) -> None:
    raise ZeroExtError(
        f"The loss depends on a tensor from inside layer {number} that the layer did not return, as one from a hook on "
        "a submodule. Under the ring such a hook runs on the layer's owner, for every rank's batch. Hook the layer "
        "itself, or take the tensor from the model's outputs."
    )
