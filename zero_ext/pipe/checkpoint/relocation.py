"""Loads optimizer state by parameter name, for a checkpoint whose layers were on other ranks.

DeepSpeed saves weights by layer, but optimizer state and fp32 master weights by rank and position.
Loaded as they are after a change of placement, they would go to the wrong parameters.
"""

from collections.abc import Iterator
from typing import Any, NamedTuple

import torch

from zero_ext.pipe.checkpoint.saved_state import INDEX_KEY, INDEX_VERSION, MASTER, Piece, read_pieces, saved_groups
from zero_ext.pipe.interleaving import is_v_shaped, stages_per_rank
from zero_ext.pipe.optim.frozen import PLACEHOLDER

_LOSS_SCALE_KEYS = ("cur_scale", "cur_iter", "last_overflow_iter", "cur_hysteresis")


def _groups(engine: Any) -> list[list[Any]]:
    optimizer = engine.optimizer
    for name in ("bit16_groups", "bf16_groups", "fp16_groups"):
        if hasattr(optimizer, name):
            return getattr(optimizer, name)
    return [group["params"] for group in getattr(optimizer, "param_groups", [])]


def parameter_index(engine: Any) -> dict[str, Any]:
    """The names and sizes of the optimizer's parameters, in plain lists. With ZeRO, DeepSpeed records them itself."""
    if engine.zero_optimization():
        return {}
    groups = [[[engine.param_names.get(p), p.numel()] for p in group] for group in _groups(engine)]
    return {INDEX_KEY: {"version": INDEX_VERSION, "groups": groups}}


def holds_other_layers(engine: Any, checkpoint: Any) -> bool:
    if engine.has_moe_layers or engine.load_universal_checkpoint():
        return False
    if (saved := saved_groups(checkpoint)) is None:  # written by stock, which has no interleaved placement
        return stages_per_rank(engine.module) > 1 and not is_v_shaped(engine.module)
    mine = {engine.param_names.get(parameter) for group in _groups(engine) for parameter in group}
    return mine != {name for group in saved for name, _ in group}


class _Slot(NamedTuple):
    """``size`` elements of a parameter, from its ``own_start``, which lie in ``master`` from ``start``."""

    parameter: Any
    master: torch.Tensor
    start: int
    own_start: int
    size: int


def _slots(engine: Any, index: int, group: list[Any]) -> Iterator[_Slot]:
    optimizer, start = engine.optimizer, 0
    for position, parameter in enumerate(group):
        size = parameter.numel()
        if hasattr(parameter, "ds_id"):
            size, master = parameter.partition_numel(), optimizer.fp32_partitioned_groups_flat[index]
            yield _Slot(parameter, master, start, engine.grid.data_parallel_id * size, size)
        elif hasattr(optimizer, "dp_process_group"):
            if mapping := parameter._hp_mapping:
                master, own = optimizer.optimizer.param_groups[index]["params"][0], mapping.lp_fragment_address
                yield _Slot(parameter, master, mapping.hp_fragment_address.start, own.start, own.numel)
        elif hasattr(optimizer, "fp32_groups_flat"):
            yield _Slot(parameter, optimizer.fp32_groups_flat[index], start, 0, size)
        else:
            master = optimizer.fp32_groups[index][position] if hasattr(optimizer, "fp32_groups") else parameter
            yield _Slot(parameter, master, 0, 0, size)
        start += size


def _fill(base: Any, slot: _Slot, pieces: list[Piece]) -> None:
    state, master = base.state[slot.master], slot.master
    for key, value in pieces[0].others.items():
        on_device = key != "step" or base.defaults.get("fused") or base.defaults.get("capturable")
        state[key] = value.to(master.device if on_device else "cpu", copy=True) if torch.is_tensor(value) else value
    for key in pieces[0].slices:
        part = torch.cat([piece.slices[key] for piece in pieces])[slot.own_start :][: slot.size]
        if key != MASTER and state.get(key) is None:
            state[key] = torch.zeros(master.shape, dtype=part.dtype, device=master.device)
        (master if key == MASTER else state[key]).view(-1)[slot.start :][: len(part)] = part


@torch.no_grad()
def load_by_name(engine: Any, folder: str, with_state: bool) -> None:
    """The weights themselves are already loaded."""
    optimizer, base, names = engine.optimizer, engine.basic_optimizer, engine.param_names
    if hasattr(optimizer, "refresh_fp32_params"):
        optimizer.refresh_fp32_params()
    if not with_state:
        return
    groups = _groups(engine)
    wanted = {names[p] for group in groups for p in group if not names[p].startswith(PLACEHOLDER)}
    found, saved = read_pieces(engine, folder, wanted)
    for index, group in enumerate(groups):
        for slot in _slots(engine, index, group):
            if pieces := found.get(names[slot.parameter]):
                _fill(base, slot, pieces)
        owner = optimizer.sub_group_to_group_id[index] if hasattr(optimizer, "sub_group_to_group_id") else index
        for pieces in [found[names[parameter]] for parameter in group if names[parameter] in found][:1]:
            base.param_groups[owner].update(pieces[0].group_options)
    if "loss_scaler" in saved:
        optimizer.loss_scaler = saved["loss_scaler"]
    for key in set(_LOSS_SCALE_KEYS) & set(saved):
        setattr(optimizer.loss_scale_config, key, saved[key])
