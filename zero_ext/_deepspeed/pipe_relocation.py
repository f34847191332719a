"""Loads optimizer state by parameter name, for a checkpoint whose layers were on other ranks.

DeepSpeed saves weights by layer, but optimizer state and fp32 master weights by rank and position.
Loaded as they are after a change of placement, they would go to the wrong parameters.
"""

import glob
import math
import os
import re
from collections import defaultdict
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch

from zero_ext._deepspeed.pipe_stages import is_v_shaped, stages_per_rank
from zero_ext.errors import ZeroExtError

INDEX_KEY = "pipeline_parameter_index"
INDEX_VERSION = 1
_MASTER = object()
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


def _saved_groups(checkpoint: Any) -> list[list[Any]] | None:
    if shapes := checkpoint.get("param_shapes"):
        return [[[name, math.prod(shape)] for name, shape in group.items()] for group in shapes]
    if (index := checkpoint.get(INDEX_KEY)) and index["version"] != INDEX_VERSION:
        raise ZeroExtError(f"The checkpoint's {INDEX_KEY} has version {index['version']}. Upgrade zero_ext to load it.")
    return index["groups"] if index else None


def holds_other_layers(engine: Any, checkpoint: Any) -> bool:
    if engine.has_moe_layers or engine.load_universal_checkpoint():
        return False
    if (saved := _saved_groups(checkpoint)) is None:  # written by stock, which has no interleaved placement
        return stages_per_rank(engine.module) > 1 and not is_v_shaped(engine.module)
    mine = {engine.param_names.get(parameter) for group in _groups(engine) for parameter in group}
    return mine != {name for group in saved for name, _ in group}


class _Piece(NamedTuple):
    """Part of a saved parameter: its slice of each of the optimizer's tensors, and the settings around it."""

    values: dict[Any, Any]
    elementwise: set[Any]
    options: dict[str, Any]


def _pieces_in(saved: Any, groups: list[list[Any]], replicas: int) -> Iterator[tuple[str, _Piece]]:
    inner = saved.get("base_optimizer_state") or saved.get("optimizer_state_dict") or saved
    if not isinstance(inner, dict):
        raise ZeroExtError("An elastic ZeRO checkpoint cannot be loaded with another placement of the layers.")
    options = {index: group for group in inner["param_groups"] for index in group["params"]}
    flats = next(filter(None, map(saved.get, ("single_partition_of_fp32_groups", "fp32_flat_groups", "fp32_groups_flat"))), None)

    def piece(index: int, master: Any, start: int, size: int) -> _Piece:
        values = {**inner["state"].get(index, {}), **({} if master is None else {_MASTER: master})}
        tensors = {key: value for key, value in values.items() if torch.is_tensor(value) and key != "step"}
        flat = {key: value.flatten() for key, value in tensors.items() if flats or value.numel() == size}
        values.update({key: value[start : start + size] for key, value in flat.items()})
        return _Piece(values, set(flat), {key: value for key, value in options[index].items() if key != "params"})

    if "param_slice_mappings" in saved:
        for index, mapping in enumerate(saved["param_slice_mappings"]):
            yield from ((name, piece(index, flats[index], part.start, part.numel)) for name, part in mapping.items())
    elif flats:
        for index, group in enumerate(groups):
            start = 0
            for name, size in group:
                yield name, piece(index, flats[index], start, share := -(-size // replicas))
                start += share
    else:
        masters = [master for group in saved.get("fp32_groups", []) for master in group]
        for index, (name, size) in enumerate(entry for group in groups for entry in group):
            yield name, piece(index, masters[index] if masters else None, 0, size)


def _read(engine: Any, folder: str, wanted: set[str]) -> tuple[dict[str, list[_Piece]], Any]:
    """The wanted parameters' pieces in order, from the files of every stage with this rank's tensor slice."""
    found: dict[str, list[_Piece]] = {}
    grid, saved = engine.grid, {}
    for path in sorted(glob.glob(os.path.join(glob.escape(folder), "mp_rank_*_model_states.pt"))):
        label = os.path.basename(path).split("_")[2]
        if int(label) % grid.get_slice_parallel_world_size() != grid.get_slice_parallel_rank():
            continue
        checkpoint = engine.checkpoint_engine.load(path, map_location="cpu")
        shards = glob.glob(os.path.join(glob.escape(folder), f"*zero_pp_rank_*_mp_rank_{label}_optim_states.pt"))
        shards.sort(key=lambda shard: int(re.findall(r"zero_pp_rank_(\d+)", shard)[-1]))
        groups = _saved_groups(checkpoint) or []
        if not (groups or shards):
            raise ZeroExtError(
                "This checkpoint places the layers differently, and does not name its optimizer's parameters. "
                "Load it with load_optimizer_states=False, or save it again through zero_ext with its own module."
            )
        missing = ({name for group in groups for name, _ in group} or wanted) & wanted - set(found)
        pieces = defaultdict(list)
        for shard in (shards or [""]) if missing else []:
            saved = engine.checkpoint_engine.load(shard, "cpu")["optimizer_state_dict"] if shard else checkpoint["optimizer"]
            for name, piece in _pieces_in(saved, groups, len(shards) or 1):
                if name in missing:
                    pieces[name].append(piece)
        found.update(pieces)
    if absent := sorted(wanted - set(found)):
        raise ZeroExtError(f"The checkpoint in {folder} has no optimizer state for {', '.join(absent[:5])}.")
    return found, saved


def _slots(engine: Any) -> Iterator[tuple[Any, Any, int, int, int]]:
    """Each parameter's place in the optimizer: its master tensor, where in that, where in itself, and the size."""
    optimizer = engine.optimizer
    for index, group in enumerate(_groups(engine)):
        start = 0
        for position, parameter in enumerate(group):
            if hasattr(parameter, "ds_id"):
                size = parameter.partition_numel()
                yield parameter, optimizer.fp32_partitioned_groups_flat[index], start, engine.grid.data_parallel_id * size, size
            elif hasattr(optimizer, "dp_process_group"):
                size, master = 0, optimizer.optimizer.param_groups[index]["params"][0]
                if mapping := parameter._hp_mapping:
                    own = mapping.lp_fragment_address
                    yield parameter, master, mapping.hp_fragment_address.start, own.start, own.numel
            elif hasattr(optimizer, "fp32_groups_flat"):
                yield parameter, optimizer.fp32_groups_flat[index], start, 0, (size := parameter.numel())
            else:
                master = optimizer.fp32_groups[index][position] if hasattr(optimizer, "fp32_groups") else parameter
                yield parameter, master, 0, 0, (size := parameter.numel())
            start += size


@torch.no_grad()
def load_by_name(engine: Any, folder: str, with_state: bool) -> None:
    """The weights themselves are already loaded."""
    optimizer = engine.optimizer
    if hasattr(optimizer, "refresh_fp32_params"):
        optimizer.refresh_fp32_params()
    if not with_state:
        return
    groups, base = _groups(engine), engine.basic_optimizer
    found, saved = _read(engine, folder, {engine.param_names[p] for group in groups for p in group})
    for parameter, master, start, own_start, size in _slots(engine):
        pieces, state = found[engine.param_names[parameter]], base.state[master]
        for key, value in pieces[0].values.items():
            if key not in pieces[0].elementwise:
                on_device = key != "step" or base.defaults.get("fused") or base.defaults.get("capturable")
                state[key] = value.to(master.device if on_device else "cpu", copy=True) if torch.is_tensor(value) else value
                continue
            part = torch.cat([piece.values[key] for piece in pieces])[own_start : own_start + size]
            if key is not _MASTER and state.get(key) is None:
                state[key] = torch.zeros(master.shape, dtype=part.dtype, device=master.device)
            (master if key is _MASTER else state[key]).view(-1)[start : start + len(part)] = part
    for index, group in enumerate(groups):
        owner = optimizer.sub_group_to_group_id[index] if hasattr(optimizer, "sub_group_to_group_id") else index
        if group:
            base.param_groups[owner].update(found[engine.param_names[group[0]]][0].options)
    if "loss_scaler" in saved:
        optimizer.loss_scaler = saved["loss_scaler"]
    for key in set(_LOSS_SCALE_KEYS) & set(saved):
        setattr(optimizer.loss_scale_config, key, saved[key])
