"""A saved tensor that may lie in pieces in several files."""

import math
from collections.abc import Callable, Iterator
from typing import NamedTuple

import torch

from zero_ext.checkpoint.saved.files import Files


class SavedTensor(NamedTuple):
    """``pieces(start, size)`` opens only the files that hold those elements of the flattened tensor, and reads none."""

    shape: tuple[int, ...]
    pieces: Callable[[int, int], list[torch.Tensor]]

    @classmethod
    def of(cls, tensor: torch.Tensor) -> "SavedTensor":
        return cls(tuple(tensor.shape), lambda start, size: [tensor.detach().reshape(-1)[start : start + size]])

    def all_pieces(self) -> list[torch.Tensor]:
        return self.pieces(0, math.prod(self.shape))

    def read(self, files: Files, dtype: torch.dtype | None = None) -> torch.Tensor:
        pieces = self.all_pieces()
        whole = torch.empty(self.shape, dtype=dtype or (pieces[0].dtype if pieces else None))
        files.copy(pieces, whole.view(-1))
        return whole


def cut(start: int, size: int, length: int) -> Iterator[tuple[int, int, int]]:
    """Lay a range over partitions of ``length``: each partition's number, the offset in it and the element count."""
    end = start + size
    while start < end:
        number, offset = divmod(start, length)
        count = min(length - offset, end - start)
        yield number, offset, count
        start += count
