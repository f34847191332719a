"""What the ring asks of the library that a model comes from. The defaults suit a plain PyTorch module."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any, NamedTuple

import torch
from torch import nn

from zero_ext import quantized
from zero_ext.ring.layers import Stack

Table = Any  # a list or a dict in a cache, with one entry for each layer
Collected = dict[str, list[torch.Tensor]]


class Checkpointing(NamedTuple):
    """The layers that the model would recompute, by their numbers, and whether their inputs are to wait on the host."""

    layers: frozenset[int] = frozenset()
    offloads: bool = False


class Library:
    ignored_settings: frozenset[str] = frozenset()  # attributes that may differ between ranks with no effect

    def is_unread(self, weight: torch.Tensor) -> bool:
        """Whether its values are still in a file, so that every rank finds the same ones there."""
        return False

    def load(self, model: nn.Module, names: Sequence[str], device: torch.device, dtype: torch.dtype | None) -> None:
        """Make these unread or quantized weights ordinary ones, on ``device``."""
        for name in names:
            quantized.place(model.get_submodule(name.rpartition(".")[0]), device)

    def active_share(self, model: nn.Module) -> float:
        """Of a layer's experts, those that one token passes through."""
        return 1.0

    def shared_objects(self, model: nn.Module) -> list[object]:
        """What every rank has beside the modules, and a layer may read or take as an argument, such as a config."""
        return []

    def is_own_hook(self, hook: object) -> bool:
        """Whether it gives the same result on any rank."""
        return False

    def is_offloading(self, pack_hook: Callable[..., object]) -> bool:
        """Whether this hook for saved tensors moves them to the host."""
        return getattr(pack_hook, "__qualname__", "").startswith("save_on_cpu.")

    def around_stack(self, stack: Stack) -> AbstractContextManager[Checkpointing]:
        """Switches the model's own checkpoints off, since no checkpoint may enclose a transfer."""
        return nullcontext(Checkpointing())

    def around_layer(self, module: nn.Module) -> AbstractContextManager[None]:
        """The same for one layer, when it runs for another rank or is recomputed."""
        return nullcontext()

    # Hooks inside a layer may collect tensors for the call's result, such as router logits.

    def collecting(self) -> tuple[str, ...]:
        """The kinds that this call asks for."""
        return ()

    @contextmanager
    def collect(self, stack: Stack, kinds: tuple[str, ...]) -> Iterator[Collected]:
        """Within the block, the layers' hooks add to the result, and not to this rank's own call."""
        yield {}

    def prepare_collecting(self, stack: Stack) -> None:
        """An owner may be asked to collect before its own calls ever have."""

    def collected(self) -> Collected | None:
        """What this rank's own call has so far."""
        return None

    def deliver(self, collected: Collected) -> None:
        """Add what an owner has collected to this rank's call."""

    # A cache has an entry for each layer, which stays on the rank that runs the layer.

    def is_cache(self, value: object) -> bool:
        return False

    def may_copy(self, kind: type) -> bool:
        """Whether an object of this class is no more than its attributes, as a cache and its entries are."""
        return False

    def hollow(self, cache: Any) -> Any:
        """A copy whose tables are empty."""
        return cache

    def tables(self, cache: Any, keys: tuple[int, ...]) -> list[Table]:
        """A cache that grows gets the entries that a layer with these ``keys`` would add itself."""
        return []

    def cache_keys(self, module: nn.Module) -> tuple[int, ...]:
        """The entries of each table that this layer uses."""
        return ()

    def watching(self, cache: Any, on_use: Callable[[], None]) -> AbstractContextManager[None]:
        """Within the block, ``on_use`` is called before the model's own code reads the cache."""
        return nullcontext()
