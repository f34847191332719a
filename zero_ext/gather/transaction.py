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
from zero_ext.config.settings import GatherSettings
from zero_ext.gather import commit, engine_calls, gathered_params, open_blocks, reports, undeclared, write_check
from zero_ext.gather.gathered_params import GatheredParam
from zero_ext.gather.open_blocks import OpenBlock, Pause
from zero_ext.gather.reports import GatherError
from zero_ext.gather.rounding import Change
from zero_ext.gather.shard_groups import ShardGroups
from zero_ext.gather.votes import READ_ONLY, Move, Note
from zero_ext.gather.write_check import WriteCheck
from zero_ext.zero3 import gradients
from zero_ext.zero3 import params as zero3
from zero_ext.zero3.params import Sharded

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
        series: int | None = None,
    ) -> None:
        """``params`` are sorted by id. Ranks must also agree on ``series``, which identifies a stream."""
        self._params, self._settings, self._series = params, settings, series
        self._groups = groups = ShardGroups(params, modifier_rank)
        size = sum(param.ds_numel * param.ds_tensor.itemsize for param in params)
        self.block = OpenBlock(
            reports.call_site(), size, settings.bucket_size, modifier_rank is not None, groups.modifier
        )
        self._unsharded = unsharded if self.block.writes else ()
        self._unsharded_sum = 0
        self._policy = settings.undeclared_writes
        if self._policy == "warn" and zero3.wants_sanity_checks(params[0]):
            self._policy = "error"
        self.block.keeps_undeclared_writes = not self.block.writes and self._policy == "warn" and groups.are_one_rank
        self._will_vote = self.block.writes or (self._policy == "error" and settings.check_ranks)
        self._together = True  # False for a nested block that only the modifier enters
        self._savepoints: set[GatheredParam] = set()  # those that an outer writing block will commit
        self._pause: Pause | None = None

    @property
    def ends_without_other_ranks(self) -> bool:
        return not self._will_vote or self._groups.are_one_rank

    @torch.no_grad()
    def begin(self) -> None:
        if not open_blocks.blocks:
            engine_calls.watch.start()
        open_blocks.blocks.append(self.block)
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
        block = self.block
        try:
            misfit = gathered_params.absorb_replacements(list(block.members))
            if misfit and block.writes:
                raise GatherError(misfit)
            comparisons = block.write_check.finish() if block.write_check else []
            keeps = block.keeps_undeclared_writes and not misfit
            commits = block.writes or (keeps and undeclared.is_worth_keeping(block.site, comparisons))
            wrote = self._policy == "error" and (
                bool(misfit) or write_check.largest_change(comparisons) is Change.WRITE
            )
            writers, unsharded_differ = self._vote(last, wrote)
            if commits:
                self._commit()
        except BaseException as failure:
            self._abandon(failure)
            raise
        self._release(undo=() if commits else block.snapshots.keys() - self._savepoints)
        if unsharded_differ:
            reports.warn_once(block.site, _UNSHARDED)
        if writers:
            raise GatherError(undeclared.discarded(writers[0]))
        if self._policy == "warn" and misfit:
            reports.warn_once(block.site, undeclared.discarded(dist.get_rank()))
        elif self._policy == "warn" and comparisons and not keeps:
            undeclared.warn_when_known(block.site, comparisons)

    def _enter(self) -> None:
        block = self.block
        shared = gathered_params.find_all(self._params)
        outer_writers = {member: writer for member in shared if (writer := open_blocks.innermost_writer(member))}
        block.is_local = not (self._will_vote or outer_writers or self._series is not None) and all(
            map(gathered_params.is_on_every_rank, self._params)
        )
        rooms = self._agree(shared, outer_writers)
        fresh = []
        for param in self._params:
            if not shared or (member := gathered_params.find(param)) is None:
                fresh.append(member := GatheredParam(param))
                member.take_from_engine()
            block.members[member] = None
        if block.is_local:
            gathered_params.load_resident(fresh)
        else:
            self._groups.load(fresh, block.bucket_size, rooms)
        if shared:
            self._nest(shared, outer_writers)
        if block.writes:
            self._unsharded_sum = _sum_of_checksums(self._unsharded)
        elif self._policy != "ignore":
            watched = [member for member in block.members if member not in self._savepoints]
            block.write_check = WriteCheck(watched, block.scratch)

    def _agree(
        self, shared: list[GatheredParam], outer_writers: dict[GatheredParam, OpenBlock]
    ) -> dict[int, torch.Tensor]:
        """Returns the memory that was reserved. No parameter has changed hands if this raises."""
        groups, rooms = self._groups, {}
        must_ask = (self._settings.check_ranks or bool(outer_writers)) and not self.block.is_local
        try:
            problem = groups.problem or gathered_params.absorb_replacements(shared)
            for group, params in () if problem else groups.listed:
                fresh = [param for param in params if gathered_params.find(param) is None] if shared else params
                rooms.update(gathered_params.reserve(fresh, group.size))
        except Exception as error:
            rooms.clear()
            if must_ask:
                groups.refuse(_described(error))
            raise
        if must_ask:
            may_go_alone = len(outer_writers) == len(self._params) and groups.led_by_this_rank()
            move = Move.ENTER_ALONE_IF_NEED_BE if may_go_alone else Move.ENTER
            # A block that only some ranks entered may have gathered a few of the parameters already.
            series = hash((self._series or 0, sum(open_blocks.blocks_with(member)[0].is_local for member in shared)))
            try:
                self._together = groups.enter(Note(move, will_vote=self._will_vote, problem=problem), series)
            except BaseException:
                rooms.clear()  # the traceback keeps this frame
                raise
        elif problem:
            raise GatherError(problem)
        if self._will_vote and self._together:
            groups.owe_votes()
        return rooms

    def _nest(self, shared: list[GatheredParam], outer_writers: dict[GatheredParam, OpenBlock]) -> None:
        block = self.block
        self._savepoints = set(outer_writers)
        if block.writes or block.keeps_undeclared_writes:
            self._pause = Pause(shared)
        if self._together:
            # Every rank must start from the same values: those that an outer modifier has written so far.
            by_source = defaultdict(list)
            for member in shared:
                by_source[outer_writers.get(member, block).modifier].append(member)
            for source, members in by_source.items():
                if source != READ_ONLY:
                    self._groups.broadcast(members, source, block.scratch)
        spill = sum(member.flat.nbytes for member in shared) > block.bucket_size
        block.snapshots = {
            member: member.flat.to("cpu" if spill else member.flat.device, copy=True) for member in shared
        }

    def _vote(self, last: bool, wrote: bool) -> tuple[list[int], bool]:
        """Ranks whose undeclared write is an error, and whether unsharded tensors now differ."""
        if not self._will_vote:
            return [dist.get_rank()] * wrote, False
        note = Note(Move.LEAVE, last=last, wrote_undeclared=wrote, unsharded_before=self._unsharded_sum)
        votes = self._groups.leave(note._replace(unsharded_after=_sum_of_checksums(self._unsharded)))
        writers = [rank for rank, note in votes if note.wrote_undeclared] or [dist.get_rank()] * wrote
        return writers, _drifted_apart([note for _, note in votes])

    def _commit(self) -> None:
        if not self._together:
            return
        block = self.block
        self._groups.broadcast(list(block.members), block.modifier, block.scratch)
        final = [member for member in block.members if member not in self._savepoints]
        for group, members in self._groups.split(final):
            commit.store(members, block.snapshots, group.rank, block.scratch)
        for member in block.snapshots.keys() - self._savepoints:
            for other in open_blocks.blocks_with(member):
                if other is not block:
                    other.keep_changes(member, block.snapshots[member])

    def _abandon(self, error: BaseException) -> None:
        try:
            holdings.before_release(error)
            self._release(undo=list(self.block.snapshots))
        finally:
            self._groups.leave(Note(Move.LEAVE, problem=_described(error)))

    def _release(self, undo: Iterable[GatheredParam]) -> None:
        block = self.block
        open_blocks.blocks.remove(block)
        still_needed = {member for other in open_blocks.blocks for member in other.members}
        try:
            with torch.inference_mode():
                for member in still_needed.intersection(undo):
                    member.flat.copy_(block.snapshots[member])
                    member.saved.show(member.whole)
            if self._pause is not None:
                self._pause.end()
        finally:
            for member in block.members:
                if member not in still_needed:
                    member.return_to_engine()
                    member.drop_copy()
            gradients.await_after_release(self._params)
            block.members, block.snapshots, block.write_check, self._pause = {}, {}, None, None
            if not open_blocks.blocks:
                engine_calls.watch.stop()


def _sum_of_checksums(tensors: Sequence[torch.Tensor]) -> int:
    """Does not depend on their order, which may differ between ranks."""
    dense = (tensor for tensor in tensors if tensor.layout is torch.strided and not tensor.is_meta)
    return sum(write_check.checksum(tensor.detach().contiguous().view(-1)) for tensor in dense if tensor.numel())


def _drifted_apart(notes: list[Note]) -> bool:
    """Whether only some ranks changed their unsharded tensors, or tensors that were equal no longer are."""
    before, after = {note.unsharded_before for note in notes}, {note.unsharded_after for note in notes}
    changed = {note.unsharded_before != note.unsharded_after for note in notes}
    return len(after) > 1 and (len(before) == 1 or len(changed) > 1)


def _described(error: BaseException) -> str:
    if isinstance(error, GatherError):
        return error.args[0]
    if isinstance(error, GeneratorExit):
        return f"rank {dist.get_rank()} left its loop early."
    return f"rank {dist.get_rank()} raised {type(error).__name__}({' '.join(str(error)[:150].split())})."
