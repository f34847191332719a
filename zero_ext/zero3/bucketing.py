"""Groups parameters that travel in one collective."""

from collections.abc import Iterator, Sequence


def runs(members: Sequence[int], sizes: Sequence[int], limit: int) -> Iterator[list[int]]:
    """Split ``members``, which index ``sizes``, into runs that add up to at most ``limit``, or have one member."""
    run: list[int] = []
    used = 0
    for member in members:
        if run and used + sizes[member] > limit:
            yield run
            run, used = [], 0
        run.append(member)
        used += sizes[member]
    if run:
        yield run
