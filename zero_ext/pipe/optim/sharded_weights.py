"""Gathers and releases a pipeline rank's ZeRO-3 weights on request, in place of DeepSpeed's module hooks.

Those hooks gather in the order in which submodules happen to run, which replicas need not share,
and they release a layer between the two parts of a split backward pass.
"""

import functools
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

from deepspeed.runtime.zero import parameter_offload

from zero_ext.patching import overridden
from zero_ext.zero3.bucketing import runs
from zero_ext.zero3.params import Sharded, is_absent, is_sharded

_USER = -1  # stands for the pipeline among the ids of the modules that use a parameter


class _Switch:
    off = False


class ShardedWeights:
    def __init__(self, offload: Any, zero_config: Any) -> None:
        self._offload, self._hooks = offload, _Switch()
        self._in_flight = offload.module.ds_inflight_param_registry.data
        self._held: dict[Sharded, None] = {}
        self._prefetches = zero_config.prefetch_bucket_size > 0
        # How many elements may stay whole from one pass to the next.
        self.reuse_limit: int = min(zero_config.max_reuse_distance, zero_config.max_live_parameters)
        for handle in (offload.fwd_pre_hook, *offload.forward_hooks, *offload.backward_hooks):
            hooks = handle.hooks_dict_ref()
            hooks[handle.id] = _unless_off(self._hooks, hooks[handle.id])

    @contextmanager
    def in_charge(self) -> Iterator[None]:
        """For one step. Outside it the hooks work, so that a script can still call a layer by itself."""
        self._hooks.off = True
        # DeepSpeed gathers a weight that a layer takes from another, and registers it with the top of this stack.
        parameter_offload.FWD_MODULE_STACK.append(self._offload.module)
        try:
            yield
        finally:
            parameter_offload.FWD_MODULE_STACK.pop()
            self._hooks.off = False
        self.release(list(self._held))

    def prefetch(self, parameters: Iterable[Sharded]) -> None:
        if self._prefetches:
            self._start(parameters)

    def gather(self, parameters: list[Sharded]) -> None:
        """Collective over the stage's replicas."""
        self._start(parameters)
        handles = {id(handle): handle for p in parameters if (handle := self._in_flight.pop(p, None)) is not None}
        for handle in handles.values():
            handle.wait()

    def release(self, parameters: Iterable[Sharded]) -> None:
        for parameter in parameters:
            if parameter in self._held:
                del self._held[parameter]
                parameter.ds_active_sub_modules.discard(_USER)
                if not (parameter.ds_persist or parameter.ds_active_sub_modules):
                    parameter.partition()

    def _start(self, parameters: Iterable[Sharded]) -> None:
        new = [parameter for parameter in parameters if parameter not in self._held and is_sharded(parameter)]
        self._held.update(dict.fromkeys(new))
        for parameter in new:
            parameter.ds_active_sub_modules.add(_USER)
        if absent := [parameter for parameter in new if is_absent(parameter)]:
            self._in_flight.update(dict.fromkeys(absent, absent[0].all_gather_coalesced(absent)))


def persistent_gathered_together(optimizer: Any) -> AbstractContextManager[None]:
    """For the optimizer step, after which ZeRO-3 would gather each bias and norm in a collective of its own."""
    if not (persistent := optimizer.persistent_parameters):
        return nullcontext()
    stock = persistent[0].all_gather

    def all_gather(parameters: Any = None, *args: Any, **kwargs: Any) -> Any:
        if parameters is persistent:
            # A bucket is held twice for a moment, so it is no larger than a gradient that has just been freed.
            limit = max(parameter.ds_numel for parameter in optimizer.module.parameters() if is_sharded(parameter))
            absent = [parameter for parameter in persistent if is_absent(parameter)]
            for run in runs(range(len(absent)), [parameter.ds_numel for parameter in absent], limit):
                bucket = [absent[index] for index in run]
                bucket[0].all_gather_coalesced(bucket).wait()
            return None
        return stock(parameters, *args, **kwargs)

    return overridden(persistent[0], all_gather=all_gather)


def _unless_off(switch: _Switch, hook: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(hook)
    def switched(*arguments: Any) -> Any:
        return None if switch.off else hook(*arguments)

    return switched
