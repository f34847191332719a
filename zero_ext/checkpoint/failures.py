"""Holds a rank's error back until all ranks can raise it together."""

import functools
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from zero_ext import comm
from zero_ext.errors import CheckpointError

_REPORTS_SHOWN = 3


class Failures:
    """A rank that raised at once would leave the others in DeepSpeed's next barrier or gather."""

    def __init__(self, action: str) -> None:
        self._action = action
        self._errors: list[Exception] = []

    @property
    def any_here(self) -> bool:
        return bool(self._errors)

    @contextmanager
    def held(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            self._errors = self._errors or [error]

    def holding(self, function: Callable[..., Any], otherwise: Any = None) -> Callable[..., Any]:
        """``function``, but it returns ``otherwise`` where it would raise."""

        @functools.wraps(function)
        def call(*args: Any, **kwargs: Any) -> Any:
            with self.held():
                return function(*args, **kwargs)
            return otherwise

        return call

    def raise_together(self, consequence: str) -> None:
        """Collective. If any rank has failed, all raise the same error, which ends with ``consequence``."""
        reports = ranks().distinct(_describe(self._errors[0]).encode(errors="replace") if self._errors else b"")
        reports.pop(b"", None)
        if not reports:
            return
        lines = [f"On {comm.named_ranks(givers)}: {text.decode()}" for text, givers in reports.items()]
        if len(lines) > _REPORTS_SHOWN:
            lines[_REPORTS_SHOWN:] = [f"Other ranks report {len(lines) - _REPORTS_SHOWN} more errors."]
        message = "\n".join([f"{self._action} failed. {consequence}", *lines])
        raise CheckpointError(message) from (self._errors.pop() if self._errors else None)


def ranks() -> comm.Group:
    return comm.world("a checkpoint")


def _describe(error: Exception) -> str:
    return str(error) if isinstance(error, CheckpointError) else f"{type(error).__name__}: {error}"


def listed(names: Any, shown: int = 5) -> str:
    names = list(names)
    return ", ".join(names[:shown]) + (f" and {len(names) - shown} more" if len(names) > shown else "")
