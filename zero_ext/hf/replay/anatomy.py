"""Finds a model's list of layers, and the other modules that hold weights. It needs neither ranks nor weights.

A *block* is a module that runs whole on one stage: a layer, the embedding, a vision tower, the head.
*Glue* is the code that calls the blocks. A *position* says how far a forward pass has come: 0 before
the layers, ``n + 1`` from the start of layer ``n``, and one more from the first block after the last layer.
"""

import contextlib
import inspect
import itertools
from collections.abc import Iterator, Sequence
from typing import Any

from torch import nn

from zero_ext.errors import ConfigError
from zero_ext.hf.pieces import base_of

_CONTAINERS = (nn.ModuleList, nn.ModuleDict, nn.ParameterList, nn.ParameterDict)


class SplitError(ConfigError):
    """A model, or the path that a batch takes through it, cannot be split exactly."""


class Anatomy:
    def __init__(self, model: Any) -> None:
        self.model = model
        self.base = base_of(model)
        if getattr(self.base.config, "is_encoder_decoder", False):
            raise SplitError('It is an encoder-decoder, which only "schedule": "ring" splits.')
        self.layers_name, self.layers = find_layers(model, self.base)
        self.path, self.decoder = _path_to(model, self.layers_name), caller_of(model, self.layers_name)
        self.layer_numbers = {f"{self.layers_name}.{key}": n for n, key in enumerate(self.layers._modules)}
        self.blocks: dict[str, nn.Module] = {name: self.layers[number] for name, number in self.layer_numbers.items()}
        if len(set(self.blocks.values())) < len(self.layers):
            raise SplitError(f"Its list of layers, {self.layers_name}, holds one module several times.")
        seen = {self.layers, *self.layers}
        self.blocks.update(self._other_blocks(model, "", seen))
        self.fixed_arguments = _fixed_arguments(self.base)

    @property
    def head_position(self) -> int:
        return len(self.layers) + 1

    def _other_blocks(self, parent: nn.Module, prefix: str, seen: set[Any]) -> Iterator[tuple[str, nn.Module]]:
        for name, child in parent.named_children():
            if child in seen or next(child.parameters(), None) is None:
                continue
            seen.add(child)
            if child in self.path or isinstance(child, _CONTAINERS) or type(child).forward is nn.Module.forward:
                yield from self._other_blocks(child, f"{prefix}{name}.", seen)
            else:
                yield prefix + name, child


def positions_of(partition: Sequence[int]) -> list[range]:
    """Each stage's positions. The first has what comes before the layers, and the last has the head."""
    starts = [0, *(sum(partition[:stage]) + 1 for stage in range(1, len(partition))), sum(partition) + 2]
    return [range(start, stop) for start, stop in itertools.pairwise(starts)]


def _path_to(model: nn.Module, name: str) -> list[nn.Module]:
    steps = name.split(".")
    return [model.get_submodule(".".join(steps[:depth])) for depth in range(len(steps))]


def caller_of(model: nn.Module, layers_name: str) -> nn.Module:
    """The module whose ``forward`` goes through that list of layers."""
    return next(module for module in reversed(_path_to(model, layers_name)) if not isinstance(module, _CONTAINERS))


def find_layers(model: nn.Module, base: Any) -> tuple[str, Any]:
    """The text decoder's heaviest list of modules, if possible one as long as the config says."""
    in_decoder: set[nn.Module] = set()
    with contextlib.suppress(AttributeError, NotImplementedError):
        in_decoder.update(base.get_decoder().modules())
    depth = getattr(base.config.get_text_config(), "num_hidden_layers", None)

    def merit(candidate: tuple[str, Any]) -> tuple[bool, bool, int]:
        layers = candidate[1]
        return layers in in_decoder, len(layers) == depth, sum(weight.numel() for weight in layers.parameters())

    if not (candidates := list(outermost_lists(model, ""))):
        raise SplitError("It keeps its layers in no ModuleList.")
    return max(candidates, key=merit)


def outermost_lists(parent: nn.Module, prefix: str) -> Iterator[tuple[str, Any]]:
    for name, child in parent.named_children():
        if not isinstance(child, nn.ModuleList | nn.Sequential):
            yield from outermost_lists(child, f"{prefix}{name}.")
        elif next(child.parameters(), None) is not None:
            yield prefix + name, child


def _fixed_arguments(base: Any) -> dict[str, Any]:
    """Training needs no cache of keys and values, which would pin memory and travel between the stages."""
    named = "use_cache" in inspect.signature(base.forward).parameters
    fixed = {"use_cache": False} if named or getattr(base.config.get_text_config(), "use_cache", False) else {}
    return fixed if getattr(base.config, "return_dict", True) else {**fixed, "return_dict": True}
