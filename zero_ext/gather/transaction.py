"""One block, from entry to exit.

A parameter's outermost writing block commits it. A block nested in that one is a savepoint: its
writes wait for the outer commit, and its failure puts back the snapshot that it took on entry.
"""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import Any

import torch
import torch.distributed as dist

from zero_ext import holdings
from zero_ext.config import GatherSettings
from zero_ext.gather import buckets, commit, holds, open_blocks, reports
from zero_ext.gather.holds import Hold
from zero_ext.gather.parties import Parties
from zero_ext.gather.reports import GatherError
from zero_ext.gather.shard_group import READ_ONLY, Move, Note
from zero_ext.gather.tripwire import Pause, Tripwire, checksum
from zero_ext.zero3 import params as zero3
from zero_ext.zero3.params import Sharded

_UNDECLARED = (
    "changed a parameter in a block that has no modifier_rank, and the change was discarded. "
    'Give modifier_rank to keep it, or undeclared_writes="ignore" if it is meant to be temporary.'
)
_UNSHARDED = (
    "a tensor that ZeRO-3 does not shard was listed in a writing gather and changed differently on different ranks. "
    "Only sharded parameters are sent from modifier_rank: broadcast that tensor yourself."
)


class Transaction:
    def __init__(
        self,
        params: Sequence[Sharded],
        unsharded: Sequence[torch.Tensor],
        modifier_rank: Any,
        settings: GatherSettings,
        series: int = 0,
    ) -> None:
        """``params`` are sorted by id. Ranks must also agree on ``series``, which identifies a stream."""
        self.site = reports.call_site()
        self.writes = modifier_rank is not None
        self.holds: list[Hold] = []
        self.gathered_bytes = sum(param.ds_numel * param.ds_tensor.itemsize for param in params)
        self.settings = settings
        self.parties = Parties(params, modifier_rank, series)
        self._params = params
        self._unsharded = unsharded if self.writes else ()
        self._unsharded_sum = 0
        self._scratch = buckets.scratch_bytes(self.gathered_bytes, settings.bucket_size)
        self._policy = settings.undeclared_writes
        if self._policy == "warn" and zero3.wants_sanity_checks(params[0]):
            self._policy = "error"
        self._together = True  # False for a nested block that only the modifier enters
        self._snapshots: dict[Hold, torch.Tensor] = {}
        self._savepoints: set[Hold] = set()  # those that an outer writing block will commit
        self.tripwire: Tripwire | None = None
        self._pause: Pause | None = None

    @torch.no_grad()
    def begin(self) -> None:
        open_blocks.add(self)
        try:
            self._enter()
        except BaseException as error:
            self._abandon(error)
            raise

    @torch.no_grad()
    def end(self, error: BaseException | None, last: bool = True) -> None:
        """``error`` is what the body raised, which the caller passes on. ``last``: no batch of the stream follows."""
        if error is not None:
            self._abandon(error)
            return
        try:
            writers, unsharded_differ = self._vote(last)
            if self.writes:
                self._commit()
        except BaseException as failure:
            self._abandon(failure)
            raise
        self._release(undo=() if self.writes else self._snapshots.keys() - self._savepoints)
        if unsharded_differ:
            reports.warn_once(self.site, _UNSHARDED)
        if writers and self._policy == "error":
            raise GatherError(f"{writers[0]} {_UNDECLARED}")
        if writers:
            reports.warn_once(self.site, f"{writers[0]} {_UNDECLARED}")

    def _enter(self) -> None:
        shared = [hold for hold in map(holds.held, self._params) if hold is not None]
        outer_writers = {hold: writer for hold in shared if (writer := _innermost_writer(hold))}
        rooms = self._agree(shared, outer_writers)
        for group, params in self.parties.members:
            fresh = []
            for param in params:
                if (hold := holds.held(param)) is None:
                    fresh.append(hold := Hold(param))
                    hold.borrow()
                hold.blocks.append(self)
                self.holds.append(hold)
            holds.load(fresh, group, self.settings.bucket_size, rooms)
        if shared:
            self._nest(shared, outer_writers)
        if self.writes:
            self._unsharded_sum = _sum_of_checksums(self._unsharded)
        elif self._policy != "ignore":
            self.tripwire = Tripwire([hold for hold in self.holds if hold not in self._savepoints], self._scratch)

    def _agree(self, shared: list[Hold], outer_writers: dict[Hold, "Transaction"]) -> dict[int, torch.Tensor]:
        """Returns the memory that was reserved. No parameter has changed hands if this raises."""
        parties, rooms = self.parties, {}
        must_ask = self.settings.check_ranks or bool(outer_writers)
        try:
            problem = parties.problem or _absorb_replacements(shared)
            for group, params in () if problem else parties.members:
                rooms.update(holds.reserve([param for param in params if holds.held(param) is None], group))
        except Exception as error:
            rooms.clear()
            if must_ask:
                parties.refuse(_described(error))
            raise
        will_vote = self.writes or (self._policy == "error" and self.settings.check_ranks)
        if must_ask:
            may_go_alone = len(outer_writers) == len(self._params) and parties.led_by_this_rank()
            move = Move.ENTER_ALONE_IF_NEED_BE if may_go_alone else Move.ENTER
            try:
                self._together = parties.enter(Note(move, will_vote=will_vote, problem=problem))
            except BaseException:
                rooms.clear()  # the traceback keeps this frame
                raise
        elif problem:
            raise GatherError(problem)
        if will_vote and self._together:
            parties.owe_votes()
        return rooms

    def _nest(self, shared: list[Hold], outer_writers: dict[Hold, "Transaction"]) -> None:
        self._savepoints = set(outer_writers)
        if self.writes:
            self._pause = Pause(shared)
        if self._together:
            # Every rank must start from the same values: those that an outer modifier has written so far.
            by_source = defaultdict(list)
            for hold in shared:
                by_source[outer_writers.get(hold, self).parties.modifier].append(hold)
            for source, members in by_source.items():
                if source != READ_ONLY:
                    self.parties.broadcast(members, source, self._scratch)
        spill = sum(hold.flat.nbytes for hold in shared) > self.settings.bucket_size
        self._snapshots = {hold: hold.flat.to("cpu" if spill else hold.flat.device, copy=True) for hold in shared}

    def _vote(self, last: bool) -> tuple[list[str], bool]:
        """The ranks known to have made an undeclared write, and whether unsharded tensors now differ."""
        misfit = _absorb_replacements(self.holds)
        if misfit and self.writes:
            raise GatherError(misfit)
        wrote = self.tripwire is not None and (self.tripwire.finish() or bool(misfit))
        note = Note(Move.LEAVE, last=last, wrote_undeclared=wrote, unsharded_before=self._unsharded_sum)
        votes = self.parties.leave(note._replace(unsharded_after=_sum_of_checksums(self._unsharded)))
        writers = [f"rank {rank}" for rank, note in votes if note.wrote_undeclared]
        if wrote and not votes:
            writers = [_this_rank()]
        return writers, _drifted_apart([note for _, note in votes])

    def _commit(self) -> None:
        if not self._together:
            return
        self.parties.broadcast(self.holds, self.parties.modifier, self._scratch)
        final = [hold for hold in self.holds if hold not in self._savepoints]
        for group, members in self.parties.split(final):
            commit.store(members, self._snapshots, group.rank, self._scratch)
        for hold in self._snapshots.keys() - self._savepoints:
            for block in hold.blocks:
                if block is not self:
                    block.keep_changes(hold, self._snapshots[hold])

    def _abandon(self, error: BaseException) -> None:
        try:
            holdings.before_release(error)
            self._release(undo=list(self._snapshots))
        finally:
            self.parties.leave(Note(Move.LEAVE, problem=_described(error)))

    def _release(self, undo: Iterable[Hold]) -> None:
        try:
            with torch.inference_mode():
                for hold in undo:
                    if len(hold.blocks) > 1:
                        hold.flat.copy_(self._snapshots[hold])
                        hold.loan.show(hold.whole)
            if self._pause is not None:
                self._pause.end()
        finally:
            for hold in self.holds:
                hold.blocks.remove(self)
                if not hold.blocks:
                    hold.give_back()
                    hold.drop_copy()
            self.holds, self._snapshots, self._pause, self.tripwire = [], {}, None, None
            open_blocks.remove(self)

    def keep_changes(self, hold: Hold, before: torch.Tensor | None) -> None:
        """The shards have taken what ``hold`` has gained since ``before``, so this block must not undo it."""
        if (snapshot := self._snapshots.get(hold)) is not None:
            with torch.inference_mode():
                if before is None:
                    snapshot.copy_(hold.flat)
                else:
                    commit.copy_changes(snapshot, hold.flat, before, self._scratch)


def _innermost_writer(hold: Hold) -> Transaction | None:
    return next((block for block in reversed(hold.blocks) if block.writes), None)


def _absorb_replacements(members: Sequence[Hold]) -> str:
    misfits = [misfit for hold in members if (misfit := hold.absorb_replacement())]
    return f"{_this_rank()} {misfits[0]}" if misfits else ""


def _sum_of_checksums(tensors: Sequence[torch.Tensor]) -> int:
    """Does not depend on their order, which may differ between ranks."""
    dense = (tensor for tensor in tensors if tensor.layout is torch.strided and not tensor.is_meta)
    return sum(checksum(tensor.detach().contiguous().view(-1)) for tensor in dense if tensor.numel())


def _drifted_apart(notes: list[Note]) -> bool:
    """Whether only some ranks changed their unsharded tensors, or tensors that were equal no longer are."""
    before, after = {note.unsharded_before for note in notes}, {note.unsharded_after for note in notes}
    changed = {note.unsharded_before != note.unsharded_after for note in notes}
    return len(after) > 1 and (len(before) == 1 or len(changed) > 1)


def _this_rank() -> str:
    return f"rank {dist.get_rank()}"


def _described(error: BaseException) -> str:
    if isinstance(error, GatherError):
        return error.args[0]
    if isinstance(error, GeneratorExit):
        return f"{_this_rank()} left its loop early."
    return f"{_this_rank()} raised {type(error).__name__}({' '.join(str(error)[:150].split())})."
