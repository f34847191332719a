"""What becomes of the open blocks when an engine needs its parameters back, to save, load or update them."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import torch

from zero_ext.gather import commit, gathered_params, open_blocks, undeclared
from zero_ext.gather.gathered_params import GatheredParam
from zero_ext.gather.open_blocks import OpenBlock, Pause, blocks_with
from zero_ext.gather.reports import GatherError
from zero_ext.gather.shard_groups import ShardGroups
from zero_ext.zero3 import params as zero3
from zero_ext.zero3.events import OPTIMIZER_STEP, EngineWatch


@contextmanager
def _step_aside(module: torch.nn.Module, rewrite: str | None) -> Iterator[None]:
    """The engine sees only what is committed. Afterwards the parameters are whole again, and up to date."""
    taken = [member for member in map(gathered_params.find, module.parameters()) if member is not None]
    blocks = [block for block in open_blocks.blocks if not block.members.keys().isdisjoint(taken)]
    if rewrite and (writers := [block for block in blocks if block.writes]):
        raise GatherError(
            f"cannot {rewrite} inside the writing block at {writers[0].site}, whose commit would overwrite it. "
            "Leave that block first."
        )
    gathered_params.absorb_replacements(taken)
    if len(blocks) == 1 and blocks[0].keeps_undeclared_writes and not blocks[0].snapshots:
        _keep_writes_so_far(blocks[0])
    for block in blocks if rewrite == OPTIMIZER_STEP else ():
        block.warn_of_step()
    for member in taken:
        member.return_to_engine()
    try:
        yield
    finally:
        for member in taken:
            member.take_from_engine()
            member.saved.show(member.whole)
    if rewrite and taken:
        _reload(taken, blocks)


@torch.no_grad()
def _keep_writes_so_far(block: OpenBlock) -> None:
    assert block.write_check is not None
    members = list(block.members)
    gathered_params.absorb_replacements(members)
    if undeclared.is_worth_keeping(block.site, block.write_check.finish()):
        commit.store(members, {}, 0, block.scratch)
    block.write_check.watch(members)


@torch.no_grad()
def _reload(stale: Sequence[GatheredParam], blocks: list[OpenBlock]) -> None:
    pause = Pause(stale)
    for member in stale:
        member.saved.hide()
        member.drop_copy()
    collective = {member for block in blocks if not block.is_local for member in block.members}
    absent = gathered_params.load_resident([member for member in stale if member not in collective])
    absent = sorted(collective.intersection(stale).union(absent), key=lambda member: member.param.ds_id)
    ShardGroups([member.param for member in absent], None).load(absent, blocks[0].bucket_size, {})
    _accept(stale, pause)


@torch.no_grad()
def _store(param: zero3.Sharded) -> None:
    """``Module.apply`` under ``zero.Init`` declares its writes by partitioning, having broadcast them itself."""
    member = gathered_params.find(param)
    if member is None or open_blocks.innermost_writer(member):
        return  # the writing block's exit decides
    if misfit := member.absorb_replacement():
        raise GatherError(f"the caller of partition() {misfit}")
    pause = Pause([member], forgive=True)
    commit.store([member], {}, zero3.group_of(param).rank(), blocks_with(member)[0].bucket_size)
    _accept([member], pause)


def _accept(current: Sequence[GatheredParam], pause: Pause) -> None:
    for member in current:
        for block in blocks_with(member):
            block.keep_changes(member, None)
    pause.end()


watch = EngineWatch(_step_aside, _store)
