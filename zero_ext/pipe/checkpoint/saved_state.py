"""Reads the optimizer state in a pipeline checkpoint by parameter name, whichever optimizer wrote it."""

import glob
import math
import os
import re
from collections import defaultdict
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch

from zero_ext.errors import ZeroExtError

INDEX_KEY = "pipeline_parameter_index"
INDEX_VERSION = 1
MASTER = "fp32 master"
_FLAT_MASTERS = ("single_partition_of_fp32_groups", "fp32_flat_groups", "fp32_groups_flat")


class Piece(NamedTuple):
    """One replica's part of a parameter: its slices of the optimizer's tensors, and what goes with them."""

    slices: dict[str, torch.Tensor]
    others: dict[str, Any]
    group_options: dict[str, Any]


def saved_groups(checkpoint: Any) -> list[list[Any]] | None:
    """The name and size of each parameter in each of a rank's groups. Stock records them only under ZeRO."""
    if shapes := checkpoint.get("param_shapes"):
        return [[[name, math.prod(shape)] for name, shape in group.items()] for group in shapes]
    if (index := checkpoint.get(INDEX_KEY)) and index["version"] != INDEX_VERSION:
        raise ZeroExtError(f"The checkpoint's {INDEX_KEY} has version {index['version']}. Upgrade zero_ext to load it.")
    return index["groups"] if index else None


def read_pieces(engine: Any, folder: str, wanted: set[str]) -> tuple[dict[str, list[Piece]], Any]:
    """The wanted parameters' pieces in order, and one saved optimizer, for the loss scale that all share."""
    found: dict[str, list[Piece]] = {}
    saved: Any = {}
    for checkpoint, shards in _stages_in(engine, folder):
        groups = saved_groups(checkpoint) or []
        if not (groups or shards):
            raise ZeroExtError(
                "This checkpoint places the layers differently, and does not name its optimizer's parameters. "
                "Load it with load_optimizer_states=False, or save it again through zero_ext with its own module."
            )
        missing = wanted - set(found)  # a tied weight is in several stages' files
        if groups and missing.isdisjoint(name for group in groups for name, _ in group):
            continue
        pieces = defaultdict(list)
        loaded = (engine.checkpoint_engine.load(shard, "cpu")["optimizer_state_dict"] for shard in shards)
        for saved in loaded if shards else [checkpoint["optimizer"]]:
            for name, piece in _pieces_in(saved, groups, len(shards) or 1):
                if name in missing:
                    pieces[name].append(piece)
        found.update(pieces)
    if absent := sorted(wanted - set(found)):
        raise ZeroExtError(f"The checkpoint in {folder} has no optimizer state for {', '.join(absent[:5])}.")
    return found, saved


def _stages_in(engine: Any, folder: str) -> Iterator[tuple[Any, list[str]]]:
    """For each saved stage with this rank's tensor slice: its checkpoint, and its replicas' files in order."""
    grid, folder = engine.grid, glob.escape(folder)
    for path in sorted(glob.glob(os.path.join(folder, "mp_rank_*_model_states.pt"))):
        label = os.path.basename(path).split("_")[2]
        if int(label) % grid.get_slice_parallel_world_size() == grid.get_slice_parallel_rank():
            shards = glob.glob(os.path.join(folder, f"*zero_pp_rank_*_mp_rank_{label}_optim_states.pt"))
            shards.sort(key=lambda shard: int(re.findall(r"zero_pp_rank_(\d+)", shard)[-1]))
            yield engine.checkpoint_engine.load(path, "cpu"), shards


def _pieces_in(saved: Any, groups: list[list[Any]], replicas: int) -> Iterator[tuple[str, Piece]]:
    inner = saved.get("base_optimizer_state") or saved.get("optimizer_state_dict") or saved
    if not isinstance(inner, dict):
        raise ZeroExtError("An elastic ZeRO checkpoint cannot be loaded with another placement of the layers.")
    options = {index: group for group in inner["param_groups"] for index in group["params"]}
    flats = [flat for key in _FLAT_MASTERS for flat in saved.get(key, [])]
    masters = flats or [master for group in saved.get("fp32_groups", []) for master in group]

    def piece(index: int, start: int, size: int) -> Piece:
        values = {**inner["state"].get(index, {}), **({MASTER: masters[index]} if masters else {})}
        tensors = {key: value for key, value in values.items() if torch.is_tensor(value) and key != "step"}
        slices = {key: t.flatten()[start : start + size] for key, t in tensors.items() if flats or t.numel() == size}
        others = {key: value for key, value in values.items() if key not in slices}
        return Piece(slices, others, {key: value for key, value in options[index].items() if key != "params"})

    if "param_slice_mappings" in saved:  # ZeRO-1, ZeRO-2 and bf16 cut each flat group between the replicas
        for index, mapping in enumerate(saved["param_slice_mappings"]):
            yield from ((name, piece(index, part.start, part.numel)) for name, part in mapping.items())
    elif flats:  # ZeRO-3 cuts each parameter, and the fused fp16 optimizer none
        for index, group in enumerate(groups):
            start = 0
            for name, size in group:
                share = math.ceil(size / replicas)
                yield name, piece(index, start, share)
                start += share
    else:
        for index, (name, size) in enumerate(entry for group in groups for entry in group):
            yield name, piece(index, 0, size)
