"""Unix sockets between ranks that share a host.

A gloo message passes through a polling thread, which stalls for milliseconds when every core is busy.
That would double the cost of gathering one small parameter. These sockets need no thread.
"""

import contextlib
import secrets
import socket
import weakref
from collections.abc import Callable

from zero_ext.gather.reports import GatherError

_TOKEN_BYTES = 16


class Mesh:
    """A connection to each other rank."""

    def __init__(self, peers: dict[int, socket.socket]) -> None:
        self._peers = peers
        self._unread = dict.fromkeys(peers, 0)  # bytes: a rank that has failed sends without listening
        weakref.finalize(self, _close, list(peers.values()))

    def send(self, message: bytes) -> None:
        for rank, peer in self._peers.items():
            self._unread[rank] += len(message)
            # A peer that is gone may have said why before it went, which receive() will find.
            with contextlib.suppress(OSError):
                peer.sendall(message)

    def receive(self, size: int, timeout: float) -> dict[int, bytes]:
        """Each peer's answer to the latest ``send``."""
        return {rank: self._catch_up(rank, timeout)[-size:] for rank in self._peers}

    def discard(self) -> None:
        """Drop the answers that have come, so that a run of failures cannot fill the buffers."""
        for rank, peer in self._peers.items():
            timeout = peer.gettimeout()
            peer.settimeout(0)
            with contextlib.suppress(OSError):
                self._unread[rank] -= len(peer.recv(self._unread[rank]))
            peer.settimeout(timeout)

    def _catch_up(self, rank: int, timeout: float) -> bytes:
        peer, data = self._peers[rank], b""
        if peer.gettimeout() != timeout:
            peer.settimeout(timeout)
        try:
            while self._unread[rank]:
                if not (part := peer.recv(self._unread[rank])):
                    raise ConnectionResetError
                self._unread[rank] -= len(part)
                data += part
        except TimeoutError:
            raise GatherError(
                f"timed out after {timeout:g} s waiting for rank {rank} of the parameters' group. "
                "Every rank must enter and leave the same blocks."
            ) from None
        except OSError:
            raise GatherError(f"rank {rank} of the parameters' group has exited.") from None
        return data


def connect(rank: int, everyone: Callable[[bytes], list[bytes]]) -> Mesh | None:
    """None unless all ranks reach each other. ``everyone`` exchanges messages by some other way."""
    name, secret = secrets.token_bytes(_TOKEN_BYTES), secrets.token_bytes(_TOKEN_BYTES)
    peers: dict[int, socket.socket] = {}
    with socket.socket(socket.AF_UNIX) as listener:
        listening = _listen(listener, name)
        cards = everyone(name + secret)
        connected = listening and _call(cards[:rank], rank, peers)
        if b"n" in everyone(b"y" if connected else b"n"):
            _close(list(peers.values()))
            return None
        # Every rank has called by now. Any other local process can see the name, but not the secret.
        while len(peers) < len(cards) - 1:
            peer, hello = listener.accept()[0], b""
            with contextlib.suppress(OSError):
                hello = peer.recv(_TOKEN_BYTES + 1, socket.MSG_DONTWAIT)
            if secrets.compare_digest(hello[:-1], secret):
                peers[hello[-1]] = peer
            else:
                peer.close()
    return Mesh(peers)


def _listen(listener: socket.socket, name: bytes) -> bool:
    try:
        listener.bind(_address(name))
        listener.listen()
    except OSError:
        return False
    return True


def _call(cards: list[bytes], rank: int, peers: dict[int, socket.socket]) -> bool:
    try:
        for other, card in enumerate(cards):
            peer = peers[other] = socket.socket(socket.AF_UNIX)
            peer.connect(_address(card[:_TOKEN_BYTES]))
            peer.sendall(card[_TOKEN_BYTES:] + bytes([rank]))
    except OSError:
        return False
    return True


def _address(name: bytes) -> str:
    """In Linux's abstract namespace, which leaves no file behind and which no other host can reach."""
    return f"\0zero_ext-{name.hex()}"


def _close(peers: list[socket.socket]) -> None:
    for peer in peers:
        peer.close()
