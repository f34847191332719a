"""Moves flat parameters between ranks: small ones in shared buckets, large ones straight to their place.

Every parameter ends in a storage of its own, so an alias that escapes pins nothing else.
"""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch
import torch.distributed as dist

from zero_ext import comm
from zero_ext.zero3.bucketing import runs

# Torch 2.13 renamed it.
all_gather_flat = getattr(dist, "all_gather_single", None) or dist.all_gather_into_tensor

# From this size on, two extra copies cost more than a transfer of its own.
LARGE_BYTES = 2**18
_TAG = 0x7A65  # keeps these transfers apart from a pipeline's on the same group


def scratch_bytes(gathered_bytes: int, ceiling: int) -> int:
    """How much may be held on top of what is gathered."""
    return min(gathered_bytes // 5, ceiling)


def buckets_of(flats: Sequence[torch.Tensor], limit: int) -> Iterator[list[int]]:
    """Positions in ``flats`` that can share a buffer of ``limit`` bytes. A large tensor comes alone."""
    sizes = [flat.nbytes for flat in flats]
    small = defaultdict(list)
    for index, flat in enumerate(flats):
        if sizes[index] >= LARGE_BYTES:
            yield [index]
        elif sizes[index]:
            small[flat.dtype].append(index)
    for members in small.values():
        yield from runs(members, sizes, limit)


def reserve(shard: torch.Tensor, numel: int, ranks: int, device: torch.device) -> torch.Tensor:
    """Room for a parameter that travels alone. A device collective writes the padding too."""
    return shard.new_empty(numel if device.type == "cpu" else shard.numel() * ranks, device=device)


def gather(
    shards: Sequence[torch.Tensor], numels: Sequence[int], rooms: Mapping[int, torch.Tensor], group: Any, ceiling: int
) -> Iterator[tuple[int, torch.Tensor]]:
    """Each shard's position and its whole value, flat. The caller deals with one bucket while the next travels.

    ``numels`` leave out the padding. ``rooms`` has what is reserved, by position.
    """
    ranks, device = group.size(), comm.accelerator_device()
    alone = list(range(len(shards))) if ranks == 1 else []
    arrived: list[tuple[int, torch.Tensor]] = []
    for bucket in () if ranks == 1 else _gather_plan(shards, numels, ranks, ceiling):
        if len(bucket) == 1:
            alone += bucket
            continue
        scratch, sizes, works = _post_bucket([shards[index] for index in bucket], group, device)
        yield from _flattened(arrived, numels)
        _finish(works, group)
        arrived += zip(bucket, torch.split_with_sizes_copy(scratch, sizes, dim=1), strict=True)  # type: ignore[func-returns-value, call-overload]
        _free(scratch)
    yield from _flattened(arrived, numels)
    works = []
    for index in alone:
        shard, numel = shards[index], numels[index]
        room = rooms[index] if index in rooms else reserve(shard, numel, ranks, device)
        if ranks == 1:
            room.copy_(shard)
        else:
            works += (_post_to_peers if device.type == "cpu" else _post_all_gather)(shard, room, group)
        arrived.append((index, room if room.numel() == numel else room[:numel]))
    _finish(works, group)
    yield from arrived


def _flattened(arrived: list[tuple[int, torch.Tensor]], numels: Sequence[int]) -> Iterator[tuple[int, torch.Tensor]]:
    """Empties ``arrived``, whose tensors have a row from each rank."""
    while arrived:
        index, padded = arrived.pop()
        has_padding = padded.numel() != numels[index]
        padded.resize_(numels[index])  # flattens, and is cheaper than a view
        yield index, padded.clone() if has_padding else padded


def _gather_plan(
    shards: Sequence[torch.Tensor], numels: Sequence[int], ranks: int, ceiling: int
) -> Iterator[list[int]]:
    """Buckets shrink as they go: an early one may use the room of parameters that have yet to arrive."""
    sizes = [shard.nbytes * ranks for shard in shards]
    small = defaultdict(list)
    for index, shard in enumerate(shards):
        if 0 < numels[index] * shard.itemsize < LARGE_BYTES:
            small[shard.dtype].append(index)
        else:
            yield [index]
    room = scratch_bytes(sum(sizes), ceiling) + sum(sum(map(sizes.__getitem__, members)) for members in small.values())
    for members in small.values():
        while members:
            bucket = next(runs(members, sizes, min(room // 2, ceiling)))
            yield bucket
            members = members[len(bucket) :]
            room -= sum(map(sizes.__getitem__, bucket))


def _post_bucket(
    shards: list[torch.Tensor], group: Any, device: torch.device
) -> tuple[torch.Tensor, list[int], list[Any]]:
    """A buffer with a row for each rank, the shards' sizes, and the transfers that fill it."""
    sizes = list(map(torch.Tensor.numel, shards))
    scratch = shards[0].new_empty((group.size(), sum(sizes)), device=device)
    own = scratch[group.rank()]
    if device.type == "cpu" or all(shard.device == device for shard in shards):
        torch.cat(shards, out=own)
    else:
        torch._foreach_copy_(own.split(sizes), shards)
    # A device's collective is ordered on its stream, and the host goes on anyway.
    work = all_gather_flat(_bytes(scratch.view(-1)), _bytes(own), group=group, async_op=device.type == "cpu")
    return scratch, sizes, [work] if device.type == "cpu" else []


def _post_all_gather(shard: torch.Tensor, room: torch.Tensor, group: Any) -> list[Any]:
    if shard.numel():
        own = room.view(group.size(), -1)[group.rank()].copy_(shard)
        all_gather_flat(_bytes(room), _bytes(own), group=group)  # ordered on the stream, so nothing to wait for
    return []


def _post_to_peers(shard: torch.Tensor, room: torch.Tensor, group: Any) -> list[Any]:
    """Gloo's all-gather fills a second whole buffer and copies it, which doubles the peak. This does not."""
    rank, size = group.rank(), shard.numel()
    if not size:
        return []
    parts = room.split(size)  # the last ranks may hold nothing but padding
    works = [group.recv([part], peer, _TAG) for peer, part in enumerate(parts) if peer != rank]
    if rank < len(parts):
        own = shard if parts[rank].numel() == size else shard[: parts[rank].numel()]
        works += [group.send([own], peer, _TAG) for peer in range(group.size()) if peer != rank]
        parts[rank].copy_(own)
    return works


def _finish(works: list[Any], group: Any) -> None:
    """Gloo's sends and receives do not follow a time-out that was set after their group was made.

    Only gloo's transfers come here. A wait with a time-out on a device's would block the host.
    """
    timeout = comm.group_timeout(group) if works else None
    for work in works:
        work.wait(timeout)


def broadcast(flats: Sequence[torch.Tensor], source: int, group: Any, limit: int) -> None:
    """Give every rank's ``flats`` the values that they have on the group's rank ``source``."""
    if group.size() == 1:
        return
    sending = group.rank() == source
    works = []
    for bucket in buckets_of(flats, limit):
        members = [flats[index] for index in bucket]
        if len(members) == 1:
            works += _post_from(source, members[0], group)
            continue
        sizes = [flat.numel() for flat in members]
        scratch = torch.cat(members) if sending else members[0].new_empty(sum(sizes))
        dist.broadcast(_bytes(scratch), group=group, group_src=source)
        if not sending:
            torch.split_with_sizes_copy(scratch, sizes, out=members)
        _free(scratch)
    _finish(works, group)


def _post_from(source: int, flat: torch.Tensor, group: Any) -> list[Any]:
    if not flat.is_cpu:
        dist.broadcast(_bytes(flat), group=group, group_src=source)
        return []
    # Gloo would do the same from a worker thread, and hold the tensor a little past the end of the block.
    if group.rank() == source:
        return [group.send([flat], peer, _TAG) for peer in range(group.size()) if peer != source]
    return [group.recv([flat], source, _TAG)]


def _bytes(flat: torch.Tensor) -> torch.Tensor:
    """Backends know few dtypes, and need none to copy."""
    return flat.view(torch.uint8)


def _free(scratch: torch.Tensor) -> None:
    """A backend may hold a tensor for a while after its collective is done."""
    scratch.untyped_storage().resize_(0)
