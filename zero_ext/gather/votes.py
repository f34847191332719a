"""How the ranks that share some parameters' shards agree to enter a block, and to commit it.

Each rank sends one note on entering and one on leaving, in the same kind of exchange, so ranks that have fallen out
of step still hear each other. When some are leaving a block while others would enter one nested in it:

- if the leavers are sound, and the one rank that enters is the modifier and needs no new data, it
  goes in alone and the leavers ask again (Transformers initialises weights in this way);
- otherwise that exchange is the outer block's last. Everyone raises, and nobody sends for it again.
"""

import enum
import struct
import weakref
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch.distributed as dist

from zero_ext import comm
from zero_ext.gather.reports import GatherError

READ_ONLY = -1
_NUMBERS = struct.Struct("10q")
_SAME_ADVICE = "Every rank must enter with the same parameters and the same modifier_rank."
_ROLLED_BACK = "Nothing was committed."


class Move(enum.IntEnum):
    ENTER = 0
    ENTER_ALONE_IF_NEED_BE = 1
    LEAVE = 2


class Note(NamedTuple):
    move: int
    block: int = 0  # the serial number of the block that is left
    listed: int = 0
    digest: int = 0  # of the parameters that are listed
    modifier: int = READ_ONLY
    wrote_undeclared: int = 0
    will_vote: int = 0
    last: int = 0  # no further batch of a stream follows
    unsharded_before: int = 0  # checksums of the listed tensors that are not sharded
    unsharded_after: int = 0
    problem: str = ""

    def packed(self) -> bytes:
        return _NUMBERS.pack(*self[:-1]) + self.problem.encode(errors="replace")

    @classmethod
    def unpacked(cls, message: bytes) -> "Note":
        return cls._make((*_NUMBERS.unpack_from(message), message[_NUMBERS.size :].decode()))


Notes = dict[Note, Sequence[int]]
"""Each distinct note, with the ranks of the job that sent it. The lowest rank's comes first."""


@dataclass(eq=False)
class OwedVote:
    """The vote that a block must cast when it ends."""

    serial: int
    modifier: int
    verdict: str = ""  # why the block is already known to have failed


class _History:
    def __init__(self) -> None:
        self.owed: list[OwedVote] = []
        self.issued = 0


_ranks_of: "weakref.WeakKeyDictionary[dist.ProcessGroup, tuple[int, ...]]" = weakref.WeakKeyDictionary()
_histories: "weakref.WeakKeyDictionary[comm.Group, _History]" = weakref.WeakKeyDictionary()


class ShardGroup:
    """``rank`` counts within the process group, as ``modifier_rank`` does. Errors name ranks of the job."""

    def __init__(self, process_group: dist.ProcessGroup) -> None:
        self.process_group, self.rank = process_group, process_group.rank()
        if process_group not in _ranks_of:
            _ranks_of[process_group] = tuple(dist.get_process_group_ranks(process_group))
        self.ranks = _ranks_of[process_group]
        self.size = len(self.ranks)
        self._side_channel: comm.Group | None = None

    def leads_open_block(self) -> bool:
        owed = self._history().owed
        return bool(owed) and owed[-1].modifier == self.rank

    def enter(self, note: Note) -> bool:
        """Whether the other ranks enter too. Raises on all of them if they differ or one has a problem."""
        owed = self._history().owed
        if verdict := next((vote.verdict for vote in owed if vote.verdict), ""):
            raise GatherError(verdict)
        notes = self._exchange(note)
        if leavers := [other for other in notes if other.move == Move.LEAVE]:
            if _one_enters_alone(notes):
                return False
            verdict = _out_of_step(notes)
            for vote in owed:
                if vote.serial == leavers[0].block:
                    vote.verdict = verdict
            raise GatherError(verdict)
        if problem := _first_problem(notes) or _difference(notes):
            raise GatherError(problem)
        return True

    def owe_vote(self, modifier: int) -> OwedVote:
        history = self._history()
        history.issued += 1
        history.owed.append(OwedVote(history.issued, modifier))
        return history.owed[-1]

    def leave(self, vote: OwedVote, note: Note) -> Notes:
        """Raises if another rank failed; gives nothing if this one did."""
        self._history().owed.remove(vote)
        note = note._replace(block=vote.serial)
        if note.problem:
            if not vote.verdict:  # the others may be waiting for this rank in the body, so it must not wait for them
                self._channel().announce(note.packed())
            return {}
        if vote.verdict:
            raise GatherError(vote.verdict)
        while _one_enters_alone(notes := self._exchange(note)):
            pass
        if any(other.problem or (other.move, other.block) != (Move.LEAVE, note.block) for other in notes):
            raise GatherError(_out_of_step(notes))
        if 0 < len(stopped := [ranks[0] for other, ranks in notes.items() if other.last]) < len(notes):
            raise GatherError(f"rank {stopped[0]} left a loop that other ranks go on with. {_ROLLED_BACK}")
        return notes

    def _channel(self) -> comm.Group:
        try:
            self._side_channel = self._side_channel or comm.group(self.ranks, "GatheredParameters")
        except comm.CommError as error:
            raise GatherError(str(error)) from None
        return self._side_channel

    def _history(self) -> _History:
        channel = self._channel()
        return _histories.get(channel) or _histories.setdefault(channel, _History())

    def _exchange(self, note: Note) -> Notes:
        mine = note.packed()
        try:
            messages = self._channel().distinct(mine, comm.group_timeout(self.process_group).total_seconds())
        except comm.CommError as error:
            raise GatherError(str(error)) from None
        return {note if message == mine else Note.unpacked(message): ranks for message, ranks in messages.items()}


def _out_of_step(notes: Notes) -> str:
    if problem := _first_problem(notes):
        return f"{problem} {_ROLLED_BACK}"
    leaver = next(note for note in notes if note.move == Move.LEAVE)
    other = next(note for note in notes if note[:2] != leaver[:2])
    deed = "left" if other.move == Move.LEAVE else "entered"
    return (
        f"rank {notes[leaver][0]} left a block while rank {notes[other][0]} {deed} another. "
        f"Every rank must enter and leave the same blocks in the same order. {_ROLLED_BACK}"
    )


def _difference(notes: Notes) -> str:
    first, *others = notes
    if (note := next((other for other in others if other[1:] != first[1:]), None)) is None:
        return ""
    this, that = f"rank {notes[note][0]}", f"rank {notes[first][0]}"
    if note.listed != first.listed:
        return f"{this} listed {note.listed} parameters and {that} listed {first.listed}. {_SAME_ADVICE}"
    if note.digest != first.digest:
        return f"{this} listed other parameters than {that}. {_SAME_ADVICE}"
    if note.modifier != first.modifier:
        mine, theirs = (None if each.modifier == READ_ONLY else each.modifier for each in (note, first))
        return f"{this} gave modifier_rank={mine} and {that} gave modifier_rank={theirs}. {_SAME_ADVICE}"
    return f'only one of {this} and {that} has undeclared_writes="error". Give every rank the same options.'


def _first_problem(notes: Notes) -> str:
    return next((note.problem for note in notes if note.problem), "")


def _one_enters_alone(notes: Notes) -> bool:
    entering = [(note.move, len(ranks)) for note, ranks in notes.items() if note.move != Move.LEAVE]
    return entering == [(Move.ENTER_ALONE_IF_NEED_BE, 1)] and not _first_problem(notes)
