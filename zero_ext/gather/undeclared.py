"""What is said about a write in a block that has no ``modifier_rank``."""

import atexit
from collections import deque

import torch.distributed as dist

from zero_ext import holdings
from zero_ext.gather.reports import CallSite, warn_once
from zero_ext.gather.rounding import Change
from zero_ext.gather.write_check import Comparison, largest_change

_WROTE = "changed a parameter in a block that has no modifier_rank"
_IGNORE = 'or undeclared_writes="ignore" if it is meant to be temporary.'
_MOST_PENDING = 1024

_pending: deque[tuple[CallSite, list[Comparison]]] = deque()


def discarded(rank: int) -> str:
    return f"rank {rank} {_WROTE}, and the change was discarded. Give modifier_rank to keep it, {_IGNORE}"


def is_worth_keeping(site: CallSite, comparisons: list[Comparison]) -> bool:
    """For parameters that only one rank shards, where DeepSpeed keeps such a write and scripts rely on that."""
    change = largest_change(comparisons)
    if change is Change.WRITE:
        warn_once(
            site,
            f"rank {dist.get_rank()} {_WROTE}. The change is kept because no other rank shards the parameter, but on "
            f"several ranks it would be lost. Give modifier_rank=0, {_IGNORE}",
        )
    return change >= Change.ROUNDING  # a very small write looks like rounding


def warn_when_known(site: CallSite, comparisons: list[Comparison]) -> None:
    """A warning is not worth a wait for the device, so it may come at a later gather or step, or at exit."""
    _pending.append((site, comparisons))
    _warn_of_finished(leave=_MOST_PENDING)


def _warn_of_finished(leave: int = _MOST_PENDING) -> None:
    while _pending and (len(_pending) > leave or all(comparison.is_ready() for comparison in _pending[0][1])):
        site, comparisons = _pending.popleft()
        if largest_change(comparisons) is Change.WRITE:
            warn_once(site, discarded(dist.get_rank() if dist.is_initialized() else 0))


holdings.observe_steps(_warn_of_finished)
atexit.register(_warn_of_finished, leave=0)
