"""What the caller of a layer and its owner need alike to read each other's messages."""

import itertools
from collections.abc import Callable
from typing import Any

import torch
from deepspeed.accelerator import get_accelerator
from transformers import PretrainedConfig
from transformers.utils import output_capturing

from zero_ext.hf.replay import values
from zero_ext.hf.replay.anatomy import SplitError


class SharedObjects:
    """The model's modules and configs, which every rank has. A message names them by number."""

    def __init__(self, model: torch.nn.Module) -> None:
        modules = list(model.modules())
        configs = (vars(module).get("config") for module in modules)
        found = itertools.chain(modules, (config for config in configs if isinstance(config, PretrainedConfig)))
        self._objects = list({id(item): item for item in found}.values())
        self._numbers = {id(item): number for number, item in enumerate(self._objects)}

    def encode(self, value: Any, encode_tensor: Callable[[torch.Tensor], Any], reached: Any = None) -> list[Any]:
        """``reached`` is the ``Arguments`` of ``value``, if they are at hand."""
        objects = (reached or values.Arguments(value)).objects
        numbers = [self._numbers[id(item)] for item in objects if id(item) in self._numbers]
        try:
            return [numbers, values.encode(value, self._known(numbers), encode_tensor)]
        except values.NotPortable as error:
            raise SplitError(f"A layer takes or gives a {error}, which cannot be sent to another rank.") from None

    def decode(self, code: list[Any], decode_tensor: Callable[..., torch.Tensor], device: torch.device) -> Any:
        return values.decode(code[1], self._known(code[0]), decode_tensor, device)

    def _known(self, numbers: list[int]) -> values.Arguments:
        known = values.Arguments()
        for number in numbers:
            known.add(self._objects[number])
        return known


def collector() -> dict[str, Any] | None:
    """Hooks inside a layer add attentions and router logits to this, if the caller has asked for them."""
    return output_capturing._active_collector.get()


def random_state(device: torch.device) -> torch.Tensor:
    """It travels with each request and comes back, so dropout draws what it would have drawn on the caller's rank."""
    return torch.get_rng_state() if device.type == "cpu" else get_accelerator().get_rng_state()


def set_random_state(state: torch.Tensor, device: torch.device) -> None:
    torch.set_rng_state(state) if device.type == "cpu" else get_accelerator().set_rng_state(state)
