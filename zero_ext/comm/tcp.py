"""Each rank listens on one port, and calls a peer when it first has something to send on a lane.

A rank's address and a random key stand in the job's store. A caller is accepted only if it signs with that key.
"""

import contextlib
import hashlib
import hmac
import json
import os
import secrets
import select
import selectors
import socket
import struct
import threading
import time
from collections.abc import Callable, Sequence
from typing import Any

import psutil

from zero_ext.comm.backend import job_timeout
from zero_ext.comm.connections import Receiver, Sender, shut

CONNECT_SECONDS = 8.0
FLUSH_SECONDS = 5.0
_LIVENESS_SECONDS = 0.5
_MOST_STRANGERS = 64
_CALLER = struct.Struct("<16sq")  # the lane's digest, and the calling rank
_HELLO_BYTES = _CALLER.size + hashlib.sha256().digest_size


class TcpTransport:
    may_block_a_thread = True

    def __init__(self, rank: int, store: Any) -> None:
        self.rank, self.closed = rank, False
        self._store, self._key = store, secrets.token_bytes(32)
        self._cards: dict[int, dict[str, Any]] = {}
        self._links: dict[bytes, TcpLink] = {}  # by what the peer says when it calls
        self._services: dict[bytes, Callable[[TcpLink, int], None]] = {}  # by lane
        self._sockets: list[socket.socket] = []
        self._acceptor: threading.Thread | None = None
        try:
            card = {"address": self._listen(), "key": self._key.hex()}
        except OSError as error:
            card = {"problem": f"rank {rank} cannot listen: {error}"}
        self._cards[rank] = card
        store.set(f"card/{rank}", json.dumps(card))

    def link(self, lane: str, peer: int) -> "TcpLink":
        return self._link_for(_CALLER.pack(_digest(lane), peer))

    def serve(self, lane: str, on_call: Callable[["TcpLink", int], None]) -> None:
        """``on_call`` gets the link and the rank of each peer that calls on this lane from now on."""
        self._services[_digest(lane)] = on_call

    def look_up(self, peers: Sequence[int]) -> None:
        """Wait until ``peers`` have published their addresses."""
        if unknown := [peer for peer in peers if peer not in self._cards]:
            keys = [f"card/{peer}" for peer in unknown]
            self._store.wait(keys, job_timeout())
            self._cards.update(zip(unknown, map(json.loads, self._store.multi_get(keys)), strict=True))

    def call(self, peer: int, lane: bytes | None) -> socket.socket:
        """With no lane, the connection only shows whether the peer lives."""
        self.look_up([peer])
        card = self._cards[peer]
        if "problem" in card:
            raise ConnectionRefusedError(card["problem"])
        host, port = card["address"]
        try:
            connection = socket.create_connection((host, port), CONNECT_SECONDS)
        except OSError as error:
            raise ConnectionRefusedError(f"no connection to {host} port {port}: {error}") from None
        if lane is not None:
            caller = _CALLER.pack(lane, self.rank)
            connection.sendall(caller + hmac.digest(bytes.fromhex(card["key"]), caller, "sha256"))
        return connection

    def close(self) -> None:
        """Give unsent messages a few seconds, and then end every connection and thread."""
        deadline = time.monotonic() + FLUSH_SECONDS
        for link in list(self._links.values()):
            if link.sender is not None:
                link.sender.flush(max(deadline - time.monotonic(), 0))
        self.closed = True
        if self._acceptor is not None:
            self._sockets[-1].send(b"!")
            if self._acceptor is not threading.current_thread():
                self._acceptor.join(1)
        for own in self._sockets:
            own.close()
        for link in list(self._links.values()):
            link.close()

    def disown(self) -> None:
        """In a forked child, whose copies of the sockets would hide its parent's death from the peers."""
        ends = [end for link in self._links.values() for end in (link.sender, link.receiver) if end is not None]
        for connection in (*self._sockets, *(end.connection for end in ends)):
            connection.close()

    def _link_for(self, caller: bytes) -> "TcpLink":
        return self._links.get(caller) or self._links.setdefault(caller, TcpLink(self, *_CALLER.unpack(caller)))

    def _listen(self) -> tuple[str, int]:
        listener = _bound_listener()
        listener.setblocking(False)
        self._sockets = [listener, *socket.socketpair()]
        self._acceptor = threading.Thread(target=self._accept, name="zero_ext acceptor", daemon=True)
        self._acceptor.start()
        return listener.getsockname()[:2]

    def _accept(self) -> None:
        listener, alarm, _ = self._sockets
        hellos: dict[socket.socket, bytes] = {}  # of the callers that have not yet said who they are
        with selectors.PollSelector() as selector:
            selector.register(listener, selectors.EVENT_READ)
            selector.register(alarm, selectors.EVENT_READ)
            while not self.closed:
                ready = [event.fileobj for event, _ in selector.select()]
                done = [caller for caller in hellos if caller in ready and not _hear_more(caller, hellos)]
                for caller in done or list(hellos)[:-_MOST_STRANGERS]:
                    selector.unregister(caller)
                    self._admit(caller, hellos.pop(caller))
                if listener in ready:
                    try:
                        caller = listener.accept()[0]
                    except OSError:  # out of descriptors, perhaps
                        time.sleep(0.05)
                    else:
                        hellos[caller] = b""
                        selector.register(caller, selectors.EVENT_READ)
        for caller in hellos:
            caller.close()

    def _admit(self, connection: socket.socket, hello: bytes) -> None:
        caller, signature = hello[: _CALLER.size], hello[_CALLER.size :]
        signed = hmac.compare_digest(signature, hmac.digest(self._key, caller, "sha256"))
        if signed and (link := self._link_for(caller)).receiver is None:
            link.receiver = Receiver(connection)
            link.called.set()
            lane, peer = _CALLER.unpack(caller)
            if lane in self._services:
                self._services[lane](link, peer)
        else:
            connection.close()


class TcpLink:
    def __init__(self, transport: TcpTransport, lane: bytes, peer: int) -> None:
        self._transport, self._lane, self._peer = transport, lane, peer
        self.sender: Sender | None = None
        self.receiver: Receiver | None = None
        self.called = threading.Event()

    def connect(self) -> Sender:
        if self.sender is None:
            self.sender = Sender(self._transport.call(self._peer, self._lane))
        return self.sender

    def send(self, message: bytes) -> None:
        (self.sender or self.connect()).send(message)

    def receive(self, timeout: float) -> bytes:
        return (self.receiver or self._await_call(timeout)).receive(timeout)

    def close(self) -> None:
        self.called.set()
        if self.sender is not None:
            self.sender.close()
        if self.receiver is not None:
            shut(self.receiver.connection)

    def _await_call(self, timeout: float) -> Receiver:
        """A peer that has never called has no connection whose end would show that it died, so make one."""
        deadline = time.monotonic() + timeout
        probe: socket.socket | None = None
        gone: OSError | None = None
        try:
            # After the peer has gone, wait once more: its last message may be on the way.
            while not self.called.wait(min(_LIVENESS_SECONDS, timeout)):
                if gone is not None:
                    raise gone
                if time.monotonic() > deadline:
                    raise TimeoutError
                if probe is not None and _has_ended(probe):
                    probe.close()
                    probe = None
                try:
                    probe = probe or self._transport.call(self._peer, None)
                except OSError as error:
                    gone = error
        finally:
            if probe is not None:
                probe.close()
        if self.receiver is None:
            raise ConnectionAbortedError("this rank is shutting down")
        return self.receiver


def _digest(lane: str) -> bytes:
    return hashlib.blake2b(lane.encode(), digest_size=16).digest()


def _has_ended(connection: socket.socket) -> bool:
    poll = select.poll()
    poll.register(connection, select.POLLIN)
    return bool(poll.poll(0))


def _hear_more(caller: socket.socket, hellos: dict[socket.socket, bytes]) -> bool:
    """Whether more of the caller's hello is still to come."""
    part = b""
    with contextlib.suppress(OSError):
        part = caller.recv(_HELLO_BYTES - len(hellos[caller]), socket.MSG_DONTWAIT)
    hellos[caller] += part
    return bool(part) and len(hellos[caller]) < _HELLO_BYTES


def _bound_listener() -> socket.socket:
    """Chooses the address by gloo's rule, so that one variable sets both."""
    if interface := os.getenv("GLOO_SOCKET_IFNAME", "").partition(",")[0]:
        addresses = psutil.net_if_addrs().get(interface, [])
        candidates = [(each.family, each.address) for each in addresses]
    else:
        candidates = []
        with contextlib.suppress(OSError):
            candidates = [(info[0], str(info[4][0])) for info in socket.getaddrinfo(socket.gethostname(), None)]
        candidates.append((socket.AF_INET, "127.0.0.1"))
    for family, host in candidates:
        if family in (socket.AF_INET, socket.AF_INET6):
            with contextlib.suppress(OSError):
                return socket.create_server((host, 0), family=family, backlog=socket.SOMAXCONN)
    raise OSError(f"the interface {interface!r} has no address" if interface else "the host has no address")
