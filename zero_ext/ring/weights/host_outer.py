"""Under a tight budget the embedding and the head lie in host memory, and are on the device only while in use."""

import functools
from collections.abc import Callable

import torch
from torch import nn

from zero_ext.patching import Patches
from zero_ext.ring.weights import remote
from zero_ext.ring.weights.store import Store


def attach(model: nn.Module, store: Store, patches: Patches) -> None:
    """Any other use uploads the weight too, but once for each operation."""
    outer = {flat for unit in store.units if unit.owner is None for flat in unit.flats if flat.is_on_host}
    for module in model.modules() if outer else ():
        slots = map(store.slot_of, module.parameters(recurse=False))
        if any(slot is not None and slot.flat in outer for slot in slots):
            patches.wrap(module, "forward", functools.partial(_with_uploads, module))


def _with_uploads(module: nn.Module, stock: Callable[..., object], /, *args: object, **kwargs: object) -> object:
    """Autograd frees each copy after its last use."""
    own: dict[str, torch.Tensor] = vars(module)["_parameters"]
    absent = {name: weight for name, weight in own.items() if isinstance(weight, remote.Remote)}
    own.update({name: remote.with_gradient(weight) for name, weight in absent.items()})
    try:
        return stock(*args, **kwargs)
    finally:
        own.update(absent)
