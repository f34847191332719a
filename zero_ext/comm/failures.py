"""Turns an error on some ranks into an error on all, so that none is left waiting in the next collective."""

import functools
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from zero_ext.comm.groups import Group
from zero_ext.errors import ZeroExtError
from zero_ext.wording import named_ranks

_REPORTS_SHOWN = 3


class Failures:
    """The errors of ``action``, such as "Saving the model", among ``group``. With no group, this rank is alone.

    ``together`` runs a phase that has no collective within it. A phase that has some must go on after an error, so it
    keeps that back with ``held`` or ``holding``, and ends with ``raise_together``.
    """

    def __init__(self, group: Group | None, action: str, kind: type[ZeroExtError] = ZeroExtError) -> None:
        self._group, self._action, self._kind = group, action, kind
        self._errors: list[Exception] = []

    @contextmanager
    def together(self) -> Iterator[None]:
        """Collective. A rank that fails keeps its own exception and waits for nobody. The others raise ``kind``."""
        try:
            yield
        except BaseException as error:
            if self._group is not None:
                self._group.announce(self._describe(error))
            raise
        self.raise_together()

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

    def raise_together(self, consequence: str = "") -> None:
        """Collective. If any rank holds an error, all raise the same ``kind``, which tells of ``consequence``."""
        mine = self._describe(self._errors[0]) if self._errors else b""
        reports = self._group.distinct(mine) if self._group else {mine: [0]}
        if not (lines := [f"On {named_ranks(ranks)}: {text.decode()}" for text, ranks in reports.items() if text]):
            return
        if len(lines) > _REPORTS_SHOWN:
            lines[_REPORTS_SHOWN:] = [f"Other ranks report {len(lines) - _REPORTS_SHOWN} more errors."]
        message = "\n".join([f"{self._action} failed. {consequence}".rstrip(), *lines])
        raise self._kind(message) from (self._errors.pop() if self._errors else None)

    def _describe(self, error: BaseException) -> bytes:
        text = str(error) if isinstance(error, self._kind) else f"{type(error).__name__}: {error}"
        return text.encode(errors="replace")
