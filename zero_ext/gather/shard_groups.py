"""The process groups that one block's parameters are sharded over. There is one, except with experts."""

import contextlib
from collections.abc import Mapping, Sequence
from typing import Any

import torch
import torch.distributed as dist

from zero_ext import comm
from zero_ext.gather import arguments, buckets
from zero_ext.gather.gathered_params import GatheredParam, load
from zero_ext.gather.reports import GatherError
from zero_ext.gather.votes import READ_ONLY, Move, Note, OwedVote, ShardGroup
from zero_ext.zero3 import params as zero3
from zero_ext.zero3.params import Sharded

_TRANSFER = "a transfer for GatheredParameters"


def identity(params: Sequence[Sharded]) -> int:
    """The same number on ranks that list the same parameters. Python hashes integers alike in every process."""
    return hash(tuple([(param.ds_id, param.ds_numel, param.ds_tensor.itemsize) for param in params]))


class ShardGroups:
    """The smallest group speaks first and the largest last, so a problem in any reaches every rank."""

    def __init__(self, params: Sequence[Sharded], modifier_rank: Any) -> None:
        by_group: dict[Any, list[Sharded]] = {}
        for param in params:
            by_group.setdefault(zero3.group_of(param), []).append(param)
        self.listed = sorted(
            ((ShardGroup(group), some) for group, some in by_group.items()), key=lambda pair: pair[0].size
        )
        self.modifier, self.problem = READ_ONLY, ""
        self.are_one_rank = all(group.size == 1 for group, _ in self.listed)
        self._owed: list[tuple[ShardGroup, OwedVote]] = []
        if modifier_rank is not None:
            self._choose_modifier(modifier_rank)

    def _choose_modifier(self, modifier_rank: Any) -> None:
        *smaller, largest = (group for group, _ in self.listed)
        size = self.listed[0][0].size
        if (rank := arguments.rank_in(modifier_rank, size)) is None:
            self.problem = (
                f"rank {dist.get_rank()} gave modifier_rank={modifier_rank!r}. Give None, or a rank "
                f"from 0 to {size - 1} of the group that the parameters are sharded over."
            )
        elif any(set(group.ranks) - set(largest.ranks) for group in smaller):
            self.problem = "none of these parameters' groups contains the others. Write each group in its own block."
        else:
            self.modifier = rank

    def led_by_this_rank(self) -> bool:
        """Whether this rank alone decides the outcome, here and in the block around this one."""
        group = self.listed[0][0]
        return len(self.listed) == 1 and group.leads_open_block() and self.modifier in (READ_ONLY, group.rank)

    def enter(self, note: Note, series: int = 0) -> bool:
        """Whether the other ranks enter too."""
        together, problem = True, note.problem
        for group, params in self.listed:
            digest = hash((identity(params), series))
            try:
                together = group.enter(
                    note._replace(listed=len(params), digest=digest, modifier=self.modifier, problem=problem)
                )
            except GatherError as refusal:
                problem = refusal.args[0]
        if problem:
            raise GatherError(problem)
        return together

    def refuse(self, problem: str) -> None:
        """Tell the ranks that are entering that this one cannot."""
        with contextlib.suppress(RuntimeError):
            self.enter(Note(Move.ENTER, problem=problem))

    def owe_votes(self) -> None:
        self._owed = [(group, group.owe_vote(self.modifier)) for group, _ in self.listed]

    def leave(self, note: Note) -> list[tuple[int, Note]]:
        """Cast the votes that are still owed. Returns each distinct note, with the first rank that sent it."""
        votes, problem = [], note.problem
        while self._owed:
            group, vote = self._owed.pop(0)
            try:
                notes = group.leave(vote, note._replace(problem=problem))
                votes += [(ranks[0], other) for other, ranks in notes.items()]
            except GatherError as refusal:
                problem = refusal.args[0]
        if problem and not note.problem:
            raise GatherError(problem)
        return votes

    def split(self, members: Sequence[GatheredParam]) -> list[tuple[ShardGroup, Sequence[GatheredParam]]]:
        if len(self.listed) == 1:
            return [(self.listed[0][0], members)]
        return [
            (group, [member for member in members if zero3.group_of(member.param) is group.process_group])
            for group, _ in self.listed
        ]

    def load(self, members: Sequence[GatheredParam], ceiling: int, rooms: Mapping[int, torch.Tensor]) -> None:
        for group, some in self.split(members):
            with comm.slow_wait(_TRANSFER, group.ranks):
                load(some, group.process_group, ceiling, rooms)

    def broadcast(self, members: Sequence[GatheredParam], source: int, scratch_limit: int) -> None:
        for group, some in self.split(members):
            with comm.slow_wait(_TRANSFER, group.ranks):
                buckets.broadcast([member.flat for member in some], source, group.process_group, scratch_limit)
