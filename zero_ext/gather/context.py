"""The drop-in for ``deepspeed.zero.GatheredParameters``."""

import sys
from contextlib import ExitStack
from types import TracebackType
from typing import Any

import torch
import torch.distributed as dist

from zero_ext.gather import arguments, options, reports, spread
from zero_ext.gather.transaction import Transaction
from zero_ext.zero3 import params as zero3


class GatheredParameters:
    """Makes ZeRO-3 parameters whole for the length of a ``with`` block. Every rank that shards them must enter.

    Under the ring schedule it also brings other ranks' layers, and all ranks must enter.

    Args:
        params: a parameter, a module, ``(name, parameter)`` pairs, or any nesting of these in iterables and dicts.
        modifier_rank: the rank, within the parameters' group, whose values are stored when the block ends without
            an error on any rank. With None, writes are discarded, unless only one rank shards them.
        fwd_module: a module that computes with the parameters but does not own them. The engine will gather them
            for its backward pass.
        enabled: with False, the block does nothing.
        bucket_size, check_ranks, undeclared_writes: override the ``gather`` settings for this block.
    """

    def __init__(
        self,
        params: Any,
        modifier_rank: int | None = None,
        fwd_module: torch.nn.Module | None = None,
        enabled: bool = True,
        *,
        bucket_size: int | str | None = None,
        check_ranks: bool | None = None,
        undeclared_writes: str | None = None,
    ) -> None:
        self._settings = options.settings_with(
            bucket_size=bucket_size, check_ranks=check_ranks, undeclared_writes=undeclared_writes
        )
        tensors = arguments.tensors_in(params) if enabled else ()
        self._kept, tensors = spread.by_keeper(tensors)
        self.params, self._unsharded = arguments.by_sharding(tensors)
        self.enabled = bool(self.params or self._kept)
        self.modifier_rank = modifier_rank
        self.fwd_module = fwd_module
        self._entered: list[Transaction] = []
        self._loans: list[ExitStack] = []
        if fwd_module is not None:
            zero3.fetch_for_module(fwd_module, self.params)

    @property
    def src_rank(self) -> int | None:
        """The modifier's rank in the job."""
        if self.modifier_rank is None or not self.params:
            return None
        return dist.get_global_rank(zero3.group_of(self.params[0]), self.modifier_rank)

    def __enter__(self) -> None:
        if self._kept:
            with ExitStack() as stack:
                for keeper, tensors in self._kept.items():
                    stack.enter_context(keeper.gathered(tensors, self.modifier_rank, self._settings))
                others = GatheredParameters(self.params, self.modifier_rank)
                others._settings = self._settings
                stack.enter_context(others)
                self._loans.append(stack.pop_all())
        elif self.enabled:
            transaction = Transaction(self.params, self._unsharded, self.modifier_rank, self._settings)
            transaction.begin()
            self._entered.append(transaction)

    def __exit__(
        self,
        kind: type[BaseException] | None = None,
        error: BaseException | None = None,
        traceback: TracebackType | None = None,
    ) -> None:
        if self._loans:
            self._loans.pop().__exit__(kind, error, traceback)
        elif self._entered:
            self._entered.pop().end(error)

    def __del__(self) -> None:
        """Nobody can exit the block any more, so it would keep its parameters whole for good."""
        while getattr(self, "_entered", None) and not sys.is_finalizing():
            transaction = self._entered.pop()
            text = f"the GatheredParameters block that was entered at {transaction.block.site} was never exited"
            # A vote would wait for other ranks, whose objects may die at another time.
            lost = None if transaction.ends_without_other_ranks else reports.GatherError(f"{text}.")
            transaction.end(lost)
            outcome = "released, and nothing is committed" if lost else "released"
            reports.warn_once(transaction.block.site, f"{text}, so its parameters are {outcome}. Use it in a `with`.")
