"""How the ranks of a group agree to enter a block, and to commit it.

Each rank sends one note of fixed size on entering and on leaving, so ranks that have fallen out of
step still hear each other. When some are leaving a block while others would enter one nested in it:

- if the leavers are sound, and the one rank that enters is the modifier and needs no new data, it
  goes in alone and the leavers ask again (Transformers initialises weights in this way);
- otherwise that exchange is the outer block's last. Everyone raises, and nobody sends for it again.
"""

import enum
import struct
import weakref
from dataclasses import dataclass
from typing import NamedTuple

import torch.distributed as dist

from zero_ext.gather import channel
from zero_ext.gather.reports import GatherError

READ_ONLY = -1
_NOTE_BYTES = 256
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
        return (_NUMBERS.pack(*self[:-1]) + self.problem.encode(errors="replace"))[:_NOTE_BYTES].ljust(_NOTE_BYTES)

    @classmethod
    def unpacked(cls, message: bytes) -> "Note":
        problem = message[_NUMBERS.size :].decode(errors="ignore").rstrip()
        return cls._make((*_NUMBERS.unpack_from(message), problem))


@dataclass(eq=False)
class Ballot:
    """The vote that a block owes when it ends."""

    serial: int
    modifier: int
    verdict: str = ""  # why the block is already known to have failed


class _State:
    def __init__(self) -> None:
        self.channel: channel.Channel | None = None
        self.owed: list[Ballot] = []
        self.issued = 0


_states: "weakref.WeakKeyDictionary[dist.ProcessGroup, _State]" = weakref.WeakKeyDictionary()


class Team:
    """The ranks that share some parameters' shards. Errors name ranks by their number in the job."""

    def __init__(self, group: dist.ProcessGroup) -> None:
        self.group, self.rank, self.size = group, group.rank(), group.size()
        self._state = _states.get(group) or _states.setdefault(group, _State())

    def leads_open_block(self) -> bool:
        return bool(self._state.owed) and self._state.owed[-1].modifier == self.rank

    def enter(self, note: Note) -> bool:
        """Whether the other ranks enter too. Raises on all of them if they differ or one has a problem."""
        owed = self._state.owed
        if verdict := next((ballot.verdict for ballot in owed if ballot.verdict), ""):
            raise GatherError(verdict)
        notes = self._exchange(note)
        if leavers := [other for other in notes if other.move == Move.LEAVE]:
            if _one_enters_alone(notes):
                return False
            verdict = self._out_of_step(notes)
            for ballot in owed:
                if ballot.serial == leavers[0].block:
                    ballot.verdict = verdict
            raise GatherError(verdict)
        if problem := _first_problem(notes) or self._difference(notes):
            raise GatherError(problem)
        return True

    def open_ballot(self, modifier: int) -> Ballot:
        state = self._state
        state.issued += 1
        state.owed.append(Ballot(state.issued, modifier))
        self._channel()  # a rank that has failed must not have to wait for a connection
        return state.owed[-1]

    def leave(self, ballot: Ballot, note: Note) -> list[Note]:
        """Every rank's note. Raises if another rank failed; gives nothing if this one did."""
        self._state.owed.remove(ballot)
        note = note._replace(block=ballot.serial)
        if note.problem:
            if not ballot.verdict:
                self._channel().announce(self.group, note.packed())
            return []
        if ballot.verdict:
            raise GatherError(ballot.verdict)
        while _one_enters_alone(notes := self._exchange(note)):
            pass
        if any(other.problem or (other.move, other.block) != (Move.LEAVE, note.block) for other in notes):
            raise GatherError(self._out_of_step(notes))
        if 0 < len(stopped := [rank for rank, other in enumerate(notes) if other.last]) < self.size:
            raise GatherError(f"{self.name(stopped[0])} left a loop that other ranks go on with. {_ROLLED_BACK}")
        return notes

    def name(self, rank: int) -> str:
        return f"rank {dist.get_global_rank(self.group, rank)}"

    def _channel(self) -> channel.Channel:
        if self._state.channel is None:
            self._state.channel = channel.connect(self.group)
        return self._state.channel

    def _exchange(self, note: Note) -> list[Note]:
        mine = note.packed()
        messages = self._channel().exchange(self.group, mine)
        return [note if message == mine else Note.unpacked(message) for message in messages]

    def _out_of_step(self, notes: list[Note]) -> str:
        if problem := _first_problem(notes):
            return f"{problem} {_ROLLED_BACK}"
        leaver = next(rank for rank, note in enumerate(notes) if note.move == Move.LEAVE)
        other = next(rank for rank, note in enumerate(notes) if note[:2] != notes[leaver][:2])
        deed = "left" if notes[other].move == Move.LEAVE else "entered"
        return (
            f"{self.name(leaver)} left a block while {self.name(other)} {deed} another. "
            f"Every rank must enter and leave the same blocks in the same order. {_ROLLED_BACK}"
        )

    def _difference(self, notes: list[Note]) -> str:
        first = notes[0]
        for rank, note in enumerate(notes):
            if note[1:] == first[1:]:
                continue
            this, that = self.name(rank), self.name(0)
            if note.listed != first.listed:
                return f"{this} listed {note.listed} parameters and {that} listed {first.listed}. {_SAME_ADVICE}"
            if note.digest != first.digest:
                return f"{this} listed other parameters than {that}. {_SAME_ADVICE}"
            if note.modifier != first.modifier:
                mine, theirs = (None if each.modifier == READ_ONLY else each.modifier for each in (note, first))
                return f"{this} gave modifier_rank={mine} and {that} gave modifier_rank={theirs}. {_SAME_ADVICE}"
            return f'only one of {this} and {that} has undeclared_writes="error". Give every rank the same options.'
        return ""


def _first_problem(notes: list[Note]) -> str:
    return next((note.problem for note in notes if note.problem), "")


def _one_enters_alone(notes: list[Note]) -> bool:
    entering = [note.move for note in notes if note.move != Move.LEAVE]
    return entering == [Move.ENTER_ALONE_IF_NEED_BE] and not _first_problem(notes)
