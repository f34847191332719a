"""Parameters that lie whole on some of the ranks, as a ring's do. The ring supplies the block that gathers them."""

import weakref
from collections.abc import Iterable
from contextlib import AbstractContextManager
from typing import Any, Protocol

import torch
from torch.utils.weak import WeakIdKeyDictionary

from zero_ext.gather.reports import GatherError

_keepers = WeakIdKeyDictionary()


class Keeper(Protocol):
    @property
    def is_computing(self) -> bool:
        """Whether the ranks are at different points within the model, so that a gather is one layer's own affair."""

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
        keeper = (reference := _keepers.get(tensor)) and reference()
        if keeper is not None and not keeper.is_computing:
            kept.setdefault(keeper, []).append(tensor)
        elif reference and tensor.is_meta:
            when = "its engine has been destroyed" if keeper is None else "a call of the model is under way"
            raise GatherError(f"{tensor.absent_name} lies on another rank of the ring, and {when}.")  # type: ignore[attr-defined]
        else:
            rest.append(tensor)
    return kept, rest
