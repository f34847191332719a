"""Notices writes by checksum. Version counters miss the usual kind, which goes through ``.data``."""

import zlib
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from deepspeed.accelerator import get_accelerator

from zero_ext.gather import buckets, rounding
from zero_ext.gather.gathered_params import GatheredParam
from zero_ext.gather.rounding import Change
from zero_ext.tensors import host_memory

_DEVICE_LANES = 31  # a prime, so that rows which change places land in other lanes
_HOST_LANES = 16 * _DEVICE_LANES  # whole vectors
_WORD = 8
_FOLD_FROM_BYTES = 2**16  # on the host, a smaller tensor is quicker to read than to fold
_SAMPLE_SIZE = 2048


def checksum(flat: torch.Tensor) -> int:
    """Depends on a contiguous tensor's bits and on their order."""
    if not flat.is_cpu:
        return checksum(torch.cat(_folded(flat)).cpu())
    raw = np.frombuffer(host_memory(flat), np.uint8)
    if len(raw) < _FOLD_FROM_BYTES:
        return zlib.crc32(raw.data)
    split = len(raw) - len(raw) % (_HOST_LANES * _WORD)
    sums = np.add.reduce(raw[:split].view(np.uint64).reshape(-1, _HOST_LANES))
    return zlib.crc32(raw[split:].data, zlib.crc32(sums.data))


def _folded(flat: torch.Tensor) -> list[torch.Tensor]:
    """For a device. As bytes: the sums of the words in each lane, and what is left over."""
    raw = flat.view(torch.uint8)
    if raw.storage_offset() % _WORD:
        raw = raw.clone()
    split = raw.numel() - raw.numel() % (_DEVICE_LANES * _WORD)
    if not split:
        return [raw]
    return [raw[:split].view(torch.int64).view(-1, _DEVICE_LANES).sum(0).view(torch.uint8), raw[split:]]


class _Digest(NamedTuple):
    """Of one bucket. On a device its parts are byte tensors that stay there, so that the host need not wait."""

    checksum: Any
    sample: Any
    dtype: torch.dtype


def is_on_device(flat: torch.Tensor) -> bool:
    return not flat.is_cpu


def _digest(members: tuple[GatheredParam, ...], earlier: _Digest | None = None) -> _Digest:
    flat = members[0].flat if len(members) == 1 else torch.cat([member.flat for member in members])
    stride = flat.numel() // _SAMPLE_SIZE | 1  # odd, so that it visits every column
    if is_on_device(flat):
        sample = flat[::stride].clone(memory_format=torch.contiguous_format)
        return _Digest(torch.cat(_folded(flat)), sample.view(torch.uint8), flat.dtype)
    if earlier is not None and checksum(flat) == earlier.checksum:
        return earlier
    values = np.frombuffer(host_memory(flat), f"u{flat.itemsize}" if flat.itemsize <= _WORD else "c16")
    return _Digest(checksum(flat), values[::stride].tobytes(), flat.dtype)


class Comparison:
    """Of digests from before and after. Those on a device are on their way to the host."""

    def __init__(self, pairs: Sequence[tuple[_Digest, _Digest]]) -> None:
        self._pairs = [(before, after) for before, after in pairs if before is not after]
        self._arrived: Any = None
        if self._pairs and isinstance(self._pairs[0][0].checksum, torch.Tensor):
            parts = [part for pair in self._pairs for digest in pair for part in digest[:2]]
            on_host = iter(torch.cat(parts).to("cpu", non_blocking=True).split([part.numel() for part in parts]))
            self._pairs = [
                (_Digest(next(on_host), next(on_host), dtype), _Digest(next(on_host), next(on_host), dtype))
                for (_, _, dtype), _ in self._pairs
            ]
            self._arrived = get_accelerator().Event()
            self._arrived.record()

    def is_ready(self) -> bool:
        return self._arrived is None or self._arrived.query()

    def change(self) -> Change:
        """The largest in any bucket. Waits for the device if need be."""
        if self._arrived is not None:
            self._arrived.synchronize()
        changed = [pair for pair in self._pairs if self._arrived is None or not torch.equal(pair[0][0], pair[1][0])]
        return max((rounding.classify(*map(_sampled_values, pair)) for pair in changed), default=Change.NONE)


def _sampled_values(digest: _Digest) -> torch.Tensor:
    if isinstance(digest.sample, bytes):
        return torch.frombuffer(bytearray(digest.sample), dtype=digest.dtype)
    return digest.sample.clone().view(digest.dtype)


class WriteCheck:
    """Watches the working copies of some parameters. Small ones share a digest."""

    def __init__(self, members: Sequence[GatheredParam], scratch_limit: int) -> None:
        self._limit = scratch_limit
        self._digests: dict[tuple[GatheredParam, ...], _Digest] = {}
        self._comparisons: list[Comparison] = []
        self.watch(members)

    def watch(self, members: Sequence[GatheredParam]) -> None:
        for bucket in buckets.buckets_of([member.flat for member in members], self._limit):
            together = tuple(members[index] for index in bucket)
            self._digests[together] = _digest(together)

    def skip(self, members: Iterable[GatheredParam], forgive: bool) -> list[GatheredParam]:
        """Stop watching ``members``. Returns those that were watched."""
        wanted = set(members)
        affected = [together for together in self._digests if not wanted.isdisjoint(together)]
        comparison = self._compare(affected)
        if not forgive:
            self._comparisons.append(comparison)
        watched = [member for together in affected for member in together]
        self.watch([member for member in watched if member not in wanted])
        return [member for member in watched if member in wanted]

    def finish(self) -> list[Comparison]:
        """Stop watching. Together, the comparisons tell what happened to anything while it was watched."""
        comparisons, self._comparisons = [*self._comparisons, self._compare(list(self._digests))], []
        return comparisons

    def _compare(self, affected: list[tuple[GatheredParam, ...]]) -> Comparison:
        earlier = [self._digests.pop(together) for together in affected]
        return Comparison([(one, _digest(together, one)) for together, one in zip(affected, earlier, strict=True)])


def largest_change(comparisons: Iterable[Comparison]) -> Change:
    return max((comparison.change() for comparison in comparisons), default=Change.NONE)
