"""Checks that every rank runs the same plugin with the same settings.

A rank without the plugin joins none of our collectives, so the check goes through the job's
key-value store. Ranks announce themselves before one of DeepSpeed's own collective calls and look
after it. By then every rank has arrived, however slow it was to start, so a short wait is enough.
If all ranks arrive soon enough, they also compare before DeepSpeed has touched the model.
Only the first rank reads all the announcements, which keeps the store's work linear in the ranks.
"""

import contextlib
import json
import time
from collections.abc import Iterator, Mapping, Sequence
from datetime import timedelta
from typing import Any

import torch.distributed as dist
from deepspeed.accelerator import get_accelerator

from zero_ext import _version, comm
from zero_ext.config.settings import Settings
from zero_ext.errors import ConfigError
from zero_ext.wording import named_ranks

_PASSED = "passed"
# Ranks that differ in these run different numbers of collectives, or average gradients with the wrong weights.
_DEEPSPEED_KEYS = {
    "train_batch_size",
    "train_micro_batch_size_per_gpu",
    "gradient_accumulation_steps",
    "gradient_clipping",
    "zero_optimization.stage",
    "fp16.enabled",
    "bf16.enabled",
    "communication_data_type",
}
_LINGER = timedelta(seconds=5)


class StartupCheck:
    def __init__(self, occasion: str, settings: Settings, config: Mapping[str, Any] | None = None) -> None:
        self._store = comm.job_store(occasion)
        self._timeout = settings.startup_timeout
        self._patience = self._timeout
        self._rank = dist.get_rank()
        self._passed: list[set[int]] = []
        # Where a node keeps its reports is its own business.
        compared = settings.model_dump(exclude={"watch": {"report_dir"}})
        facts = {"version": _version.VERSION, **dict(_flattened(compared))}
        facts |= {key: value for key, value in _flattened(config or {}) if key in _DEEPSPEED_KEYS}
        self._store.set(f"facts/{self._rank}", json.dumps(facts, sort_keys=True, default=str))

    def verify_if_all_arrive(self) -> None:
        """Before any collective, a rank that is absent may only be slow, so that is no error yet."""
        started = time.monotonic()
        self._decide(range(dist.get_world_size()), "early verdict", all_have_met=False)
        self._patience = max(self._timeout - (time.monotonic() - started), min(self._timeout, _LINGER.seconds))

    def verify(self, ranks: Sequence[int]) -> None:
        """Each of ``ranks`` that has the plugin must call this with the same ``ranks``."""
        if set(ranks) not in self._passed:
            get_accelerator().synchronize()  # a device collective has met its peers only once it has run
            self._decide(ranks, f"verdict/{hash(tuple(ranks)):x}", all_have_met=True)
            self._passed.append(set(ranks))

    def _decide(self, ranks: Sequence[int], key: str, all_have_met: bool) -> None:
        if len(ranks) == 1:
            return
        judges = self._rank == ranks[0]
        with comm.slow_wait("zero_ext's start-up check", ranks):
            if absent := self._absent(ranks if judges else ranks[:1]):
                verdict = self._describe_absence(absent) if all_have_met else _PASSED
            else:
                verdict = self._compare(ranks) if judges else self._await_verdict(key)
            if judges:
                self._store.set(key, verdict)
        if verdict == _PASSED:
            return
        if judges:  # it may host the store, which the others must read before it exits
            with contextlib.suppress(RuntimeError):
                self._store.wait([f"{key}/read/{rank}" for rank in set(ranks[1:]) - set(absent)], _LINGER)
        raise ConfigError(verdict)

    def _await_verdict(self, key: str) -> str:
        self._store.wait([key], comm.job_timeout() + timedelta(seconds=self._timeout))
        if (verdict := self._store.get(key).decode()) != _PASSED:
            self._store.set(f"{key}/read/{self._rank}", "yes")
        return verdict

    def _absent(self, ranks: Sequence[int]) -> list[int]:
        try:
            self._store.wait([f"facts/{rank}" for rank in ranks], timedelta(seconds=self._patience))
        except RuntimeError:
            return [rank for rank in ranks if not self._store.check([f"facts/{rank}"])]
        return []

    def _describe_absence(self, absent: list[int]) -> str:
        return (
            f"zero_ext is active on rank {self._rank}, but {named_ranks(absent)} did not start it within "
            f"{self._timeout:g} s. Install it on every node, give all the same config, and see that none "
            "sets ZERO_EXT_DISABLE. If a rank is only slow to reach initialize, raise startup_timeout."
        )

    def _compare(self, ranks: Sequence[int]) -> str:
        facts = dict(zip(ranks, self._store.multi_get([f"facts/{rank}" for rank in ranks]), strict=True))
        if not (others := [rank for rank in ranks if facts[rank] != facts[self._rank]]):
            return _PASSED
        found = _differences({rank: json.loads(facts[rank]) for rank in (others[0], self._rank)})
        return f"the setup differs on {named_ranks(others)}: {found}. Every rank needs the same version and config."


def _differences(facts_of_two_ranks: Mapping[int, Mapping[str, Any]]) -> str:
    (one, these), (other, those) = facts_of_two_ranks.items()
    return "; ".join(
        f"{key} is {these.get(key)!r} on rank {one} and {those.get(key)!r} on rank {other}"
        for key in sorted({*these, *those})
        if these.get(key) != those.get(key)
    )


def _flattened(keys: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for key, value in keys.items():
        yield from _flattened(value, f"{prefix}{key}.") if isinstance(value, Mapping) else [(f"{prefix}{key}", value)]
