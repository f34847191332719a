"""What the commands share in reading arguments and printing."""

import argparse
from collections.abc import Sequence

from zero_ext.config.values import parse_count


def count(text: str) -> int:
    try:
        return parse_count(text)
    except ValueError as error:
        raise argparse.ArgumentTypeError(f"{text!r}: {error}") from None


def table(rows: Sequence[Sequence[str]], text_columns: int = 1) -> str:
    """The first ``text_columns`` are aligned left, and the figures after them right."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    aligned = (
        (
            cell.ljust(width) if index < text_columns else cell.rjust(width)
            for index, (cell, width) in enumerate(zip(row, widths, strict=True))
        )
        for row in rows
    )
    return "\n".join("  ".join(cells).rstrip() for cells in aligned)
