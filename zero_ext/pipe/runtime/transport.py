"""Moves messages between the ranks of one pipeline, in the batches and the order that the plan gives.

A header goes over the side channel, so reading it never waits for a device. The bytes go over the
pipeline's process group. The receiver needs their sizes before it can post its end, so it normally waits
for the header first. Once an edge has carried the same sizes for a while, both ends take them for
granted and post at once. If that guess is wrong, filler keeps the posted receive matched, and the
real bytes follow the header on the side channel.
"""

from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch
import torch.distributed as dist

from zero_ext import comm
from zero_ext.pipe.plan.lowering import Exchange, Expect, Message, Transfer
from zero_ext.pipe.runtime import wire
from zero_ext.pipe.runtime.clock import Activity, Clock
from zero_ext.pipe.runtime.wire import PackedMessage

_DROPPED = b""
_LONGEST_PATIENCE = 1024
_TIMERS = {True: ("pipe_send_output", "pipe_send_grad"), False: ("pipe_recv_input", "pipe_recv_grad")}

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
class _End:
    """One end of a transfer. It keeps the buffers alive until the transfer is over."""

    transfer: Transfer
    sends: bool
    peer: int  # its rank in the job
    history: _History
    guess: Sizes | None
    buffers: list[torch.Tensor] = field(default_factory=list)
    works: list[Any] = field(default_factory=list)
    sizes: Sizes | None = None  # None once the sender has dropped the step
    header: bytes = b""


class Transport:
    """At most one transfer to each peer and one from it is open at a time, which bounds the buffers."""

    def __init__(self, side: comm.Group, group: Any, device: torch.device, clock: Clock, overlap: bool) -> None:
        self._side, self._group, self._device, self._clock, self._overlap = side, group, device, clock, overlap
        self._histories: dict[tuple[bool, bool, int], _History] = defaultdict(_History)
        self._sending: dict[int, _End] = {}
        self._receiving: dict[int, _End] = {}
        self._arrived: dict[Message, PackedMessage | None] = {}
        self._training = True
        self._make_room: Callable[[Exception], None] | None = None

    def begin(self, training: bool, make_room: Callable[[Exception], None]) -> None:
        """``make_room`` is called when a buffer cannot be allocated. It fails the step and frees its tensors."""
        self._training, self._make_room = training, make_room

    def exchange(self, exchange: Exchange, take: Callable[[Message], PackedMessage | None]) -> None:
        """Post a batch. ``take`` gives each message to send, or None once the step has been dropped."""
        due = [transfer for transfer in exchange.receives if not self._is_posted(transfer)]
        for transfer in due:
            self._finish_receive(transfer.sender)
        for transfer in exchange.sends:
            self._finish_send(transfer.receiver)
        sends = [self._send_header(transfer, take(transfer.message)) for transfer in exchange.sends]
        # Receives go first in a batch. Gloo tells the sender that one is ready, and on a slow link
        # that word would otherwise queue behind the bytes of our own send.
        self._post([self._open_receive(transfer) for transfer in due] + sends)
        del sends
        if not self._overlap:
            self.finish()

    def expect(self, early: Expect) -> None:
        for transfer in early.receives:
            self._finish_receive(transfer.sender)  # its header may change the guess
        batch = early.exchange.receives + early.exchange.sends
        if all(self._history(transfer).guess is not None for transfer in batch):
            self.exchange(Exchange((), early.receives), lambda _: None)

    def collect(self, message: Message, sender: int) -> PackedMessage | None:
        """What was sent as ``message``, or None if its sender dropped the step."""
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

    def _is_posted(self, receive: Transfer) -> bool:
        return receive.sender in self._receiving and self._receiving[receive.sender].transfer == receive

    def _open(self, transfer: Transfer, sends: bool) -> _End:
        history, peer = self._history(transfer), self._side.ranks[transfer.receiver if sends else transfer.sender]
        return _End(transfer, sends, peer, history, history.guess)

    def _spend(self, activity: Activity, end: _End) -> None:
        is_gradient, stage, micro_batch = end.transfer.message
        own_stage = stage + (1 if is_gradient else -1) if end.sends else stage
        self._clock.begin(activity, own_stage, micro_batch, _TIMERS[end.sends][is_gradient])

    def _send_header(self, transfer: Transfer, message: PackedMessage | None) -> _End:
        end = self._sending[transfer.receiver] = self._open(transfer, sends=True)
        self._spend(Activity.TRANSFER, end)
        self._side.send(_DROPPED if message is None else wire.head_of(message), end.peer)
        if message is not None:
            end.buffers, end.sizes = message.buffers, tuple(buffer.numel() for buffer in message.buffers)
            end.history.record(end.sizes)
        if end.guess not in (None, end.sizes):
            while end.buffers:
                self._side.send(end.buffers.pop(0).cpu().numpy().tobytes(), end.peer)
            end.buffers = self._allocate(end.guess or ())
        return end

    def _open_receive(self, transfer: Transfer) -> _End:
        end = self._receiving[transfer.sender] = self._open(transfer, sends=False)
        if end.guess is None:
            self._read_header(end)
        end.buffers = self._allocate((end.sizes or ()) if end.guess is None else end.guess)
        return end

    def _read_header(self, end: _End) -> None:
        self._spend(Activity.WAIT, end)
        head = self._side.recv(end.peer)
        self._spend(Activity.TRANSFER, end)
        if head != _DROPPED:
            end.sizes, end.header = wire.read_head(head)
            end.history.record(end.sizes)

    def _finish_receive(self, sender: int) -> None:
        if (end := self._receiving.pop(sender, None)) is None:
            return
        if end.guess is not None:
            self._read_header(end)
        self._wait(end, Activity.TRANSFER)
        if end.sizes is not None and end.guess not in (None, end.sizes):
            end.buffers = []
            end.buffers = self._allocate(end.sizes)
            for buffer in end.buffers:
                buffer.copy_(torch.frombuffer(bytearray(self._side.recv(end.peer)), dtype=torch.uint8))
        self._arrived[end.transfer.message] = None if end.sizes is None else PackedMessage(end.header, end.buffers)

    def _finish_send(self, receiver: int) -> None:
        if (end := self._sending.pop(receiver, None)) is not None:
            self._wait(end, Activity.WAIT)  # mostly for the receiver to post its end

    def _wait(self, end: _End, activity: Activity) -> None:
        if end.works:
            self._spend(activity, end)
            with comm.slow_wait("a pipeline transfer", (end.peer,)):
                while end.works:  # a second wait() on a gloo transfer never returns
                    comm.wait_for_transfer(end.works.pop(0), self._device.type == "cpu")

    def _allocate(self, sizes: Sizes) -> list[torch.Tensor]:
        def allocate() -> list[torch.Tensor]:
            return [torch.empty(size, dtype=torch.uint8, device=self._device) for size in sizes]

        try:
            return allocate()
        except (RuntimeError, MemoryError) as error:
            assert self._make_room is not None
            self._make_room(error)
        return allocate()  # the peer has posted its end, so the transfer must still take place

    def _post(self, ends: list[_End]) -> None:
        parts = [(end, buffer) for end in ends for buffer in end.buffers]
        if not parts:
            return
        works = dist.batch_isend_irecv(
            [
                dist.P2POp(dist.isend if end.sends else dist.irecv, buffer, end.peer, self._group)
                for end, buffer in parts
            ]
        )
        # Gloo gives a handle for each operation, NCCL one for the batch.
        for index, (end, _) in enumerate(parts):
            end.works += [works[index]] if len(works) == len(parts) else works
