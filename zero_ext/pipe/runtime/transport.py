"""Moves messages between the ranks of one pipeline, in the batches and the order that the plan gives.

A header goes over the side channel, so reading it never waits for a device. The bytes go over the
pipeline's process group. The receiver needs their sizes before it can post its end, so it normally waits
for the header first. Once an edge has carried the same sizes for a while, both ends take them for
granted and post at once. If that guess is wrong, filler keeps the posted receive matched, and the
real bytes follow the header on the side channel.
"""

from collections import defaultdict
from collections.abc import Callable, Hashable
from typing import Any

import torch
import torch.distributed as dist

from zero_ext import comm
from zero_ext.pipe.runtime import wire
from zero_ext.pipe.runtime.clock import Activity, Clock
from zero_ext.pipe.runtime.wire import PackedMessage
from zero_ext.plan.lowering import Exchange, Expect, Message, Transfer

_DROPPED = b""
_LONGEST_PATIENCE = 1024
_TIMERS = {True: ("pipe_send_output", "pipe_send_grad"), False: ("pipe_recv_input", "pipe_recv_grad")}

Sizes = tuple[int, ...]


class _History:
    """The sizes that an edge has carried. Both ends keep one, and update it alike."""

    def __init__(self) -> None:
        self.guess: Sizes | None = None
        self._sizes: Sizes = ()
        self._streak, self._patience = 0, 2

    def record(self, sizes: Sizes) -> None:
        if sizes != self._sizes:
            if self.guess is not None:
                self._patience = min(4 * self._patience, _LONGEST_PATIENCE)
            self._sizes, self._streak = sizes, 0
        self._streak += 1
        self.guess = sizes if self._streak >= self._patience else None


class _End:
    """One end of a transfer. It keeps the buffers alive until the transfer is over."""

    def __init__(self, transfer: Transfer, sends: bool, peer: int, history: _History) -> None:
        """``peer`` is a rank of the job."""
        self.transfer, self.sends, self.peer, self.history, self.guess = transfer, sends, peer, history, history.guess
        is_gradient, stage, micro_batch = transfer.message
        own_stage = transfer.message.source_stage if sends else stage
        self.place = own_stage, micro_batch, _TIMERS[sends][is_gradient]  # for the clock
        self.buffers: list[torch.Tensor] = []
        self.works: list[Any] = []
        self.sizes: Sizes | None = None  # None once the sender has dropped the step
        self.header = b""


class Transport:
    """At most one transfer to each peer and one from it is open at a time, which bounds the buffers."""

    def __init__(self, side: comm.Group, group: Any, device: torch.device, clock: Clock, overlap: bool) -> None:
        self._side, self._group, self._device, self._clock, self._overlap = side, group, device, clock, overlap
        self._histories: dict[Hashable, _History] = defaultdict(_History)
        self._sending: dict[int, _End] = {}
        self._receiving: dict[int, _End] = {}
        self._arrived: dict[Message, PackedMessage | None] = {}
        self._kind: Hashable = None
        self._make_room: Callable[[Exception], None] | None = None

    def begin(self, kind: Hashable, make_room: Callable[[Exception], None]) -> None:
        """Programs of one ``kind`` send similar sizes.

        ``make_room`` is called when a buffer cannot be allocated. It fails the step and frees its tensors.
        """
        self._kind, self._make_room = kind, make_room

    def exchange(self, exchange: Exchange, take: Callable[[Message], PackedMessage | None]) -> None:
        """Post a batch. ``take`` gives each message to send, or None once the step has been dropped."""
        sends, due = exchange
        due = tuple(transfer for transfer in due if not self._is_posted(transfer))
        for transfer in due:
            self._finish_receive(transfer.sender)
        for transfer in sends:
            self._finish_send(transfer.receiver)
        outgoing, incoming = [], []
        for transfer in sends:
            outgoing += self._send_header(transfer, take(transfer.message))
        for transfer in due:
            incoming += self._open_receive(transfer)
        if incoming or outgoing:
            # Receives go first in a batch. Gloo tells the sender that one is ready, and on a slow link
            # that word would otherwise queue behind the bytes of our own send.
            self._post(incoming + outgoing)
            del incoming, outgoing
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
        message, sender, receiver = transfer
        return self._histories[self._kind, message.is_gradient, message.stage, sender, receiver]

    def _is_posted(self, receive: Transfer) -> bool:
        return receive.sender in self._receiving and self._receiving[receive.sender].transfer == receive

    def _send_header(self, transfer: Transfer, message: PackedMessage | None) -> list[_End]:
        """Returns this end if it has buffers to post."""
        end = _End(transfer, True, self._side.ranks[transfer.receiver], self._history(transfer))
        self._clock.begin(Activity.TRANSFER, *end.place)
        self._side.send(_DROPPED if message is None else wire.head_of(message), end.peer)
        if message is not None:
            end.buffers, end.sizes = message.buffers, tuple(map(torch.Tensor.numel, message.buffers))
            end.history.record(end.sizes)
        if end.guess not in (None, end.sizes):
            while end.buffers:
                self._side.send(end.buffers.pop(0).cpu().numpy().tobytes(), end.peer)
            end.buffers = self._allocate(end.guess or ())
        if not end.buffers:
            return []
        self._sending[transfer.receiver] = end
        return [end]

    def _open_receive(self, transfer: Transfer) -> list[_End]:
        """Returns this end if it has buffers to post."""
        end = _End(transfer, False, self._side.ranks[transfer.sender], self._history(transfer))
        self._receiving[transfer.sender] = end
        if end.guess is None:
            self._read_header(end)
        if not (sizes := end.sizes if end.guess is None else end.guess):
            return []
        end.buffers = self._allocate(sizes)
        return [end]

    def _read_header(self, end: _End) -> None:
        self._clock.begin(Activity.WAIT, *end.place)
        head = self._side.recv(end.peer)
        self._clock.begin(Activity.TRANSFER, *end.place)
        if head != _DROPPED:
            end.sizes, end.header = wire.read_head(head)
            end.history.record(end.sizes)

    def _finish_receive(self, sender: int) -> None:
        if (end := self._receiving.pop(sender, None)) is None:
            return
        if end.guess is not None:
            self._read_header(end)
        if end.works:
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
        self._clock.begin(activity, *end.place)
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
        works = dist.batch_isend_irecv(
            [
                dist.P2POp(dist.isend if end.sends else dist.irecv, buffer, end.peer, self._group)
                for end, buffer in parts
            ]
        )
        # Gloo gives a handle for each operation, NCCL one for the batch.
        for index, (end, _) in enumerate(parts):
            end.works += [works[index]] if len(works) == len(parts) else works
