"""Keeps ``memory_budget`` for all rings of a process, where nobody knows in advance which calls the script will make.

A *pass* lasts from a call of a model until no backward pass is outstanding. A pass unlike any before is metered with
every layer recomputed, in tiles, and with its input in host memory. In the others, a rank uses the room that was
left: first for layers that would come from the host, then as ``budget.policy`` says. Each rank decides alone.
"""

import math
import weakref
from collections import Counter, deque
from typing import Any, Protocol

from zero_ext.budget import policy
from zero_ext.budget.allocator import AllocatorPeak
from zero_ext.budget.meter import ByteMeter
from zero_ext.budget.policy import Need
from zero_ext.budget.recompute import Segment
from zero_ext.budget.tiling import PEAK_OVER_SAVED

_STRETCH = 1.1  # a pass that is this much larger than a metered one is metered itself
_REMEMBERED_PASSES = 128
_UNKNOWN = Need(math.inf, 0, 0)

Demand = Counter[Any]  # the figures of a pass's calls. Its memory does not fall when one of them grows.
Meter = ByteMeter | AllocatorPeak


class Account(Protocol):
    """One ring's part."""

    usable: float

    @property
    def is_training(self) -> bool: ...

    def held(self) -> int:
        """Between passes, without the layers that are only brought."""

    def keep_layers(self, room: float) -> float:
        """Returns what they take."""

    def before_metering(self) -> None: ...

    def unmetered(self) -> int:
        """What a meter that watches operations has missed."""

    def new_meter(self) -> Meter: ...


class Pass:
    """Bytes above ``start`` are counted as if every layer were recomputed."""

    def __init__(self, start: int) -> None:
        self.start = start
        self.demand = Demand()
        self.calls = 0
        self.rise = 0.0  # as foreseen, up to the call from which it is metered
        self.is_tiled = True
        self.is_offloaded = True
        self.spared_by_tiles = 0.0
        self.offloaded = 0.0
        self.meter: Meter | None = None
        self.waiting: weakref.WeakSet[Any] = weakref.WeakSet()  # the calls whose backward pass can still come
        self.unfinished = 0  # also those that have failed, or whose graphs the script has let go


class Ledger:
    """One for the process, since a policy and its reference model share the device."""

    def __init__(self) -> None:
        self.accounts: weakref.WeakSet[Account] = weakref.WeakSet()
        self.current: Pass | None = None
        self.worst = 0.0  # the highest metered peak that no vote has heard of yet
        self.room = 0.0  # for activations that are kept
        self.reserved = 0.0  # for other ranks' layers
        self._kept: deque[tuple[weakref.ref[Segment], int]] = deque()
        self._needs: deque[tuple[Demand, Need]] = deque(maxlen=_REMEMBERED_PASSES)

    def held(self) -> int:
        return sum(account.held() for account in self.accounts)

    def begin_call(self, figures: Demand, account: Account) -> Pass:
        current = self.current = self.current or Pass(self.held())
        current.demand.update({(current.calls, key): figure for key, figure in figures.items()})
        current.calls += 1
        if current.meter is not None:
            return current
        need = min(filter(None, (_bound(current.demand, *known) for known in self._needs)), default=_UNKNOWN)
        room = account.usable - current.start
        for each in self.accounts:
            room -= each.keep_layers(room - need.rise)
        choice = policy.choose(need, room)
        current.is_offloaded = choice.is_offloaded
        current.is_tiled = choice.is_tiled
        self.set_room(room - choice.rise)
        if self.room >= 0:
            current.rise = choice.rise
            return current
        for each in self.accounts:
            each.before_metering()
        current.meter = account.new_meter()
        return current

    def end_pass_if_over(self) -> None:
        if self.current is not None and not self.current.waiting:
            self.end_pass()

    def end_pass(self) -> None:
        ended, self.current = self.current, None
        self.reserved = 0
        if ended is None or ended.meter is None:
            return
        peak = ended.meter.peak
        if isinstance(ended.meter, ByteMeter):
            ended.meter.stop()
            peak += sum(account.unmetered() for account in self.accounts)
        self.worst = max(self.worst, ended.start + peak)  # what was only foreseen is no ground to refuse
        if not ended.unfinished:
            need = Need(ended.rise + peak, ended.offloaded, ended.spared_by_tiles * PEAK_OVER_SAVED)
            self._needs.append((ended.demand, need))

    def forget(self) -> None:
        """When what was metered no longer holds."""
        self._needs.clear()

    def keep(self, segment: Segment, size: int) -> None:
        self._kept.append((weakref.ref(segment), size))
        self.set_room(self.room)

    def set_room(self, room: float) -> None:
        """The last layers stay, since the backward pass frees them before it recomputes any."""
        self.room = room
        self._kept = deque(entry for entry in self._kept if entry[0]() is not None)
        excess = sum(size for _, size in self._kept) + self.reserved - room
        while self._kept and excess > 0:
            reference, size = self._kept.popleft()
            excess -= size
            if (segment := reference()) is not None:
                segment.forget_saved()


def _bound(demand: Demand, metered: Demand, need: Need) -> Need | None:
    """Memory grows at most with the square of a size."""
    growth = max(figure / metered[key] if metered[key] else math.inf for key, figure in demand.items() if figure)
    return Need(*(figure * max(growth, 1) ** 2 for figure in need)) if growth <= _STRETCH else None


ledger = Ledger()
