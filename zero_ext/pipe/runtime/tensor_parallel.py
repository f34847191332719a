"""Lets the ranks of a tensor-parallel group each send only a share of a tensor that all of them hold."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist

from zero_ext import comm
from zero_ext.plan.lowering import Message


class ReplicatedTensors:
    """DeepSpeed takes a stage's first tensor, and its gradient, to be the same on all of these ranks.

    Joining shares of tensors that differ would be silently wrong, so that is checked for each edge and shape.
    """

    def __init__(self, group: Any, shares_activations: bool, shares_gradients: bool) -> None:
        self.group, self._shares = group, (shares_activations, shares_gradients)
        self._is_replicated: dict[tuple[bool, int, int, int], bool] = {}

    def group_sharing(self, message: Message, tensors: Sequence[torch.Tensor | None]) -> Any:
        """The group, if each of its ranks is to send a share of the first tensor. Collective until that is known."""
        first = tensors[0] if tensors and self._shares[message.is_gradient] else None
        if first is None or not first.is_floating_point() or not first.numel():
            return None
        edge = message.is_gradient, message.stage, len(tensors), first.dim()
        if edge not in self._is_replicated:
            highest, lowest = self._extremes(first)
            if highest == lowest == 0:  # zeros say nothing about later tensors
                return None
            self._is_replicated[edge] = highest == lowest
        return self.group if self._is_replicated[edge] else None

    def _extremes(self, tensor: torch.Tensor) -> tuple[float, float]:
        ramp = torch.linspace(1, 2, tensor.numel(), device=tensor.device)
        checksum = (tensor.flatten().float().nan_to_num(1, 2, 3) * ramp).sum()
        both = torch.stack([checksum, -checksum]).to(comm.accelerator_device())
        dist.all_reduce(both, dist.ReduceOp.MAX, self.group)
        return both[0].item(), -both[1].item()
