"""Checks that every rank runs the same plugin with the same settings.

A rank without the plugin joins none of our collectives, so the check goes through the job's
key-value store. Ranks announce themselves before one of DeepSpeed's own collective calls and look
after it. By then every rank has arrived, however slow it was to start, so a short wait is enough.
Only the first rank reads all the announcements, which keeps the store's work linear in the ranks.
"""

import contextlib
import json
from collections.abc import Iterator, Mapping, Sequence
from datetime import timedelta
from typing import Any

import torch.distributed as dist
from deepspeed.accelerator import get_accelerator

import zero_ext
from zero_ext import comm
from zero_ext.config import Settings
from zero_ext.errors import ConfigError

_PASSED = "passed"
_LINGER = timedelta(seconds=5)


class StartupCheck:
    def __init__(self, occasion: str, settings: Settings) -> None:
        self._store = comm.job_store(occasion)
        self._timeout = settings.startup_timeout
        self._rank = dist.get_rank()
        self._passed: list[set[int]] = []
        # Where a node keeps its reports is its own business.
        compared = settings.model_dump(exclude={"watch": {"report_dir"}})
        facts = {"version": zero_ext.__version__, **dict(flattened(compared))}
        self._store.set(f"facts/{self._rank}", json.dumps(facts, sort_keys=True))

    def verify(self, ranks: Sequence[int]) -> None:
        """Each of ``ranks`` that has the plugin must call this with the same ``ranks``."""
        if len(ranks) == 1 or set(ranks) in self._passed:
            return
        get_accelerator().synchronize()  # a device collective has met its peers only once it has run
        key = f"verdict/{hash(tuple(ranks)):x}"
        with comm.slow_wait("zero_ext's start-up check", ranks):
            verdict = self._judge(ranks, key) if self._rank == ranks[0] else self._await_verdict(ranks, key)
        if verdict != _PASSED:
            raise ConfigError(verdict)
        self._passed.append(set(ranks))

    def _judge(self, ranks: Sequence[int], key: str) -> str:
        absent = self._absent(ranks)
        verdict = self._describe_absence(absent) if absent else self._compare(ranks)
        self._store.set(key, verdict)
        if verdict != _PASSED:  # this rank may host the store, and is about to raise
            with contextlib.suppress(RuntimeError):
                self._store.wait([f"{key}/read/{rank}" for rank in set(ranks[1:]) - set(absent)], _LINGER)
        return verdict

    def _await_verdict(self, ranks: Sequence[int], key: str) -> str:
        if absent := self._absent(ranks[:1]):
            return self._describe_absence(absent)
        self._store.wait([key], comm.job_timeout() + timedelta(seconds=self._timeout))
        if (verdict := self._store.get(key).decode()) != _PASSED:
            self._store.set(f"{key}/read/{self._rank}", "yes")
        return verdict

    def _absent(self, ranks: Sequence[int]) -> list[int]:
        try:
            self._store.wait([f"facts/{rank}" for rank in ranks], timedelta(seconds=self._timeout))
        except RuntimeError:
            return [rank for rank in ranks if not self._store.check([f"facts/{rank}"])]
        return []

    def _describe_absence(self, absent: list[int]) -> str:
        return (
            f"zero_ext is active on rank {self._rank}, but {comm.named_ranks(absent)} did not start it within "
            f"{self._timeout:g} s. Install it on every node, give all the same config, and see that none "
            "sets ZERO_EXT_DISABLE."
        )

    def _compare(self, ranks: Sequence[int]) -> str:
        facts = dict(zip(ranks, self._store.multi_get([f"facts/{rank}" for rank in ranks]), strict=True))
        if not (others := [rank for rank in ranks if facts[rank] != facts[self._rank]]):
            return _PASSED
        found = differences({rank: json.loads(facts[rank]) for rank in (others[0], self._rank)})
        return (
            f"zero_ext differs on {comm.named_ranks(others)}: {found}. Every rank needs the same version and section."
        )


def differences(facts_of_two_ranks: Mapping[int, Mapping[str, Any]]) -> str:
    (one, these), (other, those) = facts_of_two_ranks.items()
    return "; ".join(
        f"{key} is {these.get(key)!r} on rank {one} and {those.get(key)!r} on rank {other}"
        for key in sorted({*these, *those})
        if these.get(key) != those.get(key)
    )


def flattened(keys: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for key, value in keys.items():
        yield from flattened(value, f"{prefix}{key}.") if isinstance(value, dict) else [(prefix + key, value)]
