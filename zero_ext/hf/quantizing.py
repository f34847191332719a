"""Quantized weights that stay in their files. Each is read, and quantized if need be, by the rank that keeps it."""

import copy
import functools
import math
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import torch
from torch import nn
from transformers.pytorch_utils import Conv1D

from zero_ext import comm, quantized
from zero_ext.errors import ConfigError, ZeroExtError
from zero_ext.hf import deferred, stored

_BLOCKS_PER_NESTED_SCALE = 256


def check_method(config: Any) -> None:
    """``config`` is a model's ``quantization_config``, as an object or a dict."""
    settings = config if isinstance(config, Mapping) else vars(config)
    is_bitsandbytes = settings.get("load_in_4bit") or settings.get("load_in_8bit")
    method = settings.get("quant_method", "bitsandbytes" if is_bitsandbytes else "an unnamed method")
    if (method := getattr(method, "value", method)) != "bitsandbytes":
        raise ConfigError(
            f"The model is quantized with {method}, and zero_ext loads, splits and merges only bitsandbytes' 4 and "
            "8 bits. Start from the unquantized model with a BitsAndBytesConfig, or train this one without stages."
        )
    if settings.get("llm_int8_has_fp16_weight"):
        raise ConfigError("zero_ext takes only frozen 8-bit weights. Leave llm_int8_has_fp16_weight out.")


def without_quantizer(transforms: list[Any] | None) -> list[Any]:
    """Transformers' conversions of a checkpoint, less those that put a packed weight together."""
    operations = ((each, getattr(each, "operations", ())) for each in transforms or ())
    return [each for each, steps in operations if not any(hasattr(step, "hf_quantizer") for step in steps)]


class _Unread(deferred.Deferred):
    """A packed weight. Its class also derives from that of a loaded one."""

    def to(self, *args: Any, **kwargs: Any) -> Any:
        if torch.Tensor.to(self, *args, **kwargs) is self:
            return self
        settle(self, self.device)
        return self.to(*args, **kwargs)

    def __reduce_ex__(self, protocol: Any) -> Any:
        settle(self, self.device)
        return self.__reduce_ex__(protocol)

    def __deepcopy__(self, memo: dict[int, Any]) -> torch.Tensor:
        twin = memo[id(self)] = deferred.Deferred.__deepcopy__(self.detach(), memo)  # type: ignore[arg-type]
        twin.__class__ = type(self)
        vars(twin).update(copy.deepcopy(vars(self), memo))
        return twin


class _Recipe(NamedTuple):
    kind: Any
    options: tuple[tuple[str, Any], ...]
    load: Callable[[], torch.Tensor]


@functools.lru_cache(maxsize=1)
def _quantize(recipe: _Recipe) -> list[torch.Tensor]:
    """On the accelerator, as Transformers does it. A weight and its scales are asked for one after the other."""
    weight = recipe.kind(recipe.load(), requires_grad=False, **dict(recipe.options)).to(comm.accelerator_device())
    return [weight.data, *quantized.scales_of(weight)]


def defer_quantizing(layer: Any, load: Callable[[], torch.Tensor], dtype: torch.dtype) -> None:
    """``load`` gives the weight unquantized, and ``dtype`` is what it is rounded to first."""
    old, shape = layer.weight, torch.Size((layer.out_features, layer.in_features))
    options = {key: value for key, value in vars(old).items() if key != "module" and not key.startswith("_")}
    is_transposed = issubclass(layer.source_cls, Conv1D)
    recipe = _Recipe(type(old), tuple(options.items()), lambda: (load().T if is_transposed else load()).to(dtype))

    def part(index: int, size: tuple[int, ...], kind: torch.dtype) -> torch.Tensor:
        return deferred.unread(size, kind, lambda: _quantize(recipe)[index])

    if not quantized.has_4_bits(layer):
        return _install(layer, part(0, shape, torch.int8), part(1, shape[:1], torch.float32))
    sample = type(old)(torch.ones(2, old.blocksize, dtype=dtype), **options).to("cpu")
    state, blocks = sample.quant_state, math.ceil(shape.numel() / old.blocksize)
    state.shape, state.absmax = shape, part(1, (blocks,), state.absmax.dtype)
    if state.nested:
        state.offset = part(3, (), state.offset.dtype)
        state.state2.absmax = part(4, (math.ceil(blocks / _BLOCKS_PER_NESTED_SCALE),), state.state2.absmax.dtype)
    _install(layer, part(0, ((shape.numel() + 1) // (2 * sample.element_size()), 1), sample.dtype), state)


def defer_reading(layer: Any, source: stored.Source, tensors: Mapping[str, stored.StoredTensor]) -> None:
    """For a folder that is already quantized. ``tensors`` has the weight's scales."""
    from bitsandbytes.functional import QuantState

    def unread(tensor: stored.StoredTensor) -> torch.Tensor:
        return deferred.unread(tuple(tensor.shape), tensor.dtype, tensor.read)

    weight = source.parts[0][0]
    scales = {key: tensor for key, tensor in tensors.items() if key != weight.key}
    needed = "absmax" if quantized.has_4_bits(layer) else "SCB"
    if source.converter is not None or not (found := [scales[key] for key in scales if key.endswith(f".{needed}")]):
        raise ZeroExtError(
            f"The config says that the model is quantized, and its files lack the {needed} of {source.name}, or store "
            "that weight in parts. Start from the unquantized model, with a quantization_config."
        )
    if not quantized.has_4_bits(layer):
        return _install(layer, unread(weight), unread(found[0]))
    entries = {key: unread(tensor) if key.endswith("absmax") else tensor.read() for key, tensor in scales.items()}
    _install(layer, unread(weight), QuantState.from_dict(entries, torch.device("cpu")))


def _install(layer: Any, weight: Any, scales: Any) -> None:
    weight.__class__ = quantized.class_with(_Unread, layer.weight.__class__)
    vars(weight).update(vars(layer.weight), _is_param=True)
    if quantized.has_4_bits(layer):
        weight.quant_state = layer.quant_state = scales
        vars(weight).update(bnb_quantized=True, quant_storage=weight.dtype, blocksize=scales.blocksize)
    else:
        weight.CB, weight.SCB = weight.detach(), scales
    layer.weight = weight


def settle(weight: Any, device: torch.device) -> None:
    """Make an unread weight and its scales ordinary ones, on ``device``."""
    if not isinstance(weight, _Unread):
        return
    kind = quantized.original_class(type(weight))
    for tensor in (weight, *quantized.scales_of(weight)):
        if isinstance(tensor, deferred.Deferred):
            deferred.settle(tensor, device, tensor.dtype)
    _quantize.cache_clear()
    weight.__class__ = kind
    if vars(weight).get("CB") is not None:
        vars(weight)["CB"] = weight.data


def place(layer: nn.Module, device: torch.device) -> None:
    settle(layer.weight, device)
    quantized.place(layer, device)
