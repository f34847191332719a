"""Which elements of which parameters this rank's optimizer updates, and where it keeps them."""

import functools
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
import torch.distributed as dist

from zero_ext.checkpoint.saved.optimizer import Groups, Storage, offsets_in_group
from zero_ext.engine_view import Engine
from zero_ext.zero3.params import group_of, is_sharded

_KNOWN_WRAPPERS = ("DeepSpeedZeroOptimizer", "DeepSpeedZeroOptimizer_Stage3", "BF16_Optimizer")


class Slot(NamedTuple):
    """``size`` elements of the flattened parameter from ``start``, which are at ``offset`` in a master."""

    parameter: Any
    start: int
    size: int
    offset: int


class Master(NamedTuple):
    """A parameter that has none of its elements on this rank has an empty slot."""

    tensor: torch.Tensor
    group: int
    slots: list[Slot]


def size_of(parameter: Any) -> int:
    return parameter.ds_numel if is_sharded(parameter) else parameter.numel()


def shard_range(parameter: Any) -> tuple[int, int]:
    """The start and size of this rank's ZeRO-3 shard, without its padding."""
    length = parameter.ds_tensor.ds_numel
    start = min(length * dist.get_rank(group_of(parameter)), parameter.ds_numel)
    return start, min(length, parameter.ds_numel - start)


class LiveOptimizer:
    """The engine's counterpart of ``SavedOptimizer``. ``inner`` is the optimizer that DeepSpeed wraps."""

    def __init__(self, engine: Engine) -> None:
        self._names, self.wrapper = engine.param_names, engine.optimizer
        self.inner = self.wrapper if self.wrapper is engine.basic_optimizer else self.wrapper.optimizer
        self.paddings: list[list[int]] = getattr(self.wrapper, "round_robin_bit16_padding", [])
        self.storage, self._parameters = self._layout()

    @classmethod
    def of(cls, engine: Engine) -> "LiveOptimizer | None":
        """An engine that only evaluates has none, though ZeRO-3 puts an object in its place."""
        return cls(engine) if hasattr(engine.optimizer, "state_dict") and engine.basic_optimizer is not None else None

    def _layout(self) -> tuple[Storage, list[list[Any]]]:
        wrapper = self.wrapper
        if wrapper is self.inner:
            return Storage.PLAIN, [group["params"] for group in wrapper.param_groups]
        for name in ("round_robin_bit16_groups", "bf16_groups"):
            if hasattr(wrapper, name):
                return Storage.PARTITIONED, getattr(wrapper, name)
        if hasattr(wrapper, "fp32_partitioned_groups_flat"):
            return Storage.SHARDED, wrapper.fp16_groups
        return Storage.FLAT if hasattr(wrapper, "fp32_groups_flat") else Storage.PER_PARAMETER, wrapper.fp16_groups

    @property
    def groups(self) -> Groups:
        """A parameter that is not in the engine's module has None for a name."""
        return [[(self._names.get(parameter), size_of(parameter)) for parameter in group] for group in self._parameters]

    def hidden_state(self) -> str | None:
        """The feature, if any, that keeps masters or state where only DeepSpeed's own loader can put them."""
        wrapper = self.wrapper
        if getattr(wrapper, "swap_optimizer", False) or getattr(wrapper, "params_in_nvme_and_cpu", False):
            return "NVMe offload"
        if getattr(wrapper, "backup_optimizer", None) is not None and wrapper.partial_offload != 1:
            return "an offload ratio below 1"
        if self.storage in (Storage.PARTITIONED, Storage.SHARDED) and type(wrapper).__name__ not in _KNOWN_WRAPPERS:
            return type(wrapper).__name__
        return None

    @functools.cached_property
    def masters(self) -> list[Master]:
        return [master for number, group in enumerate(self._parameters) for master in self._masters_of(number, group)]

    def _masters_of(self, number: int, parameters: list[Any]) -> Iterator[Master]:
        if self.storage is Storage.SHARDED:  # here a group is one of ZeRO-3's sub-groups
            offsets = offsets_in_group([parameter.ds_tensor.ds_numel for parameter in parameters])
            slots = [Slot(p, *shard_range(p), offset) for p, offset in zip(parameters, offsets, strict=True)]
            tensor = self.wrapper.fp32_partitioned_groups_flat[number]
            yield Master(tensor, self.wrapper.sub_group_to_group_id[number], slots)
            return
        tensors = self.inner.param_groups[number]["params"]
        if not self.storage.is_flat:
            for parameter, tensor in zip(parameters, tensors, strict=True):
                yield Master(tensor, number, [Slot(parameter, 0, parameter.numel(), 0)])
            return
        length = tensors[0].numel()
        partitioned = self.storage is Storage.PARTITIONED
        first = length * dist.get_rank(self.wrapper.real_dp_process_group[number]) if partitioned else 0
        offsets = offsets_in_group([p.numel() for p in parameters], self.paddings[number] if self.paddings else ())
        slots = []
        for parameter, offset in zip(parameters, offsets, strict=True):
            start, end = max(offset, first), min(offset + parameter.numel(), first + length)
            slots.append(
                Slot(parameter, start - offset, end - start, start - first) if start < end else Slot(parameter, 0, 0, 0)
            )
        yield Master(tensors[0], number, slots)

    def wait_for_offload(self) -> None:
        """Copies that the last step began would land on top of what is loaded."""
        getattr(self.wrapper, "_wait_for_offload_copies", lambda: None)()

    def load_state(self, states: list[dict[str, Any]], options: list[dict[str, Any]]) -> None:
        """Give each master its state and each group its options. The optimizer itself places and casts them."""
        groups = self.inner.param_groups
        members = [[n for n, master in enumerate(self.masters) if master.group == g] for g in range(len(groups))]
        state = {number: values for number, values in enumerate(states) if values}
        loaded = [
            {**group, **new, "params": numbers} for group, new, numbers in zip(groups, options, members, strict=True)
        ]
        # Between steps, ZeRO-3 leaves the groups empty.
        before = [group["params"] for group in groups]
        for group, numbers in zip(groups, members, strict=True):
            group["params"] = [self.masters[number].tensor for number in numbers]
        try:
            self.inner.load_state_dict({"state": state, "param_groups": loaded})
        finally:
            for group, parameters in zip(self.inner.param_groups, before, strict=True):
                group["params"] = parameters
        if self.storage is Storage.PARTITIONED:  # the views behind safe_get_full_optimizer_state
            self.wrapper._hp_optimizer_states_linked = False
            if state:
                self.wrapper._lazy_init_hp_params_optimizer_state()
