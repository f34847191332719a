"""Writes working copies, which by now are the same on every rank, to each place that stores a parameter."""

from collections.abc import Iterator, Mapping, Sequence

import torch
from deepspeed.accelerator import get_accelerator

from zero_ext.gather.holds import Hold
from zero_ext.zero3 import storage as zero3_storage

_BITS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}
_SCRATCH_PER_ELEMENT = 10  # a mask, a cast, and copies on the target's device
_MIN_CHUNK = 64


def store(holds: Sequence[Hold], baselines: Mapping[Hold, torch.Tensor], rank: int, scratch_limit: int) -> None:
    """``baselines`` has the value at entry of each parameter that an outer block had already gathered.

    Only what differs from it is stored, which keeps that block's undeclared writes out of the shards.
    """
    plain = {hold: shard for hold in holds if (shard := zero3_storage.plain_shard(hold.param)) is not None}
    with torch.inference_mode():  # may write to tensors that were made in any mode
        _store_plain(plain, baselines, rank, scratch_limit)
    for hold in holds:
        if hold not in plain:
            _store_through_deepspeed(hold, baselines.get(hold), rank, scratch_limit)
    with torch.inference_mode():
        for hold in holds:
            if hold.loan.resident is not None:
                _update_resident(hold.loan.resident, hold, baselines.get(hold), scratch_limit)
    if not get_accelerator().resolves_data_dependency():
        get_accelerator().current_stream().synchronize()  # the engine reads shards on a stream of its own


def _store_plain(
    shards: Mapping[Hold, torch.Tensor], baselines: Mapping[Hold, torch.Tensor], rank: int, limit: int
) -> None:
    holds = list(shards)
    ranges = [zero3_storage.own_range(hold.param, rank) for hold in holds]
    written = [hold.flat[own] for hold, own in zip(holds, ranges, strict=True)]
    # Masters first: an element counts as written if it differs from the shard, and the rest keep their precision.
    for index, master in zero3_storage.masters([hold.param for hold in holds]):
        hold = holds[index]
        before = baselines[hold][ranges[index]] if hold in baselines else shards[hold]
        copy_changes(master, written[index], before, limit)
    targets, sources = [], []
    for (hold, shard), own, new in zip(shards.items(), ranges, written, strict=True):
        zero3_storage.drop_secondary_shard(hold.param)
        if hold in baselines:
            copy_changes(shard, new, baselines[hold][own], limit)
        else:
            targets.append(shard if own.stop <= hold.param.ds_numel else shard[: new.numel()])
            sources.append(new)
    if targets:
        torch._foreach_copy_(targets, sources)


def _store_through_deepspeed(hold: Hold, baseline: torch.Tensor | None, rank: int, limit: int) -> None:
    stored = zero3_storage.read_through_deepspeed(hold.loan)
    before = stored if baseline is None else baseline.to(stored.device)
    # Quantizing is lossy, so a parameter that nobody changed is left alone.
    if not torch.equal(hold.flat.view(torch.uint8), before.view(torch.uint8)):
        own = zero3_storage.own_range(hold.param, rank)
        for _, master in zero3_storage.masters([hold.param]):
            copy_changes(master, hold.flat[own], before[own], limit)
        copy_changes(stored, hold.flat, before, limit)
        zero3_storage.write_through_deepspeed(hold.loan, stored)
    hold.loan.show(hold.whole)


def _update_resident(resident: torch.Tensor, hold: Hold, baseline: torch.Tensor | None, limit: int) -> None:
    if baseline is None:
        resident.copy_(hold.whole)
    else:
        copy_changes(resident.view(-1), hold.flat, baseline, limit)


def copy_changes(target: torch.Tensor, new: torch.Tensor, old: torch.Tensor, scratch_limit: int) -> None:
    """Copy to ``target`` the elements of ``new`` whose bits differ from ``old``'s. Either may end in padding."""
    bits = _BITS.get(new.itemsize, new.dtype)
    for into, after, before in _chunks((target, new, old), new.numel(), scratch_limit):
        after = after.to(into.device)
        changed = after.view(bits) != before.to(into.device).view(bits)
        torch.where(changed, after.to(into.dtype), into, out=into)


def _chunks(flats: Sequence[torch.Tensor], numel: int, scratch_limit: int) -> Iterator[Sequence[torch.Tensor]]:
    step = max(scratch_limit // _SCRATCH_PER_ELEMENT, _MIN_CHUNK)
    for start in range(0, numel, step):
        stop = min(start + step, numel)
        yield [flat if stop - start == flat.numel() else flat[start:stop] for flat in flats]
