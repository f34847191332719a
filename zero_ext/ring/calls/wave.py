"""The schedule and the transfers of a wave. All sizes are known before it starts, so no rank waits for a header.

Caller c enters its k-th chunk at tick k + c. A transfer is posted by both ends at the start of the same tick, and
every rank goes through the ticks in order, so none can wait in a circle.
"""

import math
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterator, Sequence

import torch
import torch.distributed as dist

from zero_ext import comm
from zero_ext.pipe.runtime.clock import Activity
from zero_ext.ring.calls.messages import Spec, dtype_named
from zero_ext.ring.clock import StepClock
from zero_ext.ring.grid import Grid
from zero_ext.ring.layers import Layer

_ALIGNMENT = 16  # bytes

Job = tuple[int, int]  # a caller, and a position in its chain


class Parcel:
    """The shape of a tensor that travels."""

    __slots__ = ("dtype", "nbytes", "room", "shape")

    def __init__(self, spec: Spec) -> None:
        self.shape = spec[0]
        self.dtype = dtype_named(spec[1])
        self.nbytes = math.prod(self.shape) * self.dtype.itemsize
        self.room = -(-self.nbytes // _ALIGNMENT) * _ALIGNMENT


class Tick:
    __slots__ = ("jobs", "transfers")

    def __init__(self) -> None:
        self.jobs: list[Job] = []
        # By whether this rank sends, and the other end. Receives sort first, since gloo announces each to its sender.
        self.transfers: dict[tuple[bool, int], list[tuple[Hashable, Parcel]]] = {}


class Wave:
    """``table`` has the tensors that lie on this rank, by key. A send takes its tensor out, unless it is ``shared``."""

    def __init__(self, courier: "Courier", stage: int) -> None:
        self._courier = courier
        self._stage = stage
        self._ticks: dict[int, Tick] = defaultdict(Tick)
        self.table: dict[Hashable, torch.Tensor] = {}
        self.shared: set[Hashable] = set()
        self.has_failed = False  # the transfers still take place, with nothing in them

    def move(self, tick: int, source: int, target: int, key: Hashable, parcel: Parcel) -> None:
        """Every rank must plan all moves, in the same order."""
        if source != target and self._stage in (source, target):
            end = (True, target) if source == self._stage else (False, source)
            self._ticks[tick].transfers.setdefault(end, []).append((key, parcel))

    def route(self, caller: int, layers: Sequence[Layer], hidden: Parcel, source: int | None) -> list[int]:
        """Plans a batch's jobs, and the way of its hidden state from ``source``, which a gradient lacks.

        Returns each job's tick.
        """
        stage = self._stage
        ticks: list[int] = []
        sign = -1 if source is None else 1
        for position, layer in enumerate(layers):
            tick = sign * layer.chunk + caller
            ticks += (tick,)
            if source is not None and source != layer.owner and stage in (source, layer.owner):
                self.move(tick, source, layer.owner, (caller, position), hidden)
            if layer.owner == stage:
                self._ticks[tick].jobs += ((caller, position),)
            source = layer.owner
        return ticks

    def jobs(self, on_error: Callable[[Exception], None]) -> Iterator[Job]:
        """This rank's, each when its tensors have arrived."""
        for number in sorted(self._ticks):
            tick = self._ticks.pop(number)
            if tick.transfers:
                self._courier.exchange(self, tick, on_error)
            yield from tick.jobs


class Courier:
    """Everything passes through one buffer. NCCL keeps what it is given for as long as the host runs ahead."""

    def __init__(self, grid: Grid, clock: StepClock) -> None:
        self._grid = grid
        self._clock = clock
        self._on_host = grid.device.type == "cpu"
        self.buffer = self._new_buffer(0)

    def release(self) -> None:
        self.buffer = self._new_buffer(0)

    def exchange(self, wave: Wave, tick: Tick, on_error: Callable[[Exception], None]) -> None:
        activity = self._clock.activity
        self._clock.begin(Activity.TRANSFER)
        size = sum([parcel.room for parcels in tick.transfers.values() for _, parcel in parcels])
        if size > self.buffer.shape[0]:
            self._grow(size, on_error)
        ring, start = self._grid.ring, 0
        operations: list[dist.P2POp] = []
        arrivals: list[tuple[Hashable, torch.Tensor]] = []
        for (sends, peer), parcels in sorted(tick.transfers.items()):
            first = start
            for key, parcel in parcels:
                place = self.buffer[start : start + parcel.nbytes].view(parcel.dtype).view(parcel.shape)
                start += parcel.room
                if not sends:
                    arrivals += ((key, place),)
                elif not wave.has_failed:
                    place.data.copy_(wave.table[key] if key in wave.shared else wave.table.pop(key))
            if start > first:
                post = dist.isend if sends else dist.irecv
                operations += (dist.P2POp(post, self.buffer[first:start], ring.ranks[peer], ring.group),)
                self._grid.bytes_sent += (start - first) * sends
        if operations:
            self._wait(dist.batch_isend_irecv(operations))
        try:
            for key, place in () if wave.has_failed else arrivals:
                wave.table[key] = place.clone()
        except RuntimeError as error:
            on_error(error)
        self._clock.begin(activity)

    def _wait(self, works: list[dist.Work]) -> None:
        """Under NCCL it only orders the streams."""
        with comm.slow_wait("a transfer of the ring", self._grid.ring.ranks):
            for work in works:
                comm.wait_for_transfer(work, self._on_host)

    def _grow(self, size: int, on_error: Callable[[Exception], None]) -> None:
        self.release()
        try:
            self.buffer = self._new_buffer(size)
        except (RuntimeError, MemoryError) as error:
            on_error(error)  # which frees the wave's tensors. The other end is posted, so the transfer must take place.
            self.buffer = self._new_buffer(size)

    @torch.inference_mode(False)
    def _new_buffer(self, size: int) -> torch.Tensor:
        return torch.empty(size, dtype=torch.uint8, device=self._grid.device)
