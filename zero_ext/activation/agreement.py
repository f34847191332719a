"""Checks that every rank runs the same plugin with the same settings.

A rank without the plugin joins none of our collectives, so the check goes through the job's
key-value store. Ranks announce themselves before one of DeepSpeed's own collective calls and look
after it. By then every rank has arrived, however slow it was to start, so a short wait is enough.
"""

import hashlib
import json
from collections.abc import Iterator, Sequence
from datetime import timedelta
from typing import Any

import torch.distributed as dist
from deepspeed.accelerator import get_accelerator

import zero_ext
from zero_ext.config import Settings
from zero_ext.errors import ConfigError


class Agreement:
    def __init__(self, occasion: str, settings: Settings) -> None:
        self._store = dist.PrefixStore(f"zero_ext/{occasion}", dist.distributed_c10d._get_default_store())
        self._timeout = settings.startup_timeout
        # Where a node keeps its reports is its own business.
        compared = settings.model_dump(exclude={"watch": {"report_dir"}})
        self._facts = {"version": zero_ext.__version__, **dict(_flattened(compared))}
        text = json.dumps(self._facts, sort_keys=True)
        self._digest = hashlib.sha256(text.encode()).hexdigest()[:16]
        self._store.set(f"facts/{dist.get_rank()}", text)
        self._store.set(f"digest/{dist.get_rank()}", self._digest)

    def verify(self, ranks: Sequence[int]) -> None:
        get_accelerator().synchronize()  # a device collective has met its peers only once it has run
        keys = [f"digest/{rank}" for rank in ranks]
        try:
            self._store.wait(keys, timedelta(seconds=self._timeout))
        except RuntimeError:
            if absent := [rank for rank, key in zip(ranks, keys, strict=True) if not self._store.check([key])]:
                raise ConfigError(
                    f"zero_ext is active on rank {dist.get_rank()}, but {_named(absent)} did not start it within "
                    f"{self._timeout:g} s. Install it on every node, give all the same config, and see that none "
                    "sets ZERO_EXT_DISABLE."
                ) from None
        digests = self._store.multi_get(keys)
        if others := [rank for rank, digest in zip(ranks, digests, strict=True) if digest.decode() != self._digest]:
            self._refuse(others)

    def _refuse(self, others: list[int]) -> None:
        theirs = json.loads(self._store.get(f"facts/{others[0]}"))
        differences = "; ".join(
            f"{key} is {theirs.get(key)!r} on rank {others[0]} and {self._facts.get(key)!r} on rank {dist.get_rank()}"
            for key in sorted({*theirs, *self._facts})
            if theirs.get(key) != self._facts.get(key)
        )
        raise ConfigError(
            f"zero_ext differs on {_named(others)}: {differences}. Every rank needs the same version and section."
        )


def _flattened(keys: dict[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for key, value in keys.items():
        yield from _flattened(value, f"{prefix}{key}.") if isinstance(value, dict) else [(prefix + key, value)]


def _named(ranks: list[int]) -> str:
    more = f" and {len(ranks) - 8} more" if len(ranks) > 8 else ""
    return f"rank{'s' * (len(ranks) > 1)} {', '.join(map(str, ranks[:8]))}{more}"
