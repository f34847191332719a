"""The ring's questions, answered for a model that has Transformers models in it."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from typing import Any

import torch
import transformers
from torch import nn
from transformers.modeling_layers import GradientCheckpointingLayer
from transformers.utils import output_capturing

from zero_ext import quantized
from zero_ext.errors import ConfigError
from zero_ext.hf import deferred, quantizing
from zero_ext.hf.budget import architecture_of
from zero_ext.hf.ring import cache
from zero_ext.patching import overridden
from zero_ext.ring.layers import Stack
from zero_ext.ring.library import Checkpointing, Collected, Library

_ON_THE_CALLER = ("hidden_states", "_hidden_states_layers")  # their hooks are on the layers, and not inside them


def pretrained_in(model: nn.Module) -> list[Any]:
    return [module for module in model.modules() if isinstance(module, transformers.PreTrainedModel)]


class TransformersLibrary(Library):
    ignored_settings = frozenset(
        {"gradient_checkpointing", "_name_or_path", "_is_hf_initialized", "_output_capturing_hooks_installed"}
        | {"architectures", "transformers_version", "dtype"}  # which the rank that saves the model writes
    )
    is_cache = staticmethod(cache.is_cache)
    may_copy = staticmethod(cache.may_copy)
    hollow = staticmethod(cache.hollow)
    tables = staticmethod(cache.tables)
    watching = staticmethod(cache.watching)

    def __init__(self, model: nn.Module) -> None:
        self._models = pretrained_in(model)
        self._packed_layers = {layer.weight: layer for layer in quantized.layers_of(model).values()}
        for inner in self._models:
            if quantizer := getattr(inner, "hf_quantizer", None):
                quantizing.check_method(quantizer.quantization_config)
        for name, module in model.named_modules():
            if not quantized.is_supported(module):
                raise ConfigError(
                    f"{name} is a quantized {type(module).__name__}, or one that trains. zero_ext.pipeline.stages "
                    "takes only frozen Linear4bit and Linear8bitLt layers, and frozen experts."
                )

    def is_unread(self, weight: torch.Tensor) -> bool:
        return isinstance(weight, deferred.Deferred)

    def load(self, model: nn.Module, names: Sequence[str], device: torch.device, dtype: torch.dtype | None) -> None:
        for name in names:
            weight = model.get_parameter(name)
            if quantized.is_packed(weight):
                quantizing.place(self._packed_layers[weight], device)
            elif isinstance(weight, deferred.Deferred):
                deferred.settle(weight, device, dtype or weight.dtype)

    def active_share(self, model: nn.Module) -> float:
        return min((architecture_of(inner, []).active_experts or 1.0 for inner in self._models), default=1.0)

    def shared_objects(self, model: nn.Module) -> list[Any]:
        configs = (vars(module).get("config") for module in model.modules())
        return list(
            {id(config): config for config in configs if isinstance(config, transformers.PretrainedConfig)}.values()
        )

    def is_own_hook(self, hook: object) -> bool:
        return getattr(hook, "__module__", None) == output_capturing.__name__

    def is_offloading(self, pack_hook: Callable[..., Any]) -> bool:
        is_trls = getattr(pack_hook, "__qualname__", "").startswith("OffloadActivations.")
        return is_trls or super().is_offloading(pack_hook)

    @contextmanager
    def around_stack(self, stack: Stack) -> Iterator[Checkpointing]:
        """Older models checkpoint their layers in the module that calls them."""
        switches = {
            layer: layer.module if isinstance(layer.module, GradientCheckpointingLayer) else stack.caller
            for layer in stack.layers
        }
        is_on = {module for module in set(switches.values()) if _checkpoints(module)}
        if not is_on:
            yield Checkpointing()
            return
        numbers = frozenset(layer.number for layer, module in switches.items() if module in is_on)
        with ExitStack() as cleanup:
            for module in is_on:
                cleanup.enter_context(overridden(module, gradient_checkpointing=False))
            yield Checkpointing(numbers, any(map(_offloads, is_on)))

    def around_layer(self, module: nn.Module) -> AbstractContextManager[None]:
        return overridden(module, gradient_checkpointing=False) if _checkpoints(module) else nullcontext()

    def collecting(self) -> tuple[str, ...]:
        collected = output_capturing._active_collector.get()
        return tuple(kind for kind in collected if kind not in _ON_THE_CALLER) if collected else ()

    @contextmanager
    def collect(self, stack: Stack, kinds: tuple[str, ...]) -> Iterator[Collected]:
        collected: Collected = {kind: [] for kind in kinds}
        token = output_capturing._active_collector.set(collected)
        try:
            yield collected
        finally:
            output_capturing._active_collector.reset(token)

    def prepare_collecting(self, stack: Stack) -> None:
        home = next(inner for inner in reversed(self._models) if stack.caller in set(inner.modules()))
        if not getattr(home, "_output_capturing_hooks_installed", False):
            output_capturing.maybe_install_capturing_hooks(home)

    def collected(self) -> Collected | None:
        return output_capturing._active_collector.get()

    def deliver(self, collected: Collected) -> None:
        own = output_capturing._active_collector.get()
        if own is None and any(collected.values()):
            raise ConfigError(
                f"The model has returned before its layers gave their {next(iter(collected))}. "
                'Set zero_ext.pipeline.move to "weights".'
            )
        for kind, tensors in collected.items() if own else ():
            own[kind] += tensors

    def cache_keys(self, module: nn.Module) -> tuple[int, ...]:
        found = (getattr(part, "layer_idx", None) for part in module.modules())
        return tuple(sorted({index for index in found if type(index) is int}))


def _checkpoints(module: nn.Module) -> bool:
    is_on = vars(module).get("gradient_checkpointing") and "_gradient_checkpointing_func" in vars(module)
    return bool(is_on and module.training and type(module).__module__.partition(".")[0] != "diffusers")


def _offloads(module: Any) -> bool:
    """``activation_checkpointing_enable(offload=True)`` leaves no other trace than a function around torch's."""
    function = getattr(module._gradient_checkpointing_func, "func", None)
    return "save_on_cpu" in getattr(getattr(function, "__code__", None), "co_names", ())
