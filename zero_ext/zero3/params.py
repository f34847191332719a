"""Takes a ZeRO-3 parameter out of its engine's hands for a while, and gives it back."""

import inspect
import sys
import traceback
from collections.abc import Iterable, Iterator
from typing import Any

import torch
import torch.distributed as dist
from deepspeed.runtime.zero import parameter_offload
from deepspeed.runtime.zero.partition_parameters import ZeroParamStatus, register_external_parameter

from zero_ext.errors import ZeroExtError

Sharded = Any  # an nn.Parameter with the attributes that zero.Init adds

_WHOLE, _ABSENT, _IN_FLIGHT = ZeroParamStatus.AVAILABLE, ZeroParamStatus.NOT_AVAILABLE, ZeroParamStatus.INFLIGHT

# The coordinator never releases a parameter whose ``is_external_param`` is true. That flag is the pin, rather than
# an entry in ``ds_active_sub_modules``, which TRL clears and which leaf modules ignore.
_PIN = object()

# Newer releases set these while DeepCompile or a stock GatheredParameters block needs the parameter whole.
_CLAIMS = ("_ds_z3_eager_fallback_owner", "_ds_z3_gathered_param_context_depth")


def is_sharded(tensor: torch.Tensor) -> bool:
    return getattr(tensor, "ds_tensor", None) is not None


def is_absent(param: Sharded) -> bool:
    return param.ds_status is _ABSENT


def is_whole(param: Sharded) -> bool:
    return param.ds_status is _WHOLE


def is_pinned(param: Sharded) -> bool:
    return param.is_external_param is _PIN


def group_of(param: Sharded) -> dist.ProcessGroup:
    group: Any = param.ds_process_group
    return dist.group.WORLD if group is None else group  # type: ignore[return-value]


def wants_sanity_checks(param: Sharded) -> bool:
    return getattr(param, "ds_enable_sanity_checks", False)


class SavedParamState:
    """What the engine had when a parameter was taken from it. The engine's own copy is set aside, untouched."""

    __slots__ = ("_external", "_placeholder", "_users", "param", "resident")

    def __init__(self, param: Sharded) -> None:
        self.param = param
        self.resident: torch.Tensor | None = None
        self._external = param.is_external_param
        self._users = tuple(param.ds_active_sub_modules)
        if param.ds_status is _IN_FLIGHT:
            _await_prefetch(param)
        if param.ds_status is _WHOLE:
            if self._users or self._engine_expects_it():
                self.resident = param.data
            else:
                param.partition()
        self._placeholder = param.data if self.resident is None else param.data.new_empty(0)

    def show(self, whole: torch.Tensor) -> None:
        """Make ``whole`` the parameter's data, and keep the engine from releasing it."""
        param = self.param
        param.data, param.ds_status, param.is_external_param = whole, _WHOLE, _PIN

    def hide(self) -> None:
        """Leave the parameter as DeepSpeed's own gather expects to find it."""
        param = self.param
        if param.is_external_param is not _PIN:  # the engine has made it external meanwhile
            self._external = param.is_external_param
        param.data, param.ds_status, param.is_external_param = self._placeholder, _ABSENT, self._external

    def restore(self, whole: torch.Tensor | None) -> None:
        param, users = self.param, self.param.ds_active_sub_modules
        if users:
            # A forward that raised, or a backward hook that never fired, leaves its module listed for ever.
            users &= {*self._users, *_running(users)}
        self.hide()
        if self.resident is not None:
            param.data, param.ds_status = self.resident, _WHOLE
            if not (users or self._engine_expects_it()):
                param.partition()
        elif users and whole is not None:
            param.data, param.ds_status = whole, _WHOLE
        self.resident = None

    def _engine_expects_it(self) -> bool:
        param = self.param
        claimed = any(getattr(param, claim, None) for claim in _CLAIMS)
        return bool(param.ds_persist or self._external or claimed or _prefetches_with(param) is not None)


class _Arrived:
    """Stands in for a finished prefetch, whose own handle pins a flat buffer and may not be awaited twice."""

    def wait(self, **_: Any) -> None:
        pass


def _await_prefetch(param: Sharded) -> None:
    handles = _prefetches_with(param)
    if handles is None:
        raise ZeroExtError(
            f"GatheredParameters: on rank {dist.get_rank()}, parameter {param.ds_id} is in an asynchronous gather "
            "that no engine started. Wait for that gather's handle first."
        )
    handle = handles[param]
    handle.wait()
    # The entries stay: by them the coordinator releases a prefetch that no module came to use.
    handles.update({other: _Arrived() for other, its_handle in handles.items() if its_handle is handle})


def _prefetches_with(param: Sharded) -> dict[Sharded, Any] | None:
    for root in _engine_roots(param):
        registry = vars(root).get("ds_inflight_param_registry")
        if registry and param in registry.data:
            return registry.data
    return None


def _engine_roots(param: Sharded) -> Iterator[torch.nn.Module]:
    if optimizer := getattr(param, "_z3_optimizer", None):
        yield optimizer.module
    yield from parameter_offload.FWD_MODULE_STACK  # the only way to an engine that has no optimizer


def _running(module_ids: set[int]) -> set[int]:
    """Those of the modules whose forward or backward is under way."""
    if torch._C._current_graph_task_id() != -1:
        return module_ids
    call = torch.nn.Module._call_impl.__code__
    frames = (frame for frame, _ in traceback.walk_stack(sys._getframe(1)) if frame.f_code is call)
    return module_ids & {vars(frame.f_locals["self"]).get("ds_id") for frame in frames}


def fetch_for_module(module: torch.nn.Module, params: Iterable[Sharded]) -> None:
    """Have the engine gather ``params`` whenever ``module`` runs forward or backward."""
    known = len(getattr(module, "_external_params", ()))
    for param in params:
        register_external_parameter(module, param)
    if len(getattr(module, "_external_params", ())) > known:
        # A trace that was recorded without these parameters would end the next forward with an error.
        for coordinator in _coordinators_of(module):
            if coordinator.is_complete_trace():
                coordinator._invalidate_trace()


def _coordinators_of(module: torch.nn.Module) -> Iterator[Any]:
    """A module's only link to its engine is the closure of the hooks that the engine gave it."""
    for hook in module._forward_pre_hooks.values():
        function = inspect.unwrap(hook)
        if inspect.isfunction(function) and function.__module__ == parameter_offload.__name__:
            owner = inspect.getclosurevars(function).nonlocals.get("self")
            if isinstance(owner, parameter_offload.DeepSpeedZeRoOffload):
                yield owner.get_param_coordinator()
