"""Every place in which ZeRO-3 stores a parameter's value: the shard, the hpZ copy and the optimizer's master."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch

from zero_ext.zero3.params import SavedParamState, Sharded


def plain_shard(param: Sharded) -> torch.Tensor | None:
    """This rank's slice of the flattened parameter; None if it is on NVMe, quantized, or laid out by MiCS."""
    shard = param.ds_tensor
    opaque = shard.final_location == "nvme" or hasattr(shard, "ds_quant_scale") or hasattr(param, "comm")
    return None if opaque else shard


def own_range(param: Sharded, rank: int) -> slice:
    """Which elements of the flattened parameter this rank stores. ``rank`` counts within the parameter's group."""
    size = param.ds_tensor.ds_numel
    start = size * (param.comm.param_shard_rank if hasattr(param, "comm") else rank)
    return slice(start, start + size)


def drop_secondary_shard(param: Sharded) -> None:
    """hpZ builds its copy again when it next releases the parameter."""
    param.ds_secondary_tensor = None


def read_through_deepspeed(saved: SavedParamState) -> torch.Tensor:
    """The stored value, whole and flat. Collective, and leaves the parameter hidden."""
    with _gathered_by_deepspeed(saved) as param:
        return param.data.flatten().clone()


def write_through_deepspeed(saved: SavedParamState, flat: torch.Tensor) -> None:
    """Store ``flat`` as the whole value. Collective, and leaves the parameter hidden."""
    with _gathered_by_deepspeed(saved) as param:
        param.data = flat.view(param.ds_shape)
        param.partition(has_been_updated=True)


@contextmanager
def _gathered_by_deepspeed(saved: SavedParamState) -> Iterator[Sharded]:
    param = saved.param
    users, param.ds_active_sub_modules = param.ds_active_sub_modules, set()
    saved.hide()
    try:
        param.all_gather()
        yield param
    finally:
        param.partition()  # returns the swap buffer, of which there are few
        param.ds_active_sub_modules = users


def masters(params: Sequence[Sharded], changed: Callable[[int], bool]) -> Iterator[tuple[int, torch.Tensor]]:
    """The position in ``params`` and the master shard of each that has one apart from its own shard.

    An offloaded master is slow to reach, so it is left out unless ``changed(position)``.
    A master may be written until the next is asked for, and the iterator must be run to its end.
    """
    sub_groups: dict[tuple[Any, int], list[tuple[int, int, int]]] = defaultdict(list)
    for index, param in enumerate(params):
        optimizer = getattr(param, "_z3_optimizer", None)
        if optimizer is not None and (position := optimizer.grad_position.get(optimizer.get_param_id(param))):
            sub_group, start, size = position
            if not optimizer.offload_optimizer or changed(index):
                sub_groups[optimizer, sub_group].append((index, start, size))
    for (optimizer, sub_group), members in sub_groups.items():
        if hasattr(optimizer, "_wait_for_pending_state_updates"):  # Reflow's workers outlast its step()
            optimizer._wait_for_pending_state_updates()
        on_nvme = optimizer._swappable_optimizer_subgroup(sub_group)
        if on_nvme:
            optimizer._optimizer_states_and_gradient_swap_in(sub_group)
        flat = optimizer.fp32_partitioned_groups_flat[sub_group].data
        for index, start, size in members:
            master = flat[start : start + size]
            if master.data_ptr() != params[index].ds_tensor.data_ptr():
                yield index, master
        if on_nvme:  # the swap-out that ends a step would drop the gradients that are too small to swap
            optimizer._writeback_swap_state(sub_group, write_opt_state=True, write_gradients=False)
