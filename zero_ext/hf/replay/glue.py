"""Every stage runs the glue, so stages that share a rank must not share what the glue's modules keep."""

from collections.abc import Iterator
from contextlib import contextmanager

from torch import nn

from zero_ext.budget.snapshot import Backup, Snapshot
from zero_ext.hf.replay.anatomy import Anatomy

_COPIED = 2**20  # elements


class PrivateGlue:
    """For one stage and one step. A rank's last stage has none: it runs the most glue, and its changes stay."""

    def __init__(self, anatomy: Anatomy) -> None:
        self._modules = dict(_outside(anatomy.model, "", set(anatomy.blocks.values())))
        self._own: Backup | None = None

    @contextmanager
    def in_place(self) -> Iterator[None]:
        shared = self._backup()
        self._restore(self._own or shared)
        try:
            yield
        finally:
            self._own = self._backup()
            self._restore(shared)

    def _restore(self, backup: Backup) -> None:
        """Transformers hooks the layers in the first pass that needs it. Those hooks stay, so its note of them must."""
        hooked = [module for module in self._modules.values() if vars(module).get("_output_capturing_hooks_installed")]
        backup.restore()
        for module in hooked:
            module._output_capturing_hooks_installed = True  # type: ignore[assignment]

    def _backup(self) -> Backup:
        snapshot = Snapshot(self._modules, follows_code=False)
        return Backup(snapshot, lambda tensor: tensor.clone() if tensor.numel() <= _COPIED else None)


def _outside(module: nn.Module, name: str, blocks: set[nn.Module]) -> Iterator[tuple[str, nn.Module]]:
    yield name, module
    for key, child in module.named_children():
        if child not in blocks:
            yield from _outside(child, f"{name}.{key}", blocks)
