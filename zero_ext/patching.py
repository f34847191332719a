"""Changes a name of DeepSpeed's for the length of one call, so that nothing outlives it."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

_ABSENT = object()


@contextmanager
def overridden(owner: Any, **values: Any) -> Iterator[None]:
    """``owner`` is a module or an instance. A method is shadowed on the instance and then uncovered again."""
    namespace = vars(owner)
    before = {name: namespace.get(name, _ABSENT) for name in values}
    namespace.update(values)
    try:
        yield
    finally:
        for name, value in before.items():
            if value is _ABSENT:
                namespace.pop(name, None)
            else:
                namespace[name] = value
