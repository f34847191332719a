"""Every stage runs the glue, so stages that share a rank must not share what the glue's modules keep."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

from torch import nn

from zero_ext.hf.split.anatomy import Anatomy
from zero_ext.pipe.runtime.snapshot import Backup, Snapshot

_COPIED = 2**20  # elements


class PrivateGlue:
    """For one stage and one step. A rank's last stage has none: it runs the most glue, and its changes stay."""

    def __init__(self, anatomy: Anatomy, blocks_on_rank: Iterable[str]) -> None:
        self._roots: dict[str, Any] = dict(_outside(anatomy.model, "", set(anatomy.blocks.values())))
        # Transformers hooks the layers in the first pass that needs it, and notes that in the glue.
        for block in blocks_on_rank:
            for name, module in anatomy.blocks[block].named_modules(prefix=block):
                self._roots |= {f"{name} before": module._forward_pre_hooks, f"{name} after": module._forward_hooks}
        self._own: Backup | None = None

    @contextmanager
    def in_place(self) -> Iterator[None]:
        shared = self._backup()
        if self._own is not None:
            self._own.restore()
        try:
            yield
        finally:
            self._own = self._backup()
            shared.restore()

    def _backup(self) -> Backup:
        snapshot = Snapshot(self._roots, follows_code=False)
        return Backup(snapshot, lambda tensor: tensor.clone() if tensor.numel() <= _COPIED else None)


def _outside(module: nn.Module, name: str, blocks: set[nn.Module]) -> Iterator[tuple[str, nn.Module]]:
    yield name, module
    for key, child in module.named_children():
        if child not in blocks:
            yield from _outside(child, f"{name}.{key}", blocks)
