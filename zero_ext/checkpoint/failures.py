"""A checkpoint's errors, which all ranks raise together."""

from typing import Any

from zero_ext import comm
from zero_ext.errors import CheckpointError


class Failures(comm.Failures):
    def __init__(self, action: str) -> None:
        super().__init__(ranks(), action, CheckpointError)


def ranks() -> comm.Group:
    return comm.world("a checkpoint")


def listed(names: Any, shown: int = 5) -> str:
    names = list(names)
    return ", ".join(names[:shown]) + (f" and {len(names) - shown} more" if len(names) > shown else "")
