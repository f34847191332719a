"""Transformers' caches as the ring sees them: a few tables, with an entry for each layer."""

import copy
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from transformers import cache_utils

from zero_ext.ring.calls.trial import Refusal
from zero_ext.ring.library import Table

_PLAIN = (cache_utils.DynamicCache, cache_utils.StaticCache)
_ENTRY_NAMES = ("CacheLayerMixin", "LinearAttentionCacheLayerMixin", "DummyLayer")
_ENTRIES = tuple(getattr(cache_utils, name) for name in _ENTRY_NAMES if hasattr(cache_utils, name))


class SomeLayers:
    """Stands for a cache's list of layers on an owner, which has only the entries of the layer that is running."""

    def __init__(self, length: int) -> None:
        self.length = length
        self.entries: dict[int, Any] = {}

    def __len__(self) -> int:
        return self.length

    def __contains__(self, index: int) -> bool:
        return index in self.entries

    def __getitem__(self, index: int) -> Any:
        if type(index) is not int or index not in self.entries:
            raise Refusal("it reads another layer's cache")
        return self.entries[index]

    def __setitem__(self, index: int, entry: Any) -> None:
        self.entries[index] = entry
        if index >= self.length:
            self.length = index + 1

    def append(self, entry: Any) -> None:
        raise Refusal("it adds an entry to the cache that is not its own")

    def clear(self) -> None:
        self.entries = {}


def is_cache(value: Any) -> bool:
    """A model's own kind of cache may keep anything anywhere, so its layers run on their callers."""
    kind = type(value)
    if kind is cache_utils.EncoderDecoderCache:
        return is_cache(value.self_attention_cache) and is_cache(value.cross_attention_cache)
    return kind in _PLAIN and not value.offloading


def may_copy(kind: type) -> bool:
    return kind in (*_PLAIN, cache_utils.EncoderDecoderCache, SomeLayers) or issubclass(kind, _ENTRIES)


def hollow(cache: Any) -> Any:
    twin = copy.copy(cache)
    if type(cache) is cache_utils.EncoderDecoderCache:
        twin.self_attention_cache = hollow(cache.self_attention_cache)
        twin.cross_attention_cache = hollow(cache.cross_attention_cache)
        twin.is_updated = {}
    else:
        twin.layers = SomeLayers(len(_unwatched(cache.layers)))
    return twin


def tables(cache: Any, keys: tuple[int, ...]) -> list[Table]:
    if type(cache) is cache_utils.EncoderDecoderCache:
        return [*tables(cache.self_attention_cache, keys), *tables(cache.cross_attention_cache, keys), cache.is_updated]
    layers = _unwatched(cache.layers)
    while keys and cache.layer_class_to_replicate is not None and len(layers) <= keys[-1]:
        layers.append(cache.layer_class_to_replicate())
    return [layers]


@contextmanager
def watching(cache: Any, on_use: Callable[[], None]) -> Iterator[None]:
    if type(cache) is cache_utils.EncoderDecoderCache:
        with watching(cache.self_attention_cache, on_use), watching(cache.cross_attention_cache, on_use):
            yield
        return
    before = cache.layers
    cache.layers = _Watched(_unwatched(before), on_use)
    try:
        yield
    finally:
        cache.layers = before


class _Watched:
    """A cache's list of layers while some of them have been recorded and not yet run."""

    def __init__(self, layers: list[Any], on_use: Callable[[], None]) -> None:
        self.layers = layers
        self._on_use = on_use

    def _current(self) -> list[Any]:
        self._on_use()
        return self.layers

    def __len__(self) -> int:
        return len(self.layers)

    def __getitem__(self, index: Any) -> Any:
        return self._current()[index]

    def __setitem__(self, index: Any, entry: Any) -> None:
        self._current()[index] = entry

    def __iter__(self) -> Iterator[Any]:
        return iter(self._current())

    def __getattr__(self, name: str) -> Any:
        return getattr(self._current(), name)


def _unwatched(layers: Any) -> Any:
    return layers.layers if type(layers) is _Watched else layers
