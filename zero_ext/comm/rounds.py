"""Who talks to whom in a collective. Members are positions in their group, from 0 to ``size - 1``.

Every collective uses the same edges, from a member to those 1, 2, 4, ... places after it. So a member has
``ceil(log2(size))`` connections in each direction, and a collective takes at most that many rounds.
"""

from typing import NamedTuple


class Round(NamedTuple):
    target: int
    source: int


def dissemination(member: int, size: int) -> list[Round]:
    """If each round passes on all that a member has heard, everyone has heard from everyone at the end.

    Some are heard twice unless ``size`` is a power of two, which does not change a maximum or a union.
    """
    return [Round((member + step) % size, (member - step) % size) for step in _steps(size)]


def broadcast_tree(member: int, root: int, size: int) -> tuple[int | None, list[int]]:
    """The member's parent, which is None for the root, and its children."""
    distance = (member - root) % size
    parent = (member - (1 << (distance.bit_length() - 1))) % size if distance else None
    return parent, [(member + step) % size for step in _steps(size) if distance < step < size - distance]


def members_in(mask: int) -> list[int]:
    """The positions of the bits that are set."""
    return [position for position, bit in enumerate(reversed(bin(mask))) if bit == "1"]


def _steps(size: int) -> list[int]:
    return [1 << power for power in range((size - 1).bit_length())]
