"""Questions that one rank puts to another at any time, which a thread of that rank answers."""

import atexit
import contextlib
import functools
import os
import sys
import threading
from collections.abc import Callable
from typing import Any

from zero_ext.comm.attendance import RollCall
from zero_ext.comm.backend import wait_seconds
from zero_ext.comm.groups import CommError
from zero_ext.comm.links import Link, Transport
from zero_ext.comm.tcp import TcpTransport
from zero_ext.patching import Patches


class Service:
    """A rank that ends its script without an error goes on answering until all have come to ``farewell``."""

    def __init__(
        self, purpose: str, transport: Transport, answer: Callable[[bytes], bytes], farewell: RollCall, world: Any
    ) -> None:
        self._purpose = purpose
        self._transport = transport
        self._answer = answer
        self._farewell = farewell
        self._world = world  # the side channel lasts as long, even past destroy_process_group
        self._seconds = wait_seconds()
        self._asking = threading.Lock()
        self._process = os.getpid()
        self._has_failed = False
        if isinstance(transport, TcpTransport) and len(farewell.ranks) > 1:
            transport.serve(f"{purpose}/questions", self._start_answering)
            Patches().wrap(sys, "exit", self._note_exit)
            Patches().wrap(os, "_exit", self._exit_without_handlers)
            atexit.register(self._wait_for_the_others)

    def ask(self, question: bytes, peer: int) -> bytes:
        if not isinstance(self._transport, TcpTransport):
            raise CommError(
                f"{self._purpose} needs direct connections between the ranks. Set GLOO_SOCKET_IFNAME to an interface "
                "that all nodes share, or use deepspeed.zero.GatheredParameters on all ranks."
            )
        try:
            with self._asking:
                self._transport.link(f"{self._purpose}/questions", peer).send(question)
                return self._transport.link(f"{self._purpose}/answers", peer).receive(self._seconds)
        except OSError as error:
            raise CommError(f"rank {peer} has exited or did not answer, in {self._purpose} ({error!r}).") from None

    def _start_answering(self, questions: Link, peer: int) -> None:
        answers = self._transport.link(f"{self._purpose}/answers", peer)
        serve = functools.partial(self._answer_all, questions, answers)
        threading.Thread(target=serve, name="zero_ext service", daemon=True).start()

    def _answer_all(self, questions: Link, answers: Link) -> None:
        with contextlib.closing(answers), contextlib.suppress(OSError):  # type: ignore[type-var]
            while True:
                with contextlib.suppress(TimeoutError):
                    answers.send(self._answer(questions.receive(self._seconds)))

    def _note_exit(self, stock: Callable[..., Any], status: Any = None) -> Any:
        self._has_failed = bool(status)
        return stock(status)

    def _exit_without_handlers(self, stock: Callable[[int], Any], status: int) -> Any:
        """As scripts do that fear a hang at exit, and every process that multiprocessing has forked."""
        try:
            if not status and threading.current_thread() is threading.main_thread():
                self._wait_for_the_others()
        finally:
            stock(status)

    def _wait_for_the_others(self) -> None:
        """After an error the others may be waiting for this rank, and must see it go."""
        if os.getpid() == self._process and not (self._has_failed or hasattr(sys, "last_value")):
            with contextlib.suppress(CommError, RuntimeError, ValueError):
                self._farewell.take()
