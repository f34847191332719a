"""The two ends of a one-way TCP connection that carries whole messages.

One way, because closing a socket with unread data resets it, which could destroy what a rank sent before it exited.
"""

import contextlib
import socket
import struct
import threading
from collections import deque

_LENGTH = struct.Struct("<Q")
_USUAL_READ, _LARGEST_READ = 2**14, 2**22
_LONGEST_WAIT = 24 * 86400  # seconds. A socket takes no longer a time-out.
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
        self.connection, self._unread = connection, bytearray()

    def receive(self, timeout: float) -> bytes:
        self._read_up_to(_LENGTH.size, timeout)
        self._read_up_to(end := _LENGTH.size + _LENGTH.unpack_from(self._unread)[0], timeout)
        message = bytes(memoryview(self._unread)[_LENGTH.size : end])
        del self._unread[:end]
        return message

    def _read_up_to(self, size: int, timeout: float) -> None:
        while (missing := size - len(self._unread)) > 0:
            self.connection.settimeout(min(timeout, _LONGEST_WAIT))
            if not (part := self.connection.recv(min(max(missing, _USUAL_READ), _LARGEST_READ))):
                raise ConnectionResetError("its connection is closed")
            self._unread += part


def shut(connection: socket.socket) -> None:
    """Unlike ``close`` alone, this wakes a thread that waits on the socket."""
    with contextlib.suppress(OSError):
        connection.shutdown(socket.SHUT_RDWR)
    connection.close()
