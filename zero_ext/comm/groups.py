"""Votes, broadcasts and point-to-point messages among some ranks of the job."""

import array
import contextlib
import enum
import functools
import os
import socket
import struct
import threading
from collections.abc import Callable, Sequence

from zero_ext.comm import rounds
from zero_ext.comm.backend import wait_seconds
from zero_ext.comm.links import Link, Transport
from zero_ext.comm.slow_ranks import Wait
from zero_ext.errors import ZeroExtError

_HEAD = struct.Struct("<QB")  # the collective's number in its group, and its kind
_ENTRY = struct.Struct("<Q")


class CommError(ZeroExtError):
    """A rank has exited, did not answer within the time-out, or made another call than this one."""


class Kind(enum.IntEnum):
    MAX = 0
    ALL_GATHER = 1
    BROADCAST = 2
    FAILURE = 3


class Group:
    """Ranks are named by their number in the job. All members must make the same collective calls in the same order.

    One thread at a time may use a group. Point-to-point messages never mix with its collectives.
    """

    def __init__(self, ranks: Sequence[int], rank: int, purpose: str, transport: Transport, waits: list[Wait]) -> None:
        self.ranks, self.rank, self.purpose = tuple(ranks), rank, purpose
        self._transport, self._waits = transport, waits
        self._position = self.ranks.index(rank)
        self._rounds = [
            (self.ranks[target], self.ranks[source])
            for target, source in rounds.dissemination(self._position, len(self.ranks))
        ]
        self._name = f"{purpose}/{hash(self.ranks):x}"
        self._links: dict[tuple[str, int], Link] = {}
        self._count = 0
        self._pending: PendingMax | None = None

    def max(self, *numbers: int) -> list[int]:
        """The largest of each number over the members. They must fit in 64 bits. With none, it is a barrier."""
        known = array.array("q", numbers).tobytes()
        return self._finish_max(self._start(Kind.MAX, known), known, self._waits)

    def start_max(self, *numbers: int) -> "PendingMax":
        """As ``max``, but it waits for nobody until the result is asked for."""
        needs_thread = len(self._rounds) > 1 and self._transport.may_block_a_thread
        known, waits = array.array("q", numbers).tobytes(), [] if needs_thread else self._waits
        finish = functools.partial(self._finish_max, self._start(Kind.MAX, known), known, waits)
        self._pending = PendingMax(finish, Wait(self._waits, self.purpose, self.ranks) if needs_thread else None)
        return self._pending

    def all_gather(self, message: bytes) -> list[bytes]:
        """Every member's message, in the order of ``ranks``."""
        by_rank = {rank: text for text, ranks in self.distinct(message).items() for rank in ranks}
        return [by_rank[rank] for rank in self.ranks]

    def distinct(self, message: bytes, timeout: float | None = None) -> dict[bytes, Sequence[int]]:
        """Each message that members gave, with those that gave it, in the order of ``ranks``.

        Equal messages travel once, so checking that all members agree costs little more than a vote.
        """
        known = self._pack({message: 1 << self._position})
        number = self._start(Kind.ALL_GATHER, known)
        heard = self._unpack(self._finish(Kind.ALL_GATHER, number, known, self._union, self._waits, timeout))
        if len(heard) == 1:
            return {message: self.ranks}
        by_first_giver = sorted(heard.items(), key=lambda item: item[1] & -item[1])
        return {text: [self.ranks[member] for member in rounds.members_in(mask)] for text, mask in by_first_giver}

    def announce(self, message: bytes) -> None:
        """Take part in the others' ``distinct`` without waiting, for a rank that has failed and must not block.

        It passes nothing on, so the others may miss some messages. Each hears at least one that was announced.
        """
        frame = _HEAD.pack(self._next(), Kind.ALL_GATHER) + self._pack({message: 1 << self._position})
        for target, _ in self._rounds:
            self._post(target, frame)

    def broadcast(self, message: bytes, source: int) -> bytes:
        """What ``source`` gave. The others' ``message`` is not read."""
        parent, children = rounds.broadcast_tree(self._position, self._position_of(source), len(self.ranks))
        number, targets = self._next(), [self.ranks[child] for child in children]
        if parent is not None:
            try:
                with Wait(self._waits, self.purpose, (self.ranks[parent],)):
                    message = self._hear(self.ranks[parent], number, Kind.BROADCAST, None)
            except BaseException as error:
                self._pass_on(error, number, targets)
                raise
        for target in targets:
            self._post(target, _HEAD.pack(number, Kind.BROADCAST) + message)
        return message

    def send(self, message: bytes, peer: int) -> None:
        """Never waits for ``peer``, however long the message. Messages to one peer arrive in order."""
        try:
            self._link("messages", peer).send(message)
        except OSError as error:
            raise self._lost(peer, error, 0) from None

    def recv(self, peer: int) -> bytes:
        """The next message that ``peer`` sent to this rank."""
        with Wait(self._waits, self.purpose, (peer,)):
            return self._receive(self._link("messages", peer), peer, None)

    def nodes(self) -> list[int]:
        """For each member, a number that it shares with the other members on its node. Collective."""
        # Containers on several machines can have one host name, so the launcher's number counts too.
        names = self.all_gather(f"{socket.gethostname()} {os.getenv('CROSS_RANK') or os.getenv('GROUP_RANK')}".encode())
        numbers = {name: number for number, name in enumerate(dict.fromkeys(names))}
        return [numbers[name] for name in names]

    def _link(self, lane: str, peer: int) -> Link:
        if (lane, peer) not in self._links:
            self._position_of(peer)
            self._links[lane, peer] = self._transport.link(f"{self._name}/{lane}", peer)
        return self._links[lane, peer]

    def _position_of(self, rank: int) -> int:
        if rank not in self.ranks:
            raise ValueError(f"rank {rank} is not in the group for {self.purpose}, whose ranks are {self.ranks}")
        return self.ranks.index(rank)

    def _next(self) -> int:
        if self._pending is not None:  # its messages come before any later collective's
            pending, self._pending = self._pending, None
            pending.finish()
        self._count += 1
        return self._count

    def _start(self, kind: Kind, known: bytes) -> int:
        """Send a collective's first round, and return its number."""
        number = self._next()
        if self._rounds:
            self._post(self._rounds[0][0], _HEAD.pack(number, kind) + known)
        return number

    def _finish(
        self,
        kind: Kind,
        number: int,
        known: bytes,
        merge: Callable[[bytes, bytes], bytes],
        waits: list[Wait],
        timeout: float | None,
    ) -> bytes:
        """Each round passes on all that this rank knows so far."""
        wait = Wait(waits, self.purpose, ())
        for index, (target, source) in enumerate(self._rounds):
            if index:
                self._post(target, _HEAD.pack(number, kind) + known)
            wait.ranks = (source,)
            try:
                with wait:
                    if (heard := self._hear(source, number, kind, timeout)) != known:
                        known = merge(known, heard)
            except BaseException as error:
                self._pass_on(error, number, [later for later, _ in self._rounds[index + 1 :]])
                raise
        return known

    def _finish_max(self, number: int, known: bytes, waits: list[Wait]) -> list[int]:
        return array.array("q", self._finish(Kind.MAX, number, known, self._larger, waits, None)).tolist()

    def _larger(self, known: bytes, heard: bytes) -> bytes:
        mine, theirs = array.array("q", known), array.array("q", heard)
        if len(theirs) != len(mine):
            raise CommError(f"ranks voted on {len(mine)} and on {len(theirs)} numbers in {self.purpose}.")
        return array.array("q", map(max, mine, theirs)).tobytes()

    def _union(self, known: bytes, heard: bytes) -> bytes:
        return self._pack(self._unpack(known + heard))

    def _pack(self, heard: dict[bytes, int]) -> bytes:
        width = (len(self.ranks) + 7) // 8
        return b"".join(_ENTRY.pack(len(text)) + mask.to_bytes(width, "little") + text for text, mask in heard.items())

    def _unpack(self, packed: bytes) -> dict[bytes, int]:
        heard: dict[bytes, int] = {}
        end, width = 0, (len(self.ranks) + 7) // 8
        while end < len(packed):
            start = end + _ENTRY.size + width
            mask = int.from_bytes(packed[start - width : start], "little")
            end = start + _ENTRY.unpack_from(packed, end)[0]
            text = packed[start:end]
            heard[text] = heard.get(text, 0) | mask
        return heard

    def _post(self, target: int, frame: bytes) -> None:
        # A peer that is gone may have said why before it went. Whoever reads from it finds that out.
        with contextlib.suppress(ConnectionError):
            self._link("votes", target).send(frame)

    def _pass_on(self, error: BaseException, number: int, targets: list[int]) -> None:
        """Spare the members that wait for this one a wait for the time-out."""
        text = error.args[0] if isinstance(error, CommError) else f"rank {self.rank} left {self.purpose} on {error!r}."
        for target in targets:
            self._post(target, _HEAD.pack(number, Kind.FAILURE) + text.encode(errors="replace"))

    def _hear(self, source: int, number: int, kind: Kind, timeout: float | None) -> bytes:
        their_number = 0
        while their_number < number:  # earlier ones belong to collectives that this rank did not wait for
            frame = self._receive(self._link("votes", source), source, timeout)
            their_number, their_kind = _HEAD.unpack_from(frame)
        if their_number == number and their_kind == kind:
            return frame[_HEAD.size :]
        if their_kind == Kind.FAILURE:
            raise CommError(frame[_HEAD.size :].decode(errors="replace"))
        raise CommError(
            f"rank {self.rank} and rank {source} are out of step in {self.purpose}. "
            "Every rank must make the same calls in the same order."
        )

    def _receive(self, link: Link, peer: int, timeout: float | None) -> bytes:
        seconds = timeout or wait_seconds()
        try:
            return link.receive(seconds)
        except OSError as error:
            raise self._lost(peer, error, seconds) from None

    def _lost(self, peer: int, error: OSError, seconds: float) -> CommError:
        if isinstance(error, TimeoutError):
            missing = next((wait.blamed for wait in self._waits[-1:]), None) or [peer]
            return CommError(
                f"rank {self.rank} timed out after {seconds:g} s waiting for rank {missing[0]} in {self.purpose}. "
                "Every rank must make the same calls in the same order."
            )
        return CommError(
            f"rank {peer} has exited or is out of reach, as rank {self.rank} found in {self.purpose} ({error}). "
            f"Look for an earlier error in the output of rank {peer}."
        )


class PendingMax:
    """A vote under way. Its first round is sent at once, and a thread passes on the later ones."""

    def __init__(self, finish: Callable[[], list[int]], wait: Wait | None) -> None:
        self._finish, self._wait = finish, wait
        self._outcome: list[int] | Exception | None = None
        self._thread = threading.Thread(target=self._run, name="zero_ext vote", daemon=True) if wait else None
        if self._thread is not None:
            self._thread.start()

    def result(self) -> list[int]:
        self.finish()
        if isinstance(self._outcome, Exception):
            raise self._outcome
        assert self._outcome is not None
        return self._outcome

    def finish(self) -> None:
        if self._thread is None or self._wait is None:
            self._run()
        else:
            with self._wait:
                self._thread.join()

    def _run(self) -> None:
        if self._outcome is None:
            try:
                self._outcome = self._finish()
            except Exception as error:
                self._outcome = error
            except BaseException:  # some of its rounds are used up, so it cannot be taken up again
                self._outcome = CommError("a vote was interrupted, and its result is lost.")
                raise
