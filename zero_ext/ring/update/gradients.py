"""Collects each flat's gradient where it arises, and moves it to the ranks that update the flat.

A gradient is *pending* while it is whole on the rank that computed it, and *settled* once it is part of a holder's sum.
As under ZeRO, one pass's gradients are summed over the ranks before they join the earlier passes'. In 16 bits, a single
running sum would lose much more to rounding.
"""

import functools
import itertools
import weakref
from collections.abc import Callable
from typing import NamedTuple

import torch
import torch.distributed as dist

from zero_ext import comm
from zero_ext.ring.weights.flat import Flat, Unit
from zero_ext.ring.weights.lanes import Lane, Transfer, host_tensor, on_lane
from zero_ext.ring.weights.store import Store


class Precision(NamedTuple):
    accumulation: torch.dtype | None  # by default the weights' own
    communication: torch.dtype | None


class _Move(NamedTuple):
    transfer: Transfer
    gradient: torch.Tensor
    is_share: bool  # it has been summed over the replicas
    staged: torch.Tensor | None  # where the share arrives on the host, to be added there


class Gradients:
    """``on_gradient`` is called as each arrives, and returns the factor for it.

    With ``settles_early``, as from ZeRO-2 on, no rank keeps a whole gradient of a layer beyond its backward pass.
    """

    def __init__(self, store: Store, precision: Precision, settles_early: bool) -> None:
        self._store = store
        self._grid = store.grid
        self._world = comm.world("summing the ring's gradients")
        self._precision = precision
        self._settles_early = settles_early
        self.on_gradient: Callable[[], float] = lambda: 1.0
        self._pending: dict[Flat, torch.Tensor] = {}
        self._carried: dict[Flat, torch.Tensor] = {}  # of earlier passes, where replicas meet only at the step
        self._sums: dict[Flat, torch.Tensor] = {}
        self._host_sums: dict[Flat, torch.Tensor] = {}  # they keep their pinned memory from step to step
        self._staging: dict[torch.dtype, torch.Tensor] = {}
        self._fresh: set[Unit] = set()
        self._moves: dict[Flat, _Move] = {}
        self.is_on_host = False
        self.weights_move = False  # then the links are quick, and the outer gradients need not wait for the step
        self.is_settled = True  # the same on all ranks: no backward pass has begun since ``settle_all``
        self._unit_of = {flat: unit for unit in store.units for flat in unit.flats}
        self._trainable = [slot for slot in store.slots() if slot.tensor.requires_grad]
        self._hooks = [
            slot.tensor.register_post_accumulate_grad_hook(functools.partial(_take_weakly, weakref.ref(self), number))
            for number, slot in enumerate(self._trainable)
        ]

    def tensors(self) -> list[torch.Tensor]:
        moving = [move.gradient for move in self._moves.values()]
        return [*self._pending.values(), *self._carried.values(), *self._sums.values(), *moving]

    def dtype_of(self, flat: Flat) -> torch.dtype:
        wider = self._precision.accumulation
        return flat.dtype if wider is None or wider.itemsize < flat.dtype.itemsize else wider

    def keep_on_host(self, is_on_host: bool) -> None:
        """All ranks must agree, since gradients then settle after each backward pass."""
        self.finish()
        self.is_on_host = is_on_host
        self._host_sums.clear()
        self._staging.clear()
        flats = [flat for flat in self._store.flats if flat.is_trained and flat.is_held and is_on_host]
        for flat in flats:
            size = flat.share.stop - flat.share.start
            self._host_sums[flat] = host_tensor(size, self.dtype_of(flat), self._grid.device)
        for dtype in {total.dtype for total in self._host_sums.values()}:
            size = max(len(total) for total in self._host_sums.values() if total.dtype == dtype)
            self._staging[dtype] = host_tensor(size, dtype, self._grid.device)
        for flat, total in self._sums.items():
            self._sums[flat] = self._host_sums[flat].copy_(total) if is_on_host else total.to(self._grid.device)

    def take(self, number: int) -> None:
        slot = self._trainable[number]
        flat, gradient = slot.flat, slot.tensor.grad
        slot.tensor.grad = None
        factor = self.on_gradient()
        if gradient is None or not flat.is_trained:  # the optimizer does not have it
            return
        if flat in self._moves:
            self.finish()
        self._fresh.add(self._unit_of[flat])
        self.is_settled = False
        if gradient.is_sparse or gradient.device != flat.device:
            gradient = gradient.to_dense().to(flat.device)
        if flat not in self._pending and slot.size == flat.size and gradient.dtype == self.dtype_of(flat):
            self._pending[flat] = gradient.detach().contiguous().view(-1).mul_(factor)
        else:
            pending = self._pending[flat] if flat in self._pending else self._pending_of(flat)
            pending[slot.start : slot.start + slot.size].view(slot.shape).add_(gradient, alpha=factor)

    def ready(self) -> tuple[tuple[int, bool], ...]:
        """The units that should settle now, each with whether its gradient lies on another rank than its holders."""
        if not self._fresh:
            return ()
        astray = {unit for unit in self._fresh if unit.owner not in (None, self._grid.stage)}
        due = astray.union(filter(self._is_due, self._fresh))
        if self.weights_move and self._settles_early:
            due.update(unit for unit in self._fresh if unit.owner is None)
        return tuple(sorted((unit.number, unit in astray) for unit in due))

    def settle(self, unit: Unit, over_ring: bool, is_final: bool = False) -> None:
        """Collective over the job if ``over_ring``, and else over the unit's holders. It goes on in the background."""
        self._fresh.discard(unit)
        over_replicas = is_final or self._is_due(unit)
        flats = [flat for flat in unit.flats if flat.is_trained and (over_ring or (flat.is_held and over_replicas))]
        if flats:
            self.finish()
        for flat in flats:
            if over_ring or flat.team.size > 1 or flat in self._pending:
                self._start(flat, unit.owner if over_ring else None, over_replicas)
        for flat in () if over_ring or over_replicas else unit.flats:
            if flat in self._pending:
                self._carry(flat, self._pending.pop(flat))

    def settle_all(self) -> None:
        """Collective over the job, after a vote has settled all that was ``ready``."""
        waiting = [unit for unit in self._store.units if not (self.is_settled or self._is_due(unit))]
        is_owed = self._world.max(*map(self._is_owed, waiting)) if waiting else ()
        for unit in itertools.compress(waiting, is_owed):
            self.settle(unit, over_ring=False, is_final=True)
        self.finish()
        self.is_settled = True

    def finish(self) -> None:
        while self._moves:
            flat, (transfer, gradient, is_share, staged) = self._moves.popitem()
            transfer.wait()
            if not flat.is_held:
                continue
            if not is_share:
                self._carry(flat, gradient)
            elif self.is_on_host:
                transfer.synchronize()
                self._sums[flat] = self._host_sums[flat] if staged is None else self._host_sums[flat].add_(staged)
            elif flat in self._sums:
                self._sums[flat].add_(gradient[flat.share])
            else:
                self._sums[flat] = gradient[flat.share].to(self.dtype_of(flat), copy=flat.team.size > 1)

    def sum_of(self, flat: Flat, creates: bool = False) -> torch.Tensor | None:
        """This rank's share of what has settled. None stands for zeros."""
        if flat not in self._sums and creates and self.is_on_host:
            self._sums[flat] = self._host_sums[flat].zero_()
        elif flat not in self._sums and creates:
            size = flat.share.stop - flat.share.start
            self._sums[flat] = torch.zeros(size, dtype=self.dtype_of(flat), device=flat.device)
        return self._sums.get(flat)

    def release(self, flat: Flat) -> None:
        self._sums.pop(flat, None)

    def drop(self) -> None:
        self.finish()
        self._pending.clear()
        self._carried.clear()
        self._sums.clear()
        self._fresh.clear()

    def close(self) -> None:
        while self._hooks:
            self._hooks.pop().remove()
        self.drop()
        self._host_sums.clear()
        self._staging.clear()

    def _is_due(self, unit: Unit) -> bool:
        """Whether it settles after each backward pass. The outer weights are whole anyway, and wait for the step."""
        is_early = self._settles_early or self._grid.replicas == 1
        return self.is_on_host or (is_early and unit.owner is not None)

    def _is_owed(self, unit: Unit) -> bool:
        moving = {flat for flat, move in self._moves.items() if not move.is_share}
        return any(flat in self._pending or flat in self._carried or flat in moving for flat in unit.flats)

    def _carry(self, flat: Flat, gradient: torch.Tensor) -> None:
        earlier = self._carried.get(flat)
        self._carried[flat] = gradient.to(self.dtype_of(flat)) if earlier is None else earlier.add_(gradient)

    def _pending_of(self, flat: Flat) -> torch.Tensor:
        if flat not in self._pending:
            self._pending[flat] = torch.zeros(flat.size, dtype=self.dtype_of(flat), device=flat.device)
        return self._pending[flat]

    def _start(self, flat: Flat, owner: int | None, over_replicas: bool) -> None:
        """Only a share crosses the ring, where there is one."""
        grid = self._grid
        if over_replicas and flat in self._carried:
            if flat in self._pending:
                self._carry(flat, self._pending[flat])
            self._pending[flat] = self._carried.pop(flat)
        gradient = self._pending_of(flat)
        del self._pending[flat]
        if owner is not None or flat.team.size > 1:
            gradient = gradient.to(self._precision.communication or gradient.dtype)
        if any(move.staged is not None for move in self._moves.values()):
            self.finish()
        part = gradient[flat.share] if over_replicas else gradient
        staged = None
        with on_lane(Lane.GRADIENTS, grid.device) as transfer:
            if over_replicas and flat.team.size > 1:
                flat.reduce_scatter(gradient, transfer)
                grid.count(gradient.nbytes, flat.team)
            if owner is not None and len(part):
                transfer.order()
                transfer.works.append(dist.reduce(part, grid.ring.ranks[owner], group=grid.ring.group, async_op=True))
                grid.count(part.nbytes, grid.ring)
            if self.is_on_host and flat.is_held:
                transfer.order()
                target = self._host_sums[flat]
                if flat in self._sums:
                    target = staged = self._staging[target.dtype][: len(target)]
                target.copy_(part, non_blocking=True)
        self._moves[flat] = _Move(transfer, gradient, over_replicas, staged)


def _take_weakly(reference: Callable[[], Gradients | None], number: int, _: torch.Tensor) -> None:
    """The collector cannot see a reference from one of torch's hooks."""
    if (gradients := reference()) is not None:
        gradients.take(number)
