"""The two ends of a one-way TCP connection that carries whole messages.

One way, because closing a socket with unread data resets it, which could destroy what a rank sent before it exited.
"""

import contextlib
import select
import socket
import struct
import threading
from collections import deque

_LENGTH = struct.Struct("<Q")
_USUAL_READ, _LARGEST_READ = 2**14, 2**22
_LONGEST_POLL = 2**31 - 1  # in milliseconds, which is 24 days
_AT_ONCE = int(socket.MSG_DONTWAIT | socket.MSG_NOSIGNAL)


class Sender:
    """Writes from the calling thread. What the kernel does not take at once, a thread of its own sends later."""

    def __init__(self, connection: socket.socket) -> None:
        connection.settimeout(None)
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self.connection = connection
        self._backlog: deque[memoryview] = deque()
        self._lock = threading.Lock()
        self._thread: threading.Thread | None = None

    def send(self, message: bytes) -> None:
        frame = _LENGTH.pack(len(message)) + message
        with self._lock:
            if self._backlog:
                self._backlog.append(memoryview(frame))
                return
            try:
                sent = self.connection.send(frame, _AT_ONCE)
            except BlockingIOError:
                sent = 0
            if sent < len(frame):
                self._backlog.append(memoryview(frame)[sent:])
                self._thread = threading.Thread(target=self._drain, name="zero_ext sender", daemon=True)
                self._thread.start()

    def flush(self, timeout: float) -> None:
        if self._thread is not None:
            self._thread.join(timeout)

    def close(self) -> None:
        shut(self.connection)
        self.flush(1)

    def _drain(self) -> None:
        while True:
            with contextlib.suppress(OSError):  # the next send finds the connection broken, and says so
                self.connection.sendall(self._backlog[0], socket.MSG_NOSIGNAL)
            with self._lock:
                self._backlog.popleft()
                if not self._backlog:
                    return


class Receiver:
    """Reads in the calling thread, so a message costs no hop through another. A time-out loses no bytes."""

    def __init__(self, connection: socket.socket) -> None:
        connection.setblocking(False)
        self.connection = connection
        self._readable = select.poll()
        self._readable.register(connection, select.POLLIN)
        self._buffer = memoryview(bytearray(_USUAL_READ))
        self._unread = bytearray()

    def receive(self, timeout: float) -> bytes:
        unread, buffer = self._unread, self._buffer
        while True:
            if len(unread) >= _LENGTH.size:
                end = _LENGTH.size + _LENGTH.unpack_from(unread)[0]
                if (missing := end - len(unread)) <= 0:
                    with memoryview(unread) as view:
                        message = bytes(view[_LENGTH.size : end])
                    del unread[:end]
                    return message
                if len(buffer) < min(missing, _LARGEST_READ):
                    buffer = memoryview(bytearray(min(missing, _LARGEST_READ)))
            try:
                count = self.connection.recv_into(buffer)
            except BlockingIOError:
                if not self._readable.poll(min(timeout * 1000, _LONGEST_POLL)):
                    raise TimeoutError from None
                continue
            if not count:
                raise ConnectionResetError("its connection is closed")
            # Most reads bring exactly one message.
            if not unread and count >= _LENGTH.size and _LENGTH.unpack_from(buffer)[0] == count - _LENGTH.size:
                return bytes(buffer[_LENGTH.size : count])
            unread += buffer[:count]


def shut(connection: socket.socket) -> None:
    """Unlike ``close`` alone, this wakes a thread that waits on the socket."""
    with contextlib.suppress(OSError):
        connection.shutdown(socket.SHUT_RDWR)
    connection.close()
