"""Lists and tables for messages and for the terminal."""

from collections.abc import Iterable, Sequence


def listed(names: Iterable[str], shown: int = 5) -> str:
    names = list(names)
    return ", ".join(names[:shown]) + (f" and {len(names) - shown} more" if len(names) > shown else "")


def named_ranks(ranks: Iterable[int]) -> str:
    return listed((f"rank {rank}" for rank in ranks), 8)


def table(rows: Sequence[Sequence[str]], text_columns: int = 1) -> str:
    """The first ``text_columns`` are aligned left, and the figures after them right."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    formats = [f"{'<' if index < text_columns else '>'}{width}" for index, width in enumerate(widths)]
    return "\n".join("  ".join(map(format, row, formats)).rstrip() for row in rows)
