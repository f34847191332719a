"""Runs a layer on its caller, with weights that are there only while it computes, forward and again backward."""

import functools
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from typing import Any, NamedTuple

import torch
from torch.autograd.graph import saved_tensors_hooks

from zero_ext.ring.calls.arguments import bring_home, copied, entries_in, put_entries
from zero_ext.ring.calls.knowledge import Known, Situation
from zero_ext.ring.calls.running import Saving, run_layer
from zero_ext.ring.calls.trial import pack_checked, unpack_checked
from zero_ext.ring.calls.values import reachable
from zero_ext.ring.calls.waves import Parts
from zero_ext.ring.weights.flat import Unit
from zero_ext.tensors import is_dense


class Visit(NamedTuple):
    unit: Unit
    round: int
    earlier: tuple[int, ...]  # the layer that this call visited before, which the backward pass will want next
    call: Any  # which lives as long as the graph


class LayerCall(NamedTuple):
    forward: Callable[..., object]
    hidden: Any
    hidden_key: str | None
    args: tuple[object, ...]  # without the hidden state
    kwargs: dict[str, object]

    def with_hidden(self, hidden: Any) -> Any:
        if hidden is None:
            return self.forward(*self.args, **self.kwargs)
        if self.hidden_key is None:
            return self.forward(hidden, *self.args, **self.kwargs)
        return self.forward(**{self.hidden_key: hidden}, **self.kwargs)


class Visits:
    """``return_to`` brings a visited layer's weights back for its backward pass."""

    def __init__(self, parts: Parts, return_to: Callable[[Visit], None]) -> None:
        self.parts = parts
        self._return_to = return_to
        self.depth = 0  # of the layers that are running

    def run(self, known: Known, visit: Visit, call: LayerCall, saving: Saving | None, tries: Situation | None) -> Any:
        """The weights must be on their way. With no ``saving``, a checkpoint of the script's own is in charge."""
        parts, unit = self.parts, visit.unit
        given = [call.hidden, *call.args, *call.kwargs.values()]
        caches = [value for value in given if parts.tools.library.is_cache(value)]
        tables = [table for cache in caches for table in parts.tools.library.tables(cache, known.cache_keys)]
        if tables and parts.tools.keeper.is_used:
            bring_home(entries_in(tables, known.cache_keys))
        has_graph = torch.is_grad_enabled()
        inputs = {tensor.grad_fn for tensor in reachable(given)[0]} if has_graph else set()
        with parts.supply.using(unit), self._saving_weights(visit) if has_graph else nullcontext():
            if saving is None or not isinstance(call.hidden, torch.Tensor):
                run = functools.partial(_plainly, self.call, call)
            else:
                function = _Repeatable(self, known, visit, call, tables if saving.is_active else [])
                run = functools.partial(run_layer, known.layer, function, call.hidden, saving)
            if tries is None:
                result, let_go = run()
            else:
                trial = parts.knowledge.trial(known, is_remote=False)
                (result, let_go), finding = trial.run(run, given, parts.tools.library.collected())
                parts.knowledge.learn(known, tries, finding)
            if saving is not None and (saving.is_checkpointed or parts.knowledge.can_run_twice(known)):
                let_go()
        for tensor in reachable(result)[0] if has_graph else ():
            if tensor.grad_fn is not None and tensor.grad_fn not in inputs:
                tensor.register_hook(functools.partial(_before_backward, weakref.ref(self), visit))
        return result

    def need(self, visit: Visit) -> None:
        if not self.parts.supply.is_in_use(visit.unit):
            self._return_to(visit)

    def call(self, call: LayerCall, hidden: Any) -> Any:
        self.depth += 1
        try:
            return call.with_hidden(hidden)
        finally:
            self.depth -= 1

    @contextmanager
    def _saving_weights(self, visit: Visit) -> Iterator[None]:
        """A loss may reach into a layer past its result. Autograd must then not read weights that have been freed."""
        brought = [flat.whole.untyped_storage() for flat in visit.unit.flats if not flat.is_resident]
        if not brought:
            yield
            return
        outer = torch._C._autograd._top_saved_tensors_default_hooks(False)
        pack_other, unpack_other = outer or (pack_checked, unpack_checked)

        def pack(tensor: torch.Tensor) -> tuple[bool, Any]:
            with torch._C.DisableTorchFunction():
                if is_dense(tensor) and tensor.untyped_storage() in brought:
                    return True, tensor.detach()
            return False, pack_other(tensor)

        def unpack(packed: tuple[bool, Any]) -> torch.Tensor:
            is_weight, saved = packed
            if not is_weight:
                return unpack_other(saved)
            self.need(visit)
            return saved

        with saved_tensors_hooks(pack, unpack):
            yield


class _Repeatable:
    """A recomputation finds the weights there and the cache as it first was, and collects nothing."""

    def __init__(self, visits: Visits, known: Known, visit: Visit, call: LayerCall, tables: list[object]) -> None:
        self._visits = visits
        self._known = known
        self._visit = visit
        self._call = call._replace(hidden=None)  # which may have to leave the device
        self._tables = tables
        self._before = copied(entries_in(tables, known.cache_keys)) if tables else []
        self._has_run = False

    def __call__(self, hidden: torch.Tensor) -> Any:
        if not self._has_run:
            self._has_run = True
            return self._visits.call(self._call, hidden)
        self._visits.need(self._visit)
        library, layer = self._visits.parts.tools.library, self._known.layer
        after = entries_in(self._tables, self._known.cache_keys)
        put_entries(self._tables, copied(self._before))
        try:
            with library.around_layer(layer.module), library.collect(layer.stack, ()):
                return self._visits.call(self._call, hidden)
        finally:
            put_entries(self._tables, after)


def _plainly(once: Callable[[LayerCall, Any], Any], call: LayerCall) -> tuple[object, Callable[[], None]]:
    return once(call, call.hidden), lambda: None


def _before_backward(reference: Callable[[], Visits | None], visit: Visit, _: torch.Tensor) -> None:
    if (visits := reference()) is not None:
        visits.need(visit)
