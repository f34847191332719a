"""What the commands share in reading arguments and printing."""

import argparse
from collections.abc import Sequence

from zero_ext.config import parse_bytes


def count(text: str) -> int:
    if not text.isdecimal() or not int(text):
        raise argparse.ArgumentTypeError(f"{text!r}: give a whole number, 1 or more")
    return int(text)


def size(text: str) -> int:
    try:
        return parse_bytes(text)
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
