"""Quantized weights that stay in their files. Each is read, and quantized if need be, by the rank that keeps it."""

import copy
import functools
import math
from collections.abc import Callable, Mapping
from typing import Any

import torch
from transformers.pytorch_utils import Conv1D

from zero_ext import comm, quantized
from zero_ext.errors import ConfigError, ZeroExtError
from zero_ext.expert_stacks import Stack, pack
from zero_ext.hf import deferred, stored


def settings_of(config: Any) -> Mapping[str, Any]:
    """``config`` is a model's ``quantization_config``, as an object or a dict."""
    return config if isinstance(config, Mapping) else vars(config)


def method_of(config: Any) -> str:
    settings = settings_of(config)
    is_bitsandbytes = settings.get("load_in_4bit") or settings.get("load_in_8bit")
    method = settings.get("quant_method", "bitsandbytes" if is_bitsandbytes else "an unnamed method")
    return getattr(method, "value", method)


def check_method(config: Any) -> None:
    method = method_of(config)
    if method != "bitsandbytes":
        raise ConfigError(
            f"The model is quantized with {method}, and zero_ext loads, splits and merges only bitsandbytes' 4 and "
            "8 bits. Start from the unquantized model with a BitsAndBytesConfig, or train this one without stages."
        )
    if settings_of(config).get("llm_int8_has_fp16_weight"):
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


@functools.lru_cache(maxsize=1)
def _quantize(make: Callable[[], Any]) -> list[torch.Tensor]:
    """A weight and its scales are asked for one after the other."""
    weight = make()
    return [weight.data, *quantized.scales_of(weight)]


def defer_quantizing(layer: Any, load: Callable[[], torch.Tensor], dtype: torch.dtype) -> None:
    """``load`` gives the weight unquantized, and ``dtype`` is what it is rounded to first."""
    kind = type(layer.weight)
    options = _options_of(layer.weight)
    is_transposed = issubclass(layer.source_cls, Conv1D)

    def make() -> Any:
        """On the accelerator, as Transformers does it."""
        value = (load().T if is_transposed else load()).to(dtype)
        return kind(value, requires_grad=False, **options).to(comm.accelerator_device())

    _defer(layer, make, dtype)


def defer_packing(stack: Stack, open_reader: Callable[[], Callable[[int, int], torch.Tensor]]) -> None:
    """The reader gives a range of the stack's experts, unquantized."""
    like = _sample(stack.weight, stack.dtype)
    shape = stack.shape
    _defer(stack, lambda: pack(open_reader(), shape, like, comm.accelerator_device()), stack.dtype)


def _options_of(weight: Any) -> dict[str, Any]:
    return {key: value for key, value in vars(weight).items() if key != "module" and not key.startswith("_")}


def _sample(weight: Any, dtype: torch.dtype) -> Any:
    """A small weight, quantized as this one is to be."""
    return type(weight)(torch.ones(2, weight.blocksize, dtype=dtype), **_options_of(weight)).to("cpu")


def _defer(layer: Any, make: Callable[[], Any], dtype: torch.dtype) -> None:
    """``make`` gives the packed weight, with its scales."""
    shape = quantized.shape_of(layer)

    def part(index: int, size: tuple[int, ...], kind: torch.dtype) -> torch.Tensor:
        return deferred.unread(size, kind, lambda: _quantize(make)[index])

    if not quantized.has_4_bits(layer):
        return _install(layer, part(0, shape, torch.int8), part(1, shape[:1], torch.float32))
    sample = _sample(layer.weight, dtype)
    state = sample.quant_state
    blocks = math.ceil(shape.numel() / state.blocksize)
    state.shape = shape
    state.absmax = part(1, (blocks,), state.absmax.dtype)
    if state.nested:
        state.offset = part(3, (), state.offset.dtype)
        state.state2.absmax = part(4, (math.ceil(blocks / state.state2.blocksize),), state.state2.absmax.dtype)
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
    layer.weight = weight
    if quantized.has_4_bits(layer):
        quantized.set_quant_state(layer, scales)
        vars(weight).update(bnb_quantized=True, quant_storage=weight.dtype, blocksize=scales.blocksize)
    else:
        weight.CB, weight.SCB = weight.detach(), scales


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


def place(layer: Any, device: torch.device) -> None:
    settle(layer.weight, device)
    quantized.place(layer, device)
