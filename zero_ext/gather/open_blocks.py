"""The blocks that are open in this process, outermost first, and what each must remember about its parameters."""

from collections.abc import Iterable, Sequence

import torch

from zero_ext import holdings
from zero_ext.config.sizes import format_bytes
from zero_ext.gather import buckets, commit
from zero_ext.gather.gathered_params import GatheredParam
from zero_ext.gather.reports import CallSite, warn_once
from zero_ext.gather.write_check import WriteCheck

blocks: list["OpenBlock"] = []


class OpenBlock:
    def __init__(self, site: CallSite, gathered_bytes: int, bucket_size: int, writes: bool, modifier: int) -> None:
        self.site, self.gathered_bytes, self.bucket_size = site, gathered_bytes, bucket_size
        self.writes, self.modifier = writes, modifier
        self.scratch = buckets.scratch_bytes(gathered_bytes, bucket_size)
        self.members: dict[GatheredParam, None] = {}  # an ordered set
        self.snapshots: dict[GatheredParam, torch.Tensor] = {}  # at entry, of those that an outer block had gathered
        self.write_check: WriteCheck | None = None
        self.is_local = False  # it reads persistent parameters, and other ranks need not have entered
        self.keeps_undeclared_writes = False
        self.steps = 0

    def keep_changes(self, member: GatheredParam, before: torch.Tensor | None) -> None:
        """The shards have taken what ``member`` has gained since ``before``, so this block must not undo it."""
        if (snapshot := self.snapshots.get(member)) is not None:
            with torch.inference_mode():
                if before is None:
                    snapshot.copy_(member.flat)
                else:
                    commit.copy_changes(snapshot, member.flat, before, self.scratch)

    def warn_of_step(self) -> None:
        warn_once(
            self.site,
            f"the GatheredParameters block that was entered at {self.site} stays open across optimizer steps, and "
            f"holds {format_bytes(self.gathered_bytes)} of whole parameters on this rank. Exit it before the step.",
        )


def blocks_with(member: GatheredParam) -> list[OpenBlock]:
    return [block for block in blocks if member in block.members]


def innermost_writer(member: GatheredParam) -> OpenBlock | None:
    return next((block for block in reversed(blocks) if block.writes and member in block.members), None)


class Pause:
    """From now until ``end``, no open block takes a change to ``members`` for an undeclared write.

    ``forgive`` extends that to changes that were already made.
    """

    def __init__(self, members: Sequence[GatheredParam], forgive: bool = False) -> None:
        checks: Iterable[WriteCheck] = filter(None, (block.write_check for block in blocks))
        self._paused = [(check, check.skip(members, forgive)) for check in checks]

    def end(self) -> None:
        for check, members in self._paused:
            check.watch(members)


def _count_step() -> None:
    """Any engine's step counts. One step may be the very purpose of a block around another model."""
    for block in blocks:
        block.steps += 1
        if block.steps == 2:
            block.warn_of_step()


def _describe() -> list[str]:
    return [
        f"{format_bytes(block.gathered_bytes)} for {'writing' if block.writes else 'reading'}, at {block.site}"
        for block in blocks
    ]


holdings.register("open gathers", _describe)
holdings.observe_steps(_count_step)
