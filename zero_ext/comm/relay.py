"""Passes messages through the job's key-value store, which every rank can reach even when no other port can.

It keeps every promise of a link, but each message costs four calls to one server, and a dead peer shows only as a
time-out.
"""

import contextlib
import time
from datetime import timedelta
from typing import Any

import torch.distributed as dist

_PART_BYTES = 2**22  # the store refuses values of more than 8 MiB
_MORE, _LAST = b"+", b"."
_LINGER_SECONDS = 5.0


class StoreTransport:
    may_block_a_thread = False

    def __init__(self, rank: int, store: Any) -> None:
        # A wait locks its connection, so it must not be the one that the rest of the process uses.
        self._rank, self._store = rank, store.clone()
        self._store.add("relay/users", 1)

    def link(self, lane: str, peer: int) -> "StoreLink":
        return StoreLink(self._store, f"relay/{lane}/{self._rank}>{peer}", f"relay/{lane}/{peer}>{self._rank}")

    def close(self) -> None:
        """Rank 0 usually hosts the store, so it gives the others a moment to read their last messages."""
        deadline = time.monotonic() + _LINGER_SECONDS
        with contextlib.suppress(RuntimeError):
            users = self._store.add("relay/users", -1)
            while users and self._rank == 0 and time.monotonic() < deadline:
                time.sleep(0.05)
                users = self._store.add("relay/users", 0)


class StoreLink:
    def __init__(self, store: Any, outbox: str, inbox: str) -> None:
        self._store, self._outbox, self._inbox = store, outbox, inbox
        self._sent = self._received = 0
        self._parts: list[bytes] = []

    def send(self, message: bytes) -> None:
        try:
            for start in range(0, len(message) or 1, _PART_BYTES):
                mark = _MORE if start + _PART_BYTES < len(message) else _LAST
                self._store.set(f"{self._outbox}/{self._sent}", mark + message[start : start + _PART_BYTES])
                self._sent += 1
        except RuntimeError as error:
            raise ConnectionError(f"the job's store is out of reach: {error}") from None

    def receive(self, timeout: float) -> bytes:
        while True:
            key = f"{self._inbox}/{self._received}"
            try:
                self._store.wait([key], timedelta(seconds=timeout))
                part = self._store.get(key)
                self._store.delete_key(key)
            except dist.DistNetworkError as error:
                raise ConnectionError(f"the job's store is out of reach: {error}") from None
            except RuntimeError:
                raise TimeoutError from None
            self._received += 1
            self._parts.append(part[1:])
            if part[:1] == _LAST:
                parts, self._parts = self._parts, []
                return b"".join(parts)
