"""Sizes in bytes, as people write and read them."""

import re
from typing import Any

from pydantic import ByteSize, TypeAdapter, ValidationError

from zero_ext.errors import ConfigError


class _Size(ByteSize):
    # Pydantic's own pattern stops where it can go no further, and so reads "1,5 GB" as one byte.
    byte_string_pattern = r"^\s*([\d_.]+(?:[eE]\+?\d+)?)\s*([A-Za-z]+)?\s*$"
    byte_string_re = re.compile(byte_string_pattern)
    byte_sizes = ByteSize.byte_sizes | {"bytes": 1, "ki": 2**10, "mi": 2**20, "gi": 2**30, "ti": 2**40}


_SIZE = TypeAdapter(_Size)


def parse_bytes(value: Any) -> int:
    """``MB`` is 10^6 bytes and ``MiB`` is 2^20."""
    try:
        size = int(_SIZE.validate_python(str(value)))
    except ValidationError:
        size = 0
    if size < 1:
        raise ValueError('give a positive size, such as 64000000, "64 MB" or "64MiB"')
    return size


def size_argument(name: str, value: int | str) -> int:
    """``value`` in bytes, or an error that names the argument."""
    try:
        return parse_bytes(value)
    except ValueError as error:
        raise ConfigError(f"{name}={value!r} is not valid: {error}.") from None


def format_bytes(size: float) -> str:
    return ByteSize(round(size)).human_readable(separator=" ")
