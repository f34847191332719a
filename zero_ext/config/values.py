"""Sizes, counts and names as people type them."""

import math
import re
from collections.abc import Sequence
from typing import Any

_NUMBER = r"\+?(?:\d[\d_]*\.?\d*|\.\d+)(?:e[+-]?\d+)?"
_SIZE = re.compile(rf"({_NUMBER})\s*(?:([kmgt])(i?))?(?:b|bytes?)?", re.IGNORECASE)


def _number(value: Any) -> float:
    """``value`` as a float; NaN, which fails every range check, if it is no number."""
    try:
        return math.nan if isinstance(value, bool) else float(value)
    except (TypeError, ValueError, OverflowError):
        return math.nan


def parse_bytes(value: Any) -> int:
    """A positive size. ``MB`` is 10^6 bytes and ``MiB`` is 2^20."""
    size = _number(value)
    if isinstance(value, str) and (match := _SIZE.fullmatch(value.strip())):
        digits, prefix, binary = match.groups()
        size = _number(digits) * (1024 if binary else 1000) ** ("kmgt".index(prefix.lower()) + 1 if prefix else 0)
    if not 1 <= size < math.inf:
        raise ValueError('give a positive size, such as 64000000, "64 MB" or "64MiB"')
    return round(size)


def format_bytes(size: float) -> str:
    for unit in ("B", "KiB", "MiB", "GiB"):
        if abs(size) < 1024:
            return f"{size:.0f} B" if unit == "B" else f"{size:.1f} {unit}"
        size /= 1024
    return f"{size:.1f} TiB"


def parse_count(value: Any) -> int:
    count = _number(value)
    if not (count >= 1 and count.is_integer()):
        raise ValueError("give a whole number, 1 or more")
    return int(count)


def parse_budget(value: Any) -> int | tuple[int, ...]:
    """One size for all ranks, or a size for each rank of a pipeline."""
    return tuple(map(parse_bytes, value)) if isinstance(value, list | tuple) and value else parse_bytes(value)


def parse_partition(value: Any) -> tuple[int, ...]:
    """A stage may have no layer, as when it holds only the embedding or the head."""
    counts = [_number(item) for item in value] if isinstance(value, list | tuple) else []
    if not counts or not all(count >= 0 and count.is_integer() for count in counts):
        raise ValueError("give a list with the number of layers in each stage, such as [7, 5]")
    return tuple(map(int, counts))


def parse_seconds(value: Any) -> float:
    seconds = _number(value)
    if not 0 < seconds < 1e8:
        raise ValueError("give a positive number of seconds")
    return seconds


def parse_flag(value: Any) -> bool:
    word = str(value).strip().lower()
    if word not in ("true", "yes", "on", "1", "false", "no", "off", "0"):
        raise ValueError("the allowed values are true and false")
    return word in ("true", "yes", "on", "1")


def parse_name(value: Any, allowed: Sequence[str]) -> str:
    """The allowed name that ``value`` spells, whatever its case, spaces, dashes and underscores."""
    for name in allowed:
        if isinstance(value, str) and letters_of(value) == letters_of(name):
            return name
    raise ValueError(f"the allowed values are {', '.join(allowed)}")


def letters_of(name: str) -> str:
    return re.sub(r"[\s_.-]", "", name).lower()
