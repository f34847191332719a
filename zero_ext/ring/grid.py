"""The ranks of a job as stages by replicas, with their process groups."""

import weakref
from typing import NamedTuple

import torch
import torch.distributed as dist

from zero_ext import comm

# By the default group and the number of stages. Under NCCL each group takes device memory, so engines share them.
_made: weakref.WeakKeyDictionary[dist.ProcessGroup, dict[int, tuple["Team", "Team"]]] = weakref.WeakKeyDictionary()


class Team(NamedTuple):
    """Ranks that run collectives together. ``position`` is this rank's among them."""

    ranks: tuple[int, ...]
    position: int
    group: dist.ProcessGroup | None  # None for all ranks, and for a team of one

    @property
    def size(self) -> int:
        return len(self.ranks)


class Grid:
    """Collective. A stage's replicas are neighbours, so that they share weights over the quick links within a node."""

    def __init__(self, stages: int) -> None:
        self.device = comm.accelerator_device()
        self.rank = dist.get_rank()
        self.stages = stages
        self.replicas = dist.get_world_size() // stages
        self.stage, self.replica = divmod(self.rank, self.replicas)
        self.world = Team(tuple(range(dist.get_world_size())), self.rank, None)
        known = _made.setdefault(dist.group.WORLD, {})  # type: ignore[arg-type]
        if stages not in known:
            rings = [self.world.ranks[replica :: self.replicas] for replica in range(self.replicas)]
            known[stages] = self._own_team(rings), self._own_team([self.holders_of(stage) for stage in range(stages)])
        self.ring, self.peers = known[stages]
        self.bytes_sent = 0.0

    def holders_of(self, stage: int) -> tuple[int, ...]:
        return self.world.ranks[stage * self.replicas : (stage + 1) * self.replicas]

    def count(self, size: int, team: Team) -> None:
        """Note a broadcast, a reduction or a gather of that many bytes, as its mean share for each rank."""
        self.bytes_sent += size * (1 - 1 / team.size)

    def _own_team(self, teams: list[tuple[int, ...]]) -> Team:
        own = next(ranks for ranks in teams if self.rank in ranks)
        group = None
        if len(own) > 1:
            groups = {ranks: dist.new_group(list(ranks), timeout=comm.job_timeout()) for ranks in teams}
            group = groups[own]
            # NCCL connects a group at its first call, which all members must therefore make.
            dist.all_reduce(torch.zeros(1, device=self.device), group=group)
        return Team(own, own.index(self.rank), group)
