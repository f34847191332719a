"""What a group needs of a transport: ordered byte strings to and from single ranks."""

from typing import Protocol


class Link(Protocol):
    """One lane between this rank and one peer. Messages on different lanes never mix."""

    def send(self, message: bytes) -> None:
        """Does not wait for the peer. Raises ``OSError`` if the peer is known to be out of reach."""

    def receive(self, timeout: float) -> bytes:
        """Raises ``TimeoutError``, or another ``OSError`` once the peer is gone and all it sent has been read."""


class Transport(Protocol):
    may_block_a_thread: bool
    """Whether ``close`` wakes a background thread that waits in ``receive``."""

    def link(self, lane: str, peer: int) -> Link: ...

    def close(self) -> None: ...
