"""Builds a pretrained model without its weights, so that each rank can read its own."""

import dataclasses
import functools
import gc
import os
from collections import defaultdict
from collections.abc import Callable, Iterable
from typing import Any

import torch
import transformers
from deepspeed.accelerator import get_accelerator
from torch import nn
from transformers.integrations import deepspeed as hf_deepspeed
from transformers.models.auto import modeling_auto

from zero_ext import comm, patching, quantized
from zero_ext.errors import ConfigError, ZeroExtError
from zero_ext.hf import deferred, quantizing, stored
from zero_ext.hf.experts import formats, four_bits
from zero_ext.memory import allocators
from zero_ext.wording import listed

_USE_STOCK = "Load the model with Transformers' own from_pretrained; initialize takes a loaded model too."
_PLACING_ARGUMENTS = ("device_map", "gguf_file", "state_dict", "distributed_config", "tp_plan")
_HUB_ARGUMENTS = ("cache_dir", "force_download", "local_files_only", "proxies", "revision", "subfolder", "token")


def from_pretrained(name: str | os.PathLike, *, model_class: Any = None, **kwargs: Any) -> Any:
    """The model that Transformers would load, with each weight left in its file until something needs its values.

    Args:
        name: a model on the hub or a folder, with single or sharded safetensors.
        model_class: by default ``AutoModelForCausalLM``, or ``AutoModelForImageTextToText`` for a model that is none.
        kwargs: as for Transformers' ``from_pretrained``, such as ``dtype``, or a ``quantization_config``
            of bitsandbytes. A folder in MXFP4 or FP8 is dequantized as it is read.
    """
    if given := [key for key in _PLACING_ARGUMENTS if kwargs.get(key) is not None]:
        raise ConfigError(f"zero_ext.hf.from_pretrained leaves placing to initialize, and takes no {given[0]}.")
    wants_info = kwargs.pop("output_loading_info", False)
    config = _config_of(name, kwargs)
    stored_as = config.get("quantization_config") or (config.get("text_config") or {}).get("quantization_config")
    encoding = formats.encoding_of(stored_as)
    if encoding is not None:
        stored_as = None
        if formats.asks_to_dequantize(kwargs.get("quantization_config")):
            del kwargs["quantization_config"]
    for method in filter(None, (stored_as, kwargs.get("quantization_config"))):
        quantizing.check_method(method)
        kwargs["device_map"] = {"": "cpu"}  # or Transformers would put the buffers on a device
    sources: dict[str, stored.Source] = {}
    base = transformers.PreTrainedModel
    load_headers = staticmethod(functools.partial(_load_headers, base._load_pretrained_model, sources, encoding))
    with (
        patching.overridden(base, _load_pretrained_model=load_headers, load_adapter=_refuse_adapter),
        # With a ZeRO-3 config in force, Transformers would shard every weight over all ranks.
        patching.overridden(hf_deepspeed, _hf_deepspeed_config_weak_ref=None),
        formats.taken_for_unquantized(encoding),
    ):
        model, info = (model_class or _class_for(config)).from_pretrained(name, output_loading_info=True, **kwargs)
    if missing := sorted([*info["missing_keys"], *(key for key, *_ in info["mismatched_keys"])]):
        raise ZeroExtError(
            f"{os.fspath(name)} lacks weights that {type(model).__name__} needs: {listed(missing)}. "
            f"If they are to start from random values: {_USE_STOCK}"
        )
    four_bits.defer_experts(model, sources)
    names = {param: key for key, param in model.named_parameters(remove_duplicate=False) if key in sources}
    for param, key in names.items():
        deferred.defer(param, functools.partial(sources[key].read, key))
    return (model, info) if wants_info else model


def materialize(
    model: nn.Module, names: Iterable[str], device: torch.device | str, dtype: torch.dtype | None = None
) -> None:
    """Put these parameters and buffers on ``device`` one by one, the floating-point ones as ``dtype``.

    Each stays the same object.
    """
    known = dict([*model.named_parameters(remove_duplicate=False), *model.named_buffers(remove_duplicate=False)])
    tensors = {known[name]: name for name in names}
    if empty := [name for tensor, name in tensors.items() if tensor.is_meta]:
        raise ConfigError(
            f"{empty[0]} is on the meta device, and no file holds it. Create it on the CPU. For a model that one rank "
            "cannot hold, use zero_ext.hf.from_pretrained."
        )
    if any(isinstance(tensor, deferred.Deferred) for tensor in tensors):
        # What examining the model has freed would otherwise stay resident beneath the weights.
        gc.collect()
        for allocator in allocators.present():
            if isinstance(allocator, allocators.HostHeap):
                allocator.clear()
    packed = {layer.weight: layer for layer in quantized.layers_of(model).values()}
    for tensor in _largest_first(tensors):
        wanted = dtype if dtype is not None and tensor.is_floating_point() else tensor.dtype
        if tensor in packed:
            quantizing.place(packed[tensor], torch.device(device))
        elif isinstance(tensor, deferred.Deferred):
            deferred.settle(tensor, device, wanted)
        else:
            tensor.data = tensor.data.to(device, wanted)


def read_whole(model: nn.Module) -> None:
    """For a model that is not split: make all of its weights ordinary ones."""
    for layer in quantized.layers_of(model).values():
        if isinstance(layer.weight, deferred.Deferred):  # DeepSpeed would move it without its scales
            quantizing.place(layer, comm.accelerator_device())
    for tensor in _largest_first([*model.parameters(), *model.buffers()]):
        if isinstance(tensor, deferred.Deferred):
            deferred.settle(tensor, tensor.device, tensor.dtype)


def _largest_first(tensors: Iterable[torch.Tensor]) -> list[torch.Tensor]:
    """The host holds a weight twice while it is read, so the large ones come while little else has been."""
    return sorted(tensors, key=torch.Tensor.numel, reverse=True)


def _config_of(name: str | os.PathLike, kwargs: dict[str, Any]) -> dict[str, Any]:
    given, options = kwargs.get("config"), {key: kwargs[key] for key in _HUB_ARGUMENTS if key in kwargs}
    base = transformers.PreTrainedConfig
    return given.to_dict() if isinstance(given, base) else base.get_config_dict(given or name, **options)[0]


def _class_for(config: dict[str, Any]) -> Any:
    for auto_class, model_types in (
        (transformers.AutoModelForCausalLM, modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES),
        (transformers.AutoModelForImageTextToText, modeling_auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES),
    ):
        if config.get("model_type") in model_types or auto_class.__name__ in config.get("auto_map", ()):
            return auto_class
    return transformers.AutoModelForCausalLM  # it may know a class that the script registered, or else says why not


def _refuse_adapter(*_: Any, **__: Any) -> None:
    raise ZeroExtError("this is an adapter. Give its base model, and wrap that with PeftModel.from_pretrained.")


def _load_headers(
    stock: Callable[..., Any],
    sources: dict[str, stored.Source],
    encoding: formats.Encoding | None,
    model: Any,
    state_dict: Any,
    checkpoint_files: list[str],
    load_config: Any,
    **kwargs: Any,
) -> Any:
    """Transformers loads meta tensors in place of the weights, so its checks and reports are the usual ones."""
    if not all(os.fspath(file).endswith(".safetensors") for file in checkpoint_files):
        raise ZeroExtError(f"zero_ext.hf.from_pretrained reads only safetensors. {_USE_STOCK}")
    tensors = {key: tensor for file in checkpoint_files for key, tensor in stored.StoredFile(file).tensors().items()}
    if encoding is not None:
        tensors = formats.decoded(tensors, encoding, load_config.dtype)
    mapping = quantizing.without_quantizer(load_config.weight_mapping)
    sources.update(stored.find_sources(model, tensors, mapping))
    _settle_ties(model, sources, tensors)
    packed = _take_packed(model, sources, tensors)
    headers = {key: tensor.header() for key, tensor in tensors.items()}
    on_meta = dataclasses.replace(load_config, device_map={"": "meta"}, weight_mapping=mapping, hf_quantizer=None)
    result = stock(model, headers, None, on_meta, **kwargs)
    for name, (layer, source, own) in packed.items():
        if load_config.hf_quantizer.pre_quantized:
            quantizing.defer_reading(layer, source, own)
        else:
            quantizing.defer_quantizing(layer, functools.partial(source.read, name), load_config.dtype)
        layer._is_hf_initialized = layer.weight._is_hf_initialized = True
        result[0].missing_keys.discard(name)
    model._kernels_device = torch.device(get_accelerator().device_name())  # Transformers has no kernels for meta
    for name, buffer in list(model.named_buffers(remove_duplicate=False)):
        if name in sources:
            value = sources[name].read(name).to(buffer.dtype, copy=True)
            vars(value).update(vars(buffer))  # the mark that keeps Transformers from initialising it
            owner, _, attribute = name.rpartition(".")
            setattr(model.get_submodule(owner), attribute, value)
    return result


def _take_packed(
    model: Any, sources: dict[str, stored.Source], tensors: dict[str, stored.StoredTensor]
) -> dict[str, tuple[Any, stored.Source, dict[str, stored.StoredTensor]]]:
    """Takes the quantized weights out of both tables, each with its layer and all that is stored of it."""
    by_weight, found = defaultdict(list), {}
    for key in tensors:
        by_weight[quantized.weight_name(key)].append(key)
    for path, layer in quantized.layers_of(model).items():
        if source := sources.pop(name := f"{path}.weight", None):
            keys = (key for part, _ in source.parts for key in by_weight.pop(part.key, ()))
            found[name] = layer, source, {key: tensors.pop(key) for key in keys}
    return found


def _settle_ties(model: Any, sources: dict[str, stored.Source], tensors: dict[str, stored.StoredTensor]) -> None:
    """Where both names of a tied weight are stored, Transformers ties them only if their values are equal."""
    for target, origin in list(model.all_tied_weights_keys.items()):
        if target in sources and origin in sources:
            if torch.equal(sources[target].read(target), sources[origin].read(origin)):
                del tensors[sources.pop(target).parts[0][0].key]
            else:
                del model.all_tied_weights_keys[target]
