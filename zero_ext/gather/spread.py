"""Parameters that lie whole on some of the ranks, as a ring's do. The ring supplies the block that gathers them."""

import weakref
from collections.abc import Iterable
from contextlib import AbstractContextManager
from typing import Any, Protocol

import torch
from torch.utils.weak import WeakIdKeyDictionary

_keepers = WeakIdKeyDictionary()


class Keeper(Protocol):
    def gathered(self, tensors: list[Any], modifier_rank: int | None, settings: Any) -> AbstractContextManager[None]:
        """``settings`` are those of the ``gather`` section, with the block's own."""


def register(tensors: Iterable[torch.Tensor], keeper: Keeper) -> None:
    """It lasts as long as someone else holds ``keeper``."""
    _keepers.update((tensor, weakref.ref(keeper)) for tensor in tensors)


def by_keeper(tensors: Iterable[torch.Tensor]) -> tuple[dict[Keeper, list[torch.Tensor]], Iterable[torch.Tensor]]:
    """Those that a keeper must gather, and the rest."""
    if not _keepers:
        return {}, tensors
    kept: dict[Keeper, list[torch.Tensor]] = {}
    rest = []
    for tensor in tensors:
        keeper = reference() if (reference := _keepers.get(tensor)) else None
        if keeper is None:
            rest.append(tensor)
        else:
            kept.setdefault(keeper, []).append(tensor)
    return kept, rest
