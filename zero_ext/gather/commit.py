"""Writes working copies, which by now are the same on every rank, to each place that stores a parameter."""

from collections.abc import Iterator, Mapping, Sequence

import torch
from deepspeed.accelerator import get_accelerator

from zero_ext.gather.gathered_params import GatheredParam
from zero_ext.zero3 import storage as zero3_storage

_BITS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}
_SCRATCH_PER_ELEMENT = 10  # a mask, a cast, and copies on the target's device
_MIN_CHUNK = 64


def store(
    members: Sequence[GatheredParam], baselines: Mapping[GatheredParam, torch.Tensor], rank: int, scratch_limit: int
) -> None:
    """``baselines`` has the value at entry of each parameter that an outer block had already gathered.

    Only what differs from it is stored, which keeps that block's undeclared writes out of the shards.
    """
    plain = {member: shard for member in members if (shard := zero3_storage.plain_shard(member.param)) is not None}
    with torch.inference_mode():  # may write to tensors that were made in any mode
        _store_plain(plain, baselines, rank, scratch_limit)
    for member in members:
        if member not in plain:
            _store_through_deepspeed(member, baselines.get(member), rank, scratch_limit)
    with torch.inference_mode():
        for member in members:
            if member.saved.resident is not None:
                _update_resident(member.saved.resident, member, baselines.get(member), scratch_limit)
    if not get_accelerator().resolves_data_dependency():
        get_accelerator().current_stream().synchronize()  # the engine reads shards on a stream of its own


def _store_plain(
    shards: Mapping[GatheredParam, torch.Tensor], baselines: Mapping[GatheredParam, torch.Tensor], rank: int, limit: int
) -> None:
    members = list(shards)
    ranges = [zero3_storage.own_range(member.param, rank) for member in members]
    written = [member.flat[own] for member, own in zip(members, ranges, strict=True)]
    before = [
        baselines[member][own] if member in baselines else shards[member]
        for member, own in zip(members, ranges, strict=True)
    ]
    # Masters first: an element counts as written if it differs from the shard, and the rest keep their precision.
    params = [member.param for member in members]
    for index, master in zero3_storage.masters(params, lambda index: _differ(written[index], before[index])):
        copy_changes(master, written[index], before[index], limit)
    targets, sources = [], []
    for (member, shard), own, new in zip(shards.items(), ranges, written, strict=True):
        zero3_storage.drop_secondary_shard(member.param)
        if member in baselines:
            copy_changes(shard, new, baselines[member][own], limit)
        else:
            targets.append(shard if own.stop <= member.param.ds_numel else shard[: new.numel()])
            sources.append(new)
    if targets:
        torch._foreach_copy_(targets, sources)


def _store_through_deepspeed(member: GatheredParam, baseline: torch.Tensor | None, rank: int, limit: int) -> None:
    stored = zero3_storage.read_through_deepspeed(member.saved)
    before = stored if baseline is None else baseline.to(stored.device)
    # Quantizing is lossy, so a parameter that nobody changed is left alone.
    if _differ(member.flat, before):
        own = zero3_storage.own_range(member.param, rank)
        for _, master in zero3_storage.masters([member.param], lambda _: _differ(member.flat[own], before[own])):
            copy_changes(master, member.flat[own], before[own], limit)
        copy_changes(stored, member.flat, before, limit)
        zero3_storage.write_through_deepspeed(member.saved, stored)
    member.saved.show(member.whole)


def _update_resident(resident: torch.Tensor, member: GatheredParam, baseline: torch.Tensor | None, limit: int) -> None:
    if baseline is None:
        resident.copy_(member.whole)
    else:
        copy_changes(resident.view(-1), member.flat, baseline, limit)


def _differ(new: torch.Tensor, old: torch.Tensor) -> bool:
    """``old`` may end in padding."""
    return not torch.equal(new.view(torch.uint8), old[: new.numel()].to(new.device).view(torch.uint8))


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
