"""The ranks that raise a checkpoint's errors together, and lists of names for the messages."""

from collections.abc import Iterable

from zero_ext import comm


def ranks() -> comm.Group:
    return comm.world("a checkpoint")


def listed(names: Iterable[str], shown: int = 5) -> str:
    names = list(names)
    return ", ".join(names[:shown]) + (f" and {len(names) - shown} more" if len(names) > shown else "")
