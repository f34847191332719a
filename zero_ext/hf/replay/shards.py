"""A model that was built under ``zero.Init`` is sharded over all ranks. Each stage takes its weights back whole."""

from collections.abc import Container
from typing import Any

import torch

from zero_ext.tensors import become
from zero_ext.zero3 import unsharding
from zero_ext.zero3.params import is_sharded


class SetAsideShards:
    """Within the block the sharded parameters are plain ones on the meta device. An error puts them back."""

    def __init__(self, model: torch.nn.Module) -> None:
        self._sharded: list[Any] = [weight for weight in model.parameters() if is_sharded(weight)]
        self._states: dict[torch.Tensor, tuple[torch.Tensor, dict[str, Any]]] = {}
        for weight in self._sharded:
            unsharding.check(weight)

    def __enter__(self) -> "SetAsideShards":
        for weight in self._sharded:
            other = torch.empty(weight.ds_shape, dtype=weight.dtype, device="meta")
            become(weight, other := torch.nn.Parameter(other, weight.requires_grad))
            self._states[weight] = other, dict(vars(weight))
            vars(weight).clear()
        return self

    def __exit__(self, *_: Any) -> None:
        while self._states:
            weight, (original, attributes) = self._states.popitem()
            become(weight, original)
            vars(weight).update(attributes)

    def gather(self, wanted: Container[torch.Tensor], device: torch.device, home: torch.device) -> None:
        """Collective. One parameter at a time, so a rank holds its own, at ``home``, and one more."""
        for weight in self._sharded:
            whole = unsharding.whole_from(weight, self._states.pop(weight)[1], device)
            if weight in wanted:
                become(weight, torch.nn.Parameter(whole.to(home), weight.requires_grad))
