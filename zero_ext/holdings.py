"""Lets one part say what it holds, and another report it, without importing each other."""

from collections.abc import Callable

_sources: dict[str, Callable[[], list[str]]] = {}
_observers: list[Callable[[BaseException], None]] = []
_step_observers: list[Callable[[], None]] = []


def register(title: str, source: Callable[[], list[str]]) -> None:
    """``source`` gives one line for each thing of this kind that is held right now."""
    _sources[title] = source


def describe() -> dict[str, list[str]]:
    return {title: source() for title, source in _sources.items()}


def observe_errors(observer: Callable[[BaseException], None]) -> None:
    """``observer`` must neither raise nor keep the error."""
    if observer not in _observers:
        _observers.append(observer)


def before_release(error: BaseException) -> None:
    """Called by a part that is about to free what it holds because of ``error``."""
    for observer in _observers:
        observer(error)


def observe_steps(observer: Callable[[], None]) -> None:
    _step_observers.append(observer)


def after_step() -> None:
    """Called after the optimizer step of any engine that has the plugin."""
    for observer in _step_observers:
        observer()
