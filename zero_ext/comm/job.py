"""This process's end of the side channel. It lasts as long as the default process group."""

import contextlib
import os
import threading
import time
import weakref
from collections.abc import Callable, Iterable, Sequence
from contextlib import AbstractContextManager
from typing import Any

import torch.distributed as dist

from zero_ext.comm import rounds
from zero_ext.comm.attendance import RollCall
from zero_ext.comm.backend import job_timeout, wait_seconds
from zero_ext.comm.groups import CommError, Group
from zero_ext.comm.links import Transport
from zero_ext.comm.relay import StoreTransport
from zero_ext.comm.service import Service
from zero_ext.comm.slow_ranks import Wait, Watchdog
from zero_ext.comm.tcp import CONNECT_SECONDS, TcpTransport
from zero_ext.errors import warn

_ONE_FAILURE = 2**32  # a store counter holds the arrivals in its low half and the failures in its high half
_CONNECTING = "the start of zero_ext's side channel"


class Job:
    def __init__(self, world_group: Any) -> None:
        self.world = weakref.ref(world_group)
        wait_seconds.cache_clear()
        self.rank, self.size = dist.get_rank(), dist.get_world_size()
        # The store can outlive a process group, as under torchrun.
        generation = job_store("comm").add(f"generation/{self.rank}", 1)
        self._store = job_store(f"comm/{generation}")
        self.watchdog = Watchdog(self.rank, self._store)
        self._groups: dict[tuple[tuple[int, ...], str], Group] = {}
        self._roll_calls: dict[str, RollCall] = {}
        self._services: dict[str, Service] = {}
        self._tried: list[tuple[frozenset[int], Transport]] = []
        self._tcp: TcpTransport | None = None
        self._relay: StoreTransport | None = None
        self._finalizer = weakref.finalize(world_group, self._close)  # or at exit

    def group(self, ranks: tuple[int, ...], purpose: str) -> Group:
        if (known := self._groups.get((ranks, purpose))) is None:
            members = frozenset(ranks)
            if self.rank not in members or len(members) < len(ranks) or not members <= set(range(self.size)):
                raise ValueError(f"a group needs distinct ranks of the job, with rank {self.rank} among them: {ranks}")
            known = Group(ranks, self.rank, purpose, self._transport_for(members), self.watchdog.waits)
            self._groups[ranks, purpose] = known
        return known

    @property
    def joins_all(self) -> bool:
        return any(len(tried) == self.size for tried, _ in self._tried)

    def roll_call(self, call: str) -> RollCall:
        if call not in self._roll_calls:
            transport = self._transport_for(frozenset(range(self.size)))
            self._roll_calls[call] = RollCall(call, transport, self.watchdog, self._store)
        return self._roll_calls[call]

    def service(self, purpose: str, answer: Callable[[bytes], bytes]) -> Service:
        if purpose not in self._services:
            transport = self._transport_for(frozenset(range(self.size)))
            farewell = self.roll_call("the end of the script")
            self._services[purpose] = Service(purpose, transport, answer, farewell, self.world())
        return self._services[purpose]

    def disown(self) -> None:
        self._finalizer.detach()
        if self._tcp is not None:
            self._tcp.disown()

    def _transport_for(self, members: frozenset[int]) -> Transport:
        """Every member of a set that was tried took part in the trial, so all of them come to the same choice."""
        known = next((transport for tried, transport in self._tried if members <= tried), None)
        return known or self._connect(sorted(members))

    def _connect(self, ranks: list[int]) -> Transport:
        """Try the connections that votes use. All members hear of any failure, through the store."""
        tcp = self._tcp = self._tcp or TcpTransport(self.rank, self._store)
        try:
            with Wait(self.watchdog.waits, _CONNECTING, ranks):
                problem = self._try(tcp, ranks) if len(ranks) > 1 else ""
        except RuntimeError as error:
            raise CommError(f"rank {self.rank} waited in vain for other ranks at {_CONNECTING}: {error}") from None
        transport: Transport = tcp
        if problem:
            transport = self._relay = self._relay or StoreTransport(self.rank, self._store)
            warn(
                f"the ranks cannot connect to each other directly ({problem}). Votes and tensor shapes go through the "
                "job's key-value store instead, which is slower. Set GLOO_SOCKET_IFNAME to a network interface that "
                "all nodes share."
            )
        self._tried.append((frozenset(ranks), transport))
        return transport

    def _try(self, tcp: TcpTransport, ranks: list[int]) -> str:
        name, edges = f"trial/{hash(tuple(ranks)):x}", rounds.dissemination(ranks.index(self.rank), len(ranks))
        targets, sources = [ranks[edge.target] for edge in edges], [ranks[edge.source] for edge in edges]
        problem = ""
        tcp.look_up(targets)
        try:
            for target in targets:
                tcp.link(name, target).connect()
        except OSError as error:
            problem = f"rank {self.rank} cannot reach rank {target}: {error}"
        if not (problem := self._any_problem(f"{name}/called", len(ranks), problem)):
            # A call can succeed and yet reach a stranger, as when the address is loopback on another host.
            deadline = time.monotonic() + CONNECT_SECONDS
            unheard = [rank for rank in sources if not tcp.link(name, rank).called.wait(deadline - time.monotonic())]
            problem = f"the call of rank {unheard[0]} did not reach rank {self.rank}" if unheard else ""
            problem = self._any_problem(f"{name}/heard", len(ranks), problem)
        for peer in {*targets, *sources}:
            tcp.link(name, peer).close()
        return problem

    def _any_problem(self, key: str, members: int, problem: str) -> str:
        """Some member's problem, the same on all. It takes each a few store calls, however many they are."""
        store = self._store
        if problem:
            store.compare_set(f"{key}/problem", "", problem)
        failures, arrivals = divmod(store.add(f"{key}/count", 1 + _ONE_FAILURE * bool(problem)), _ONE_FAILURE)
        if arrivals == members:
            store.set(key, b"!" + (store.get(f"{key}/problem") if failures else b""))
        store.wait([key], job_timeout())
        return store.get(key)[1:].decode()

    def _close(self) -> None:
        self.watchdog.close()
        for transport in (self._tcp, self._relay):
            if transport is not None:
                transport.close()
        for thread in threading.enumerate():
            if thread.name == "zero_ext vote" and thread is not threading.current_thread():
                thread.join(1)
        self._groups.clear()
        self._roll_calls.clear()
        self._tried.clear()
        _jobs.remove(self)


_jobs: list[Job] = []


def group(ranks: Iterable[int], purpose: str) -> Group:
    """The group of ``ranks`` for ``purpose``, which names it in messages, as in "a pipeline step".

    The same arguments give the same object. The first call is collective over ``ranks`` and involves no other rank.
    After ``initialize``, or any other group that holds all of ``ranks``, it involves no other rank at all.
    """
    return _job().group(tuple(ranks), purpose)


def world(purpose: str) -> Group:
    return group(range(dist.get_world_size()), purpose)


def all_have_met() -> bool:
    """Whether the side channel joins all ranks already, as it does after ``initialize``."""
    return bool(_jobs) and _job().joins_all


def roll_call(call: str, remedy: str = "") -> None:
    """Wait, however slow they are, until all ranks have come to ``call``, and raise if some never will.

    It belongs at the start of a collective call that a script may well make on one rank alone.
    """
    try:
        _job().roll_call(call).take()
    except CommError as error:
        raise CommError(f"Every rank must call {call}, but {error} {remedy}".rstrip()) from None


def service(purpose: str, answer: Callable[[bytes], bytes]) -> Service:
    """From now on this rank answers others' questions. All ranks must have called this before the first one asks."""
    return _job().service(purpose, answer)


def slow_wait(what: str, ranks: Sequence[int]) -> AbstractContextManager[object]:
    """For a ``with`` block that waits for ``ranks``. If it lasts, a warning names those that are missing."""
    return Wait(_job().watchdog.waits, what, ranks)


def job_store(prefix: str) -> Any:
    """The key-value store through which the ranks first met."""
    return dist.PrefixStore(f"zero_ext/{prefix}", dist.distributed_c10d._get_default_store())


def _job() -> Job:
    world_group = dist.group.WORLD
    if not _jobs or _jobs[-1].world() is not world_group:
        _jobs.append(Job(world_group))
    return _jobs[-1]


def _disown_all() -> None:
    for job in _jobs:
        with contextlib.suppress(OSError):
            job.disown()
    _jobs.clear()


os.register_at_fork(after_in_child=_disown_all)
