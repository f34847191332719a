"""Moves flat parameters between ranks: small ones in shared buckets, large ones straight to their place.

Every parameter ends in a storage of its own, so an alias that escapes pins nothing else.
"""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
import torch.distributed as dist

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


class Piece(NamedTuple):
    shard: torch.Tensor
    numel: int  # of the whole parameter, without padding
    reserved: torch.Tensor | None  # from reserve()


def reserve(shard: torch.Tensor, numel: int, ranks: int, device: torch.device) -> torch.Tensor:
    """Room for a parameter that travels alone. A device collective writes the padding too."""
    return shard.new_empty(numel if device.type == "cpu" else shard.numel() * ranks, device=device)


def gather(pieces: Sequence[Piece], group: Any, device: torch.device, ceiling: int) -> list[torch.Tensor]:
    """Each piece's whole value, flat."""
    ranks = group.size()
    if ranks == 1:
        return [_copied(piece, device) for piece in pieces]
    flats: list[Any] = [None] * len(pieces)
    alone: list[int] = []
    for bucket in _gather_plan(pieces, ranks, ceiling):
        if len(bucket) == 1:
            alone += bucket
        else:
            for index, flat in zip(bucket, _gather_bucket([pieces[i] for i in bucket], group, device), strict=True):
                flats[index] = flat
    works = []
    for index in alone:
        shard, numel, room = pieces[index]
        room = reserve(shard, numel, ranks, device) if room is None else room
        works += _post_to_peers(shard, room, group) if device.type == "cpu" else _post_all_gather(shard, room, group)
        flats[index] = room if room.numel() == numel else room[:numel]
    for work in works:
        work.wait()
    return flats


def _copied(piece: Piece, device: torch.device) -> torch.Tensor:
    shard, numel, room = piece
    return (reserve(shard, numel, 1, device) if room is None else room).copy_(shard)


def _gather_plan(pieces: Sequence[Piece], ranks: int, ceiling: int) -> Iterator[list[int]]:
    """Buckets shrink as they go: an early one may use the room of parameters that have yet to arrive."""
    sizes = [piece.shard.nbytes * ranks for piece in pieces]
    small = defaultdict(list)
    for index, (shard, numel, _) in enumerate(pieces):
        if 0 < numel * shard.itemsize < LARGE_BYTES:
            small[shard.dtype].append(index)
        else:
            yield [index]
    room = scratch_bytes(sum(sizes), ceiling) + sum(sizes[index] for members in small.values() for index in members)
    for members in small.values():
        while members:
            bucket = next(runs(members, sizes, min(room // 2, ceiling)))
            yield bucket
            members = members[len(bucket) :]
            room -= sum(sizes[index] for index in bucket)


def _gather_bucket(pieces: list[Piece], group: Any, device: torch.device) -> list[torch.Tensor]:
    shards = [piece.shard for piece in pieces]
    sizes = [shard.numel() for shard in shards]
    ranks = group.size()
    scratch = shards[0].new_empty((ranks, sum(sizes)), device=device)
    own = scratch[group.rank()]
    if device.type == "cpu" or all(shard.device == device for shard in shards):
        torch.cat(shards, out=own)
    else:
        torch._foreach_copy_(own.split(sizes), shards)
    all_gather_flat(_bytes(scratch.view(-1)), _bytes(own), group=group)
    flats: Any = list(torch.split_with_sizes_copy(scratch, sizes, dim=1))  # type: ignore[func-returns-value, call-overload]
    _free(scratch)
    for index, piece in enumerate(pieces):
        flats[index].resize_(piece.numel)  # flattens, and is cheaper than a view
        if sizes[index] * ranks != piece.numel:
            flats[index] = flats[index].clone()  # sheds the padding
    return flats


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
    for work in works:
        work.wait()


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
