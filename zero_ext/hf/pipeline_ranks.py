"""Passes tensors among the ranks of one pipeline, between steps."""

import pickle
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch.utils._pytree import tree_map, tree_map_only

from zero_ext import comm
from zero_ext.gather import buckets
from zero_ext.tensors import tensors_in


class _Form(NamedTuple):
    shape: torch.Size
    dtype: torch.dtype


class PipelineRanks:
    def __init__(self, module: Any, purpose: str) -> None:
        grid = module.mpu()
        self._group = grid.get_pipe_parallel_group()
        self.side = comm.group([grid.stage_to_global(stage) for stage in range(grid.pipe_parallel_size)], purpose)

    def share(self, mine: dict[Any, Any]) -> dict[Any, Any]:
        """The entries of all ranks, on every rank. Values are nested tensors, which travel from device to device."""
        device = comm.accelerator_device()
        forms = tree_map_only(torch.Tensor, lambda tensor: _Form(tensor.shape, tensor.dtype), mine)
        everyone = {}
        for rank, message in zip(self.side.ranks, self.side.all_gather(pickle.dumps(forms)), strict=True):
            if rank == self.side.rank:
                entries = tree_map_only(torch.Tensor, lambda tensor: tensor.to(device).contiguous(), mine)
            else:
                entries = tree_map(
                    lambda leaf: torch.empty(leaf.shape, dtype=leaf.dtype, device=device) if _is_form(leaf) else leaf,
                    pickle.loads(message),
                    is_leaf=_is_form,
                )
            flats = [tensor.view(-1).view(torch.uint8) for tensor in tensors_in(entries) if tensor.numel()]
            buckets.broadcast(flats, dist.get_group_rank(self._group, rank), self._group, limit=0)
            everyone.update(entries)
        return everyone


def _is_form(leaf: Any) -> bool:
    return isinstance(leaf, _Form)
