"""Builds a pretrained model without its weights, so that each rank can read its own."""

import dataclasses
import functools
import gc
import importlib.util
import os
from collections.abc import Callable, Iterable
from typing import Any

import torch
import transformers
from deepspeed.accelerator import get_accelerator
from torch import nn
from transformers.integrations import deepspeed as hf_deepspeed

from zero_ext import patching
from zero_ext.errors import ConfigError, ZeroExtError
from zero_ext.hf import stored
from zero_ext.memory import allocators

_USE_STOCK = "Load the model with Transformers' own from_pretrained; initialize takes a loaded model too."
_PLACING_ARGUMENTS = ("device_map", "quantization_config", "gguf_file", "state_dict", "distributed_config", "tp_plan")


def from_pretrained(name: str | os.PathLike, *, model_class: Any = None, **kwargs: Any) -> Any:
    """The model that Transformers would load, with its parameters on the meta device. ``initialize`` reads them.

    Args:
        name: a model on the hub or a folder, with single or sharded safetensors.
        model_class: by default ``AutoModelForCausalLM``, or ``AutoModelForImageTextToText`` for a model that is none.
        kwargs: as for Transformers' ``from_pretrained``, such as ``dtype`` or ``revision``.
    """
    if given := [key for key in _PLACING_ARGUMENTS if kwargs.get(key) is not None]:
        raise ConfigError(f"zero_ext.hf.from_pretrained leaves placing to initialize, and takes no {given[0]}.")
    wants_info = kwargs.pop("output_loading_info", False)
    sources: dict[str, stored.Source] = {}
    base = transformers.PreTrainedModel
    load_headers = staticmethod(functools.partial(_load_headers, base._load_pretrained_model, sources))
    with (
        patching.overridden(base, _load_pretrained_model=load_headers),
        # With a ZeRO-3 config in force, Transformers would shard every weight over all ranks.
        patching.overridden(hf_deepspeed, _hf_deepspeed_config_weak_ref=None),
    ):
        model, info = _build(name, model_class, output_loading_info=True, **kwargs)
    if missing := sorted(info["missing_keys"]):
        more = f" and {len(missing) - 5} more" if len(missing) > 5 else ""
        raise ZeroExtError(
            f"{os.fspath(name)} lacks weights that {type(model).__name__} needs: {', '.join(missing[:5])}{more}. "
            f"If they are to start from random values: {_USE_STOCK}"
        )
    stored.record_origins(model, sources)
    model.resize_token_embeddings = functools.partial(_resize_token_embeddings, model)
    if importlib.util.find_spec("peft"):
        from zero_ext.hf import adapter_init

        adapter_init.watch_peft()
    return (model, info) if wants_info else model


def is_deferred(model: nn.Module) -> bool:
    """Whether ``model`` has weights that ``from_pretrained`` left for later."""
    return bool(stored.unread(model))


def materialize(model: nn.Module, names: Iterable[str], device: torch.device | str) -> None:
    """Put these parameters on ``device``, reading those that are on the meta device. Each stays the same object."""
    params, unread = dict(model.named_parameters(remove_duplicate=False)), stored.unread(model)
    wanted = {params[name]: name for name in names}
    for param, name in wanted.items():
        if param.is_meta and param not in unread:
            raise ZeroExtError(
                f"{name} is on the meta device, and no file holds it. If it was added to a model from "
                f"zero_ext.hf.from_pretrained, create it on the CPU. Otherwise: {_USE_STOCK}"
            )
    # What examining the model has freed would otherwise stay resident beneath the weights.
    gc.collect()
    for allocator in allocators.present():
        if isinstance(allocator, allocators.HostHeap):
            allocator.clear()
    stored.fill({param: unread[param] for param in wanted if param.is_meta}, device)
    for param in wanted:
        param.data = param.data.to(device)


def read_whole(model: nn.Module) -> None:
    """For a model that is not split: read whatever has not been read, into host memory."""
    stored.fill(stored.unread(model), "cpu")


def _build(name: str | os.PathLike, model_class: Any, **kwargs: Any) -> Any:
    try:
        return (model_class or transformers.AutoModelForCausalLM).from_pretrained(name, **kwargs)
    except ValueError as error:
        if model_class or "Unrecognized configuration class" not in str(error):
            raise
        try:
            return transformers.AutoModelForImageTextToText.from_pretrained(name, **kwargs)
        except ValueError:
            raise error from None


def _load_headers(
    stock: Callable[..., Any],
    sources: dict[str, stored.Source],
    model: Any,
    state_dict: Any,
    checkpoint_files: list[str],
    load_config: Any,
    **kwargs: Any,
) -> Any:
    """Transformers loads meta tensors in place of the weights, so its checks and reports are the usual ones."""
    if sources:
        raise ZeroExtError("this is an adapter. Give its base model, and wrap that with PeftModel.from_pretrained.")
    if load_config.is_quantized or not all(os.fspath(file).endswith(".safetensors") for file in checkpoint_files):
        raise ZeroExtError(f"zero_ext.hf.from_pretrained reads only safetensors that are not quantized. {_USE_STOCK}")
    tensors = {key: tensor for file in checkpoint_files for key, tensor in stored.StoredFile(file).tensors().items()}
    sources.update(stored.find_sources(model, tensors, load_config.weight_mapping or []))
    _settle_ties(model, sources, tensors)
    headers = {key: tensor.read(tensor.dtype, "meta") for key, tensor in tensors.items()}
    result = stock(model, headers, None, dataclasses.replace(load_config, device_map={"": "meta"}), **kwargs)
    model._kernels_device = torch.device(get_accelerator().device_name())  # Transformers has no kernels for meta
    for name, buffer in list(model.named_buffers(remove_duplicate=False)):
        if name in sources:
            value = sources[name].read(buffer.dtype, "cpu")[name]
            vars(value).update(vars(buffer))  # the mark that keeps Transformers from initialising it
            owner, _, attribute = name.rpartition(".")
            setattr(model.get_submodule(owner), attribute, value)
    return result


def _settle_ties(model: Any, sources: dict[str, stored.Source], tensors: dict[str, stored.StoredTensor]) -> None:
    """Where both names of a tied weight are stored, Transformers ties them only if their values are equal."""
    for target, origin in list(model.all_tied_weights_keys.items()):
        if target in sources and origin in sources:
            key, _, tensor = sources[target].parts[0]
            if torch.equal(*(part.file.read(part.key) for part in (tensor, sources[origin].parts[0][2]))):
                del sources[target], tensors[key]
            else:
                del model.all_tied_weights_keys[target]


def _resize_token_embeddings(model: Any, *args: Any, **kwargs: Any) -> Any:
    """New rows are drawn from the old rows' values, so every rank reads the embeddings for this."""
    for module in filter(None, [model.get_input_embeddings(), model.get_output_embeddings()]):
        read_whole(module)
    return type(model).resize_token_embeddings(model, *args, **kwargs)
