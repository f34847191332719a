"""Walks a model of any size, one budget's worth of whole parameters at a time."""

from collections.abc import Generator
from types import TracebackType
from typing import Any

import torch

from zero_ext.config.settings import GatherSettings
from zero_ext.config.sizes import size_argument
from zero_ext.gather import arguments, options, reports, shard_groups, spread
from zero_ext.gather.transaction import Transaction
from zero_ext.zero3 import params as zero3
from zero_ext.zero3.bucketing import runs

NamedWeights = list[tuple[str, torch.Tensor]]

_LEFT_EARLY = (
    "a writing iter_gathered() loop was left early, so the batch in hand was not committed. "
    "To have `break` commit it, write `with iter_gathered(...) as batches:` around the loop."
)


def iter_gathered(
    module_or_named_params: Any,
    max_bytes: int | str = "256MiB",
    modifier_rank: int | None = None,
    *,
    bucket_size: int | str | None = None,
    check_ranks: bool | None = None,
    undeclared_writes: str | None = None,
) -> "GatheredStream":
    """Yield lists of ``(name, parameter)`` that are whole until the next list is asked for.

    Each list is one ``GatheredParameters`` block, and holds at most ``max_bytes`` or a single parameter.
    """
    settings = options.settings_with(
        bucket_size=bucket_size, check_ranks=check_ranks, undeclared_writes=undeclared_writes
    )
    budget = size_argument("iter_gathered: max_bytes", max_bytes)
    named = arguments.distinct(module_or_named_params)
    if spread.by_keeper(tensor for _, tensor in named)[0]:
        raise reports.GatherError(
            "iter_gathered cannot walk a ring's model. Use zero_ext.hf.iter_weights, or a block for each layer."
        )
    sizes = [_whole_bytes(tensor) for _, tensor in named]
    batches = [[named[index] for index in run] for run in runs(range(len(named)), sizes, budget)]
    return GatheredStream(batches, modifier_rank, settings)


class GatheredStream:
    """An iterator that releases its batch when it is closed or dropped.

    A bare loop cannot tell ``break`` from an error, and commits the batch in hand after neither. A ``with`` can.
    """

    def __init__(self, batches: list[NamedWeights], modifier_rank: int | None, settings: GatherSettings) -> None:
        self._walk = _walk(batches, modifier_rank, settings)

    def __iter__(self) -> "GatheredStream":
        return self

    def __next__(self) -> NamedWeights:
        return next(self._walk)

    def close(self) -> None:
        """Release the batch in hand without committing it."""
        self._walk.close()

    def __enter__(self) -> "GatheredStream":
        return self

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        try:
            self._walk.throw(_Stop(error))
        except (_Stop, StopIteration):  # it had not started, or has ended
            return


class _Stop(Exception):
    """Ends a walk. Its argument is what the body raised, or None."""


def _walk(
    batches: list[NamedWeights], modifier_rank: int | None, settings: GatherSettings
) -> Generator[NamedWeights, None, None]:
    # A rank whose list merely ends sooner must be found out at the first batch, while it is still listening.
    series = shard_groups.identity([tensor for batch in batches for _, tensor in batch if zero3.is_sharded(tensor)])
    for number, batch in enumerate(batches):
        params, unsharded = arguments.by_sharding(tensor for _, tensor in batch)
        if not params:
            yield batch
            continue
        transaction = Transaction(params, unsharded, modifier_rank, settings, hash((series, number)))
        transaction.begin()
        last, failure = number == len(batches) - 1, None
        try:
            yield batch
        except _Stop as stop:
            last, failure = True, stop.args[0]
        except BaseException as error:
            transaction.end(error)
            if transaction.block.writes:
                reports.warn_once(transaction.block.site, _LEFT_EARLY)
            raise
        transaction.end(failure, last)
        if last:
            return


def _whole_bytes(tensor: Any) -> int:
    return (tensor.ds_numel if zero3.is_sharded(tensor) else tensor.numel()) * tensor.itemsize
