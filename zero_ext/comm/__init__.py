"""The side channel: votes and short messages between ranks, in host memory.

Reading a vote or a shape from a device tensor makes the host wait for the device, and a message on the job's own
process groups can be mistaken for one of the user's collectives. So this traffic has TCP connections of its own,
which are made when they are first needed. Where they cannot be made, it goes through the job's key-value store.

A name that is not defined here is ``deepspeed.comm``'s, for the sake of ``import zero_ext as deepspeed``.
"""

from typing import Any

import deepspeed.comm

from zero_ext.comm.backend import (
    accelerator_device,
    group_timeout,
    job_timeout,
    select_device,
    set_job_timeout,
    wait_for_transfer,
)
from zero_ext.comm.failures import Failures
from zero_ext.comm.groups import CommError, Group, PendingMax
from zero_ext.comm.job import group, job_store, roll_call, service, slow_wait, world
from zero_ext.comm.slow_ranks import set_slow_rank_warning

__all__ = [
    "CommError",
    "Failures",
    "Group",
    "PendingMax",
    "accelerator_device",
    "group",
    "group_timeout",
    "job_store",
    "job_timeout",
    "roll_call",
    "select_device",
    "service",
    "set_job_timeout",
    "set_slow_rank_warning",
    "slow_wait",
    "wait_for_transfer",
    "world",
]


def __getattr__(name: str) -> Any:
    if name.startswith("__"):
        raise AttributeError(name)
    return getattr(deepspeed.comm, name)
