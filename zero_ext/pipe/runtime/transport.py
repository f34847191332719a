"""Moves parcels between the ranks of one pipeline, in the batches and the order that the plan gives.

A header goes over the side channel, so reading it never waits for a device. The bytes go over the
pipeline's own group. The receiver needs their sizes before it can post its end, so it normally waits
for the header first. Once an edge has carried the same sizes for a while, both ends take them for
granted and post at once. If that guess is wrong, filler keeps the posted receive matched, and the
real bytes follow on the side channel.
"""

import struct
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch
import torch.distributed as dist

from zero_ext.comm import Channel, wait_for_transfer
from zero_ext.pipe.plan.lowering import Exchange, Expect, Message, Transfer
from zero_ext.pipe.runtime.wire import MAX_HEADER_BYTES, Parcel

_PREFIX = struct.Struct("<ii")  # the number of buffers, and the length of the parcel's header
_DROPPED = _PREFIX.pack(-1, 0)
_HEADER_TAG, _SPILL_TAG = 1, 2
_LONGEST_PATIENCE = 1024

Sizes = tuple[int, ...]


@dataclass
class _History:
    """The sizes that an edge has carried. Both ends keep one, and update it alike."""

    sizes: Sizes = ()
    streak: int = 0
    patience: int = 2

    @property
    def guess(self) -> Sizes | None:
        return self.sizes if self.streak >= self.patience else None

    def record(self, sizes: Sizes) -> None:
        if sizes != self.sizes:
            if self.guess is not None:
                self.patience = min(4 * self.patience, _LONGEST_PATIENCE)
            self.sizes, self.streak = sizes, 0
        self.streak += 1


@dataclass
class _Pending:
    """One end of a transfer. It keeps the buffers alive until the transfer is over."""

    transfer: Transfer
    guess: Sizes | None
    buffers: list[torch.Tensor] = field(default_factory=list)
    works: list[tuple[Any, bool]] = field(default_factory=list)  # each with whether its tensors are on the host
    sizes: Sizes | None = None
    header: bytes = b""

    def wait(self) -> None:
        while self.works:  # a second wait() on a gloo transfer never returns
            wait_for_transfer(*self.works.pop(0))


_End = tuple[_Pending, bool, torch.Tensor]  # whose it is, whether it sends, and what


class Transport:
    """At most one transfer to each peer and one from it is open at a time, which bounds the buffers."""

    def __init__(self, ranks: list[int], group: Any, side: Channel, device: torch.device, overlap: bool) -> None:
        self._ranks, self._group, self._side, self._device, self._overlap = ranks, group, side, device, overlap
        self._histories: dict[tuple[bool, bool, int], _History] = defaultdict(_History)
        self._header_room: dict[int, tuple[bytearray, torch.Tensor]] = {}
        self._sending: dict[int, _Pending] = {}
        self._receiving: dict[int, _Pending] = {}
        self._arrived: dict[Message, Parcel | None] = {}
        self._training = True
        self._make_room: Callable[[Exception], None] | None = None

    def begin(self, training: bool, make_room: Callable[[Exception], None]) -> None:
        """``make_room`` is called when a buffer cannot be allocated. It fails the step and frees its tensors."""
        self._training, self._make_room = training, make_room

    def exchange(self, exchange: Exchange, take: Callable[[Message], Parcel | None]) -> None:
        """Post a batch. ``take`` gives each parcel to send, or None once the step has been dropped."""
        due = [transfer for transfer in exchange.receives if not self._is_posted(transfer)]
        if not (due or exchange.sends):
            return
        # Receives first: a send that spilled ends only when its peer finishes the receive.
        for transfer in due:
            self._finish_receive(transfer.sender)
        for transfer in exchange.sends:
            self._finish_send(transfer.receiver)

        receives = [self._open(transfer) for transfer in due]
        sends = [self._open(transfer) for transfer in exchange.sends]
        self._receiving.update((pending.transfer.sender, pending) for pending in receives)
        self._sending.update((pending.transfer.receiver, pending) for pending in sends)
        # Receives go first in a batch. Gloo tells the sender that one is ready, and on a slow link
        # that word would otherwise queue behind the bytes of our own send.
        headers = [(pending, False, self._room_for_header(pending)) for pending in receives]
        headers += [(pending, True, self._header_of(pending, take(pending.transfer.message))) for pending in sends]
        self._post_aside(headers, _HEADER_TAG)
        outgoing = [(pending, True, buffer) for pending in sends for buffer in self._payload_of(pending)]
        incoming = [(pending, False, buffer) for pending in receives for buffer in self._room_for_payload(pending)]
        self._post(incoming + outgoing, self._group)
        del outgoing, incoming
        if not self._overlap:
            self.finish()

    def expect(self, early: Expect) -> None:
        for transfer in early.receives:
            self._finish_receive(transfer.sender)  # its header may change the guess
        if all(self._guess(transfer) is not None for transfer in early.exchange.receives + early.exchange.sends):
            self.exchange(Exchange((), early.receives), lambda _: None)

    def collect(self, message: Message, sender: int) -> Parcel | None:
        """The parcel that was sent as ``message``, or None if its sender dropped the step."""
        if message not in self._arrived:
            self._finish_receive(sender)
        return self._arrived.pop(message)

    def finish(self) -> None:
        for sender in list(self._receiving):
            self._finish_receive(sender)
        for receiver in list(self._sending):
            self._finish_send(receiver)

    def discard_arrivals(self) -> None:
        self._arrived = dict.fromkeys(self._arrived)

    def end(self) -> None:
        self._make_room = None
        self._arrived.clear()

    def _history(self, transfer: Transfer) -> _History:
        return self._histories[self._training, transfer.message.is_gradient, transfer.message.stage]

    def _guess(self, transfer: Transfer) -> Sizes | None:
        # A spill needs gloo's tags, since it is received out of the plan's order.
        return self._history(transfer).guess if self._side.on_host else None

    def _open(self, transfer: Transfer) -> _Pending:
        return _Pending(transfer, self._guess(transfer))

    def _is_posted(self, receive: Transfer) -> bool:
        return receive.sender in self._receiving and self._receiving[receive.sender].transfer == receive

    def _header_of(self, pending: _Pending, parcel: Parcel | None) -> torch.Tensor:
        header = _DROPPED
        if parcel is not None:
            pending.buffers = parcel.buffers
            pending.sizes = sizes = tuple(buffer.numel() for buffer in parcel.buffers)
            self._history(pending.transfer).record(sizes)
            header = _PREFIX.pack(len(sizes), len(parcel.header)) + struct.pack(f"<{len(sizes)}q", *sizes)
            header += parcel.header
        if not self._side.on_host:  # only gloo accepts a message that is shorter than the posted receive
            header = header.ljust(_PREFIX.size + MAX_HEADER_BYTES)
        return torch.frombuffer(bytearray(header), dtype=torch.uint8).to(self._side.device)

    def _room_for_header(self, pending: _Pending) -> torch.Tensor:
        if (sender := pending.transfer.sender) not in self._header_room:
            room = bytearray(_PREFIX.size + MAX_HEADER_BYTES)
            self._header_room[sender] = room, torch.frombuffer(room, dtype=torch.uint8).to(self._side.device)
        return self._header_room[sender][1]

    def _room_for_payload(self, pending: _Pending) -> list[torch.Tensor]:
        if pending.guess is None:
            self._read_header(pending)
        pending.buffers = self._allocate((pending.sizes or ()) if pending.guess is None else pending.guess)
        return pending.buffers

    def _payload_of(self, pending: _Pending) -> list[torch.Tensor]:
        if pending.guess is None or pending.guess == pending.sizes:
            return pending.buffers
        spilled = [buffer.cpu() for buffer in pending.buffers]
        self._post_aside([(pending, True, buffer) for buffer in spilled], _SPILL_TAG)
        filler = self._allocate(pending.guess)
        pending.buffers = spilled + filler
        return filler

    def _read_header(self, pending: _Pending) -> None:
        pending.wait()
        room, tensor = self._header_room[pending.transfer.sender]
        if not self._side.on_host:
            torch.frombuffer(room, dtype=torch.uint8).copy_(tensor)
        count, length = _PREFIX.unpack_from(room)
        if count >= 0:
            pending.sizes = sizes = struct.unpack_from(f"<{count}q", room, _PREFIX.size)
            start = _PREFIX.size + 8 * count
            pending.header = bytes(room[start : start + length])
            self._history(pending.transfer).record(sizes)

    def _finish_receive(self, sender: int) -> None:
        if (pending := self._receiving.pop(sender, None)) is None:
            return
        if pending.guess is not None:
            self._read_header(pending)
            if pending.sizes not in (None, pending.guess):
                pending.buffers = []
                pending.buffers = self._allocate(pending.sizes or (), self._side.device)
                self._post_aside([(pending, False, buffer) for buffer in pending.buffers], _SPILL_TAG)
        pending.wait()
        dropped = pending.sizes is None
        self._arrived[pending.transfer.message] = None if dropped else Parcel(pending.header, pending.buffers)

    def _finish_send(self, receiver: int) -> None:
        if (pending := self._sending.pop(receiver, None)) is not None:
            pending.wait()

    def _allocate(self, sizes: Sizes, device: torch.device | None = None) -> list[torch.Tensor]:
        def allocate() -> list[torch.Tensor]:
            return [torch.empty(size, dtype=torch.uint8, device=device or self._device) for size in sizes]

        try:
            return allocate()
        except (RuntimeError, MemoryError) as error:
            assert self._make_room is not None
            self._make_room(error)
        return allocate()  # the peer has posted its end, so the transfer must still take place

    def _peer(self, pending: _Pending, sends: bool) -> int:
        return self._ranks[pending.transfer.receiver if sends else pending.transfer.sender]

    def _post_aside(self, ends: list[_End], tag: int) -> None:
        if not self._side.on_host:
            self._post(ends, self._side.group)
            return
        # Gloo needs no batch, and its side channel numbers the ranks as the job does.
        for pending, sends, tensor in ends:
            post = self._side.group.send if sends else self._side.group.recv
            pending.works.append((post([tensor], self._peer(pending, sends), tag), True))

    def _post(self, ends: list[_End], group: Any) -> None:
        if not ends:
            return
        works = dist.batch_isend_irecv(
            [
                dist.P2POp(dist.isend if sends else dist.irecv, tensor, self._peer(pending, sends), group)
                for pending, sends, tensor in ends
            ]
        )
        # Gloo gives a handle for each operation, NCCL one for the batch.
        for index, (pending, _, tensor) in enumerate(ends):
            pending.works += [(work, tensor.is_cpu) for work in ([works[index]] if len(works) == len(ends) else works)]
