"""The blocks that are open in this process, and what becomes of them when an engine needs its parameters back."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import TYPE_CHECKING

import torch

from zero_ext import holdings
from zero_ext.config import format_bytes
from zero_ext.gather import commit, holds
from zero_ext.gather.holds import Hold
from zero_ext.gather.parties import Parties
from zero_ext.gather.reports import GatherError
from zero_ext.gather.tripwire import Pause
from zero_ext.zero3 import params as zero3
from zero_ext.zero3.events import EngineWatch

if TYPE_CHECKING:
    from zero_ext.gather.transaction import Transaction

_open: list["Transaction"] = []


def add(block: "Transaction") -> None:
    if not _open:
        _watch.start()
    _open.append(block)


def remove(block: "Transaction") -> None:
    _open.remove(block)
    if not _open:
        _watch.stop()


def _describe() -> list[str]:
    return [
        f"{format_bytes(block.gathered_bytes)} for {'writing' if block.writes else 'reading'}, at {block.site}"
        for block in _open
    ]


@contextmanager
def _step_aside(module: torch.nn.Module, rewrite: str | None) -> Iterator[None]:
    """The engine sees only what is committed. Afterwards the parameters are whole again, and up to date."""
    lent = [hold for hold in map(holds.held, module.parameters()) if hold is not None]
    if rewrite and (writers := [block for hold in lent for block in hold.blocks if block.writes]):
        raise GatherError(
            f"cannot {rewrite} inside the writing block at {writers[0].site}, whose commit would overwrite it. "
            "Leave that block first."
        )
    for hold in lent:
        hold.absorb_replacement()
        hold.give_back()
    try:
        yield
    finally:
        for hold in lent:
            hold.borrow()
            hold.loan.show(hold.whole)
    if rewrite and lent:
        _reload(lent)


@torch.no_grad()
def _reload(stale: Sequence[Hold]) -> None:
    pause = Pause(stale)
    stale = sorted(stale, key=lambda hold: hold.param.ds_id)
    for hold in stale:
        hold.loan.hide()
        hold.drop_copy()
    for group, members in Parties([hold.param for hold in stale], None, 0).split(stale):
        holds.load(members, group, stale[0].blocks[0].settings.bucket_size, {})
    _accept(stale, pause)


@torch.no_grad()
def _store(param: zero3.Sharded) -> None:
    """``Module.apply`` under ``zero.Init`` declares its writes by partitioning, having broadcast them itself."""
    hold = holds.held(param)
    if hold is None or any(block.writes for block in hold.blocks):
        return  # the writing block's exit decides
    if misfit := hold.absorb_replacement():
        raise GatherError(f"the caller of partition() {misfit}")
    pause = Pause([hold], forgive=True)
    commit.store([hold], {}, zero3.group_of(param).rank(), hold.blocks[0].settings.bucket_size)
    _accept([hold], pause)


def _accept(current: Sequence[Hold], pause: Pause) -> None:
    for hold in current:
        for block in hold.blocks:
            block.keep_changes(hold, None)
    pause.end()


_watch = EngineWatch(_step_aside, _store)
holdings.register("open gathers", _describe)
