"""Lets the garbage collector free an engine that nothing uses any more.

Stock DeepSpeed holds a ZeRO engine from places that the collector cannot see into or never frees:
gradient hooks and old graphs inside torch's C++ core, and a few process-wide tables.
Nothing here makes an engine die sooner than its model: while a parameter lives, so do its hooks.
"""

import functools
import inspect
import weakref
from collections import OrderedDict
from collections.abc import Callable
from types import MethodType
from typing import Any, cast

import torch
from deepspeed.runtime.zero import parameter_offload
from deepspeed.utils import debug
from torch.utils._pytree import tree_map_only

from zero_ext import compat
from zero_ext.engine_view import Engine, StockPipelineEngine
from zero_ext.patching import patches_of

_OWNED_HOOKS = "_zero_ext_gradient_hooks"
_FLAT_WEIGHTS = (
    "bf16_groups_flat",
    "bf16_partitioned_groups",
    "bit16_groups_flat",
    "parallel_partitioned_bit16_groups",
)
_RELEASE_CACHE = "_PartitionedParameterCoordinator__params_to_release"


def make_collectable(engine: Engine) -> None:
    if _ends_with_a_collective(engine):
        return
    # A dying engine imports this. Before Python 3.12, that breaks any other import which the collector has interrupted.
    compat.has("deepspeed.module_inject.auto_ep_comm")
    _expose_gradient_hooks(engine)
    _cut_construction_graphs(engine)
    stack = parameter_offload.FWD_MODULE_STACK
    stack[:] = [_WeakRoot(entry) if entry is engine.module else entry for entry in stack]
    if isinstance(debug.param_names, dict):  # before 0.19, these names for debug messages pin the model
        debug.debug_clear_module_and_param_names()
    if (offload := offload_of(engine)) is not None:
        _own_release_cache(offload.param_coordinator)


def free_saved_copies(engine: Engine) -> None:
    """The whole model that ZeRO-3 collects for a 16-bit save is otherwise held by a closure that refers to itself."""

    def detached_from_closure(stock: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        if (held := stock(*args, **kwargs)) is None:
            return None
        state = held.copy()
        held.clear()
        return state

    if engine.zero_optimization_partition_weights():
        patches_of(engine).wrap(engine, "_zero3_consolidated_16bit_state_dict", detached_from_closure)


def forget_unfinished_forwards(engine: Engine) -> None:
    """Call when none of the engine's modules is running.

    ZeRO-3 leaves a module on its process-wide stack when the forward pass raises. Torch's
    non-reentrant checkpointing ends each recomputation that way.
    """
    stack = parameter_offload.FWD_MODULE_STACK
    if any(not isinstance(entry, _WeakRoot) for entry in stack):
        submodules = {id(module) for module in engine.module.modules()}
        if not any(isinstance(entry, _WeakRoot) and entry.module() is engine.module for entry in stack):
            submodules.remove(id(engine.module))  # the stack still holds the model itself, and needs it
        stack[:] = [entry for entry in stack if id(entry) not in submodules]


def forget_finished_graphs(engine: Engine) -> None:
    """Call after an optimizer step. A stock pipeline keeps its last outputs, whose graphs lead back to the engine."""
    if (buffers := vars(engine).get("pipe_buffers")) and buffers["outputs"]:
        buffers["outputs"][:] = _detached(buffers["outputs"])
        if "loss" in vars(engine):
            pipeline = cast(StockPipelineEngine, engine)
            pipeline.loss = _detached(pipeline.loss)


def forget_model(engine: Engine) -> None:
    """What stock's ``destroy()`` does to the stack, for the entry that it no longer recognises."""
    stack = parameter_offload.FWD_MODULE_STACK
    for entry in stack:
        if isinstance(entry, _WeakRoot) and entry.module() in (None, engine.module):
            stack.remove(entry)
            return


def offload_of(engine: Engine) -> Any:
    """The object that fetches and releases ZeRO-3 parameters; None at the other stages."""
    offload = getattr(engine.optimizer, "parameter_offload", engine.optimizer)
    return offload if isinstance(offload, parameter_offload.DeepSpeedZeRoOffload) else None


def _ends_with_a_collective(engine: Engine) -> bool:
    """Ranks collect at different moments, so such an engine must wait for an explicit ``destroy()``."""
    writer = getattr(engine, "checkpoint_engine", None)
    return (writer is not None and writer.is_decoupled()) or any(
        "_deepep_exchange" in vars(module) for module in engine.module.modules()
    )


def _expose_gradient_hooks(engine: Engine) -> None:
    """Move the owning reference to each of DeepSpeed's hooks from the C++ core to the parameter's attributes."""
    handles = {handle.id: handle for handle in getattr(engine.optimizer, "_grad_acc_hooks", ())}
    for parameter in engine.module.parameters():
        hooks = parameter._post_accumulate_grad_hooks or {}
        for key in handles.keys() & hooks.keys():
            owned = vars(parameter).setdefault(_OWNED_HOOKS, OrderedDict())  # a plain dict takes no weak reference
            owned[key] = hooks[key]
            hooks[key] = _call_weakly(owned[key])
            handles[key].extra_dict_ref += (weakref.ref(owned),)  # so that handle.remove() drops both


def _cut_construction_graphs(engine: Engine) -> None:
    """Some flat buffers and views of the weights were made with autograd on. Their graphs hold the parameters."""
    for name in _FLAT_WEIGHTS:
        if groups := getattr(engine.optimizer, name, None):
            groups[:] = _detached(groups)
    for parameter in engine.module.parameters():
        if (mapping := vars(parameter).get("_hp_mapping")) is not None:
            mapping.lp_fragment = mapping.lp_fragment.detach()


def _detached(tree: Any) -> Any:
    return tree_map_only(torch.Tensor, torch.Tensor.detach, tree)


def _call_weakly(hook: Callable[..., Any]) -> Callable[..., Any]:
    # Should a hook ever die before its parameter, the proxy raises where a silent skip would lose a gradient.
    proxy = weakref.proxy(hook)
    return lambda parameter: proxy(parameter)


class _WeakRoot:
    """Stands for a model at the bottom of ZeRO-3's stack, which only reads and writes this one attribute."""

    def __init__(self, module: Any) -> None:
        self.module = weakref.ref(module)

    @property
    def _external_params(self) -> dict[int, Any]:
        return getattr(self.module(), "_external_params", {})


def _own_release_cache(coordinator: Any) -> None:
    """Before 0.20, one cache on the class holds every coordinator for ever."""
    profiled = getattr(type(coordinator), _RELEASE_CACHE, None)
    shared = inspect.getclosurevars(profiled).nonlocals.get("func") if inspect.isfunction(profiled) else None
    if shared is not None and hasattr(shared, "cache_info"):
        own = functools.cache(MethodType(shared.__wrapped__, coordinator))
        patches_of(coordinator).set(coordinator, _RELEASE_CACHE, own)
