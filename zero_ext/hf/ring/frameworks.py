"""The places where Accelerate, the Trainer and TRL would be slow or large with a ring's engine, or save nothing."""

import sys
from collections.abc import Callable, Iterator
from typing import Any

import torch

from zero_ext.errors import ZeroExtError
from zero_ext.gather import GatheredParameters
from zero_ext.hf import pieces
from zero_ext.hf.weights import WeightStream
from zero_ext.patching import Patches, overridden
from zero_ext.ring.engine import RingEngine, ring_of

_SYNC_BUCKET = 256 * 2**20


def adapt(patches: Patches) -> None:
    if accelerate := sys.modules.get("accelerate"):
        patches.wrap(accelerate.Accelerator, "get_state_dict", _state_dict)
    if trainer := sys.modules.get("transformers.trainer"):
        patches.wrap(trainer.Trainer, "save_model", _save_model)
    if (trl := sys.modules.get("trl.models.utils")) and hasattr(trl, "_unwrap_model_for_generation"):
        patches.wrap(trl, "_unwrap_model_for_generation", _unwrapped)
    sync = getattr(sys.modules.get("trl.generation.vllm_generation"), "VLLMGeneration", None)
    if hasattr(sync, "_iter_model_params"):
        patches.wrap(sync, "_iter_model_params", _gathered_for_vllm)
    elif hasattr(sync, "_iter_named_params"):
        patches.wrap(sync, "_iter_named_params", _streamed_for_vllm)


def _state_dict(stock: Callable[..., Any], accelerator: Any, /, model: Any, *args: Any, **kwargs: Any) -> Any:
    """Under ZeRO-3, all the weights on rank 0, whatever ``stage3_gather_16bit_weights_on_model_save`` says."""
    if isinstance(model, RingEngine) and model.zero_optimization_partition_weights():
        return model._zero3_consolidated_16bit_state_dict()
    return stock(accelerator, model, *args, **kwargs)


def _save_model(stock: Callable[..., Any], trainer: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Below ZeRO-3 every rank would copy all weights. Here only the rank that saves them fetches them."""
    engine = getattr(trainer, "deepspeed", None)
    if not isinstance(engine, RingEngine) or engine.zero_optimization_partition_weights() or engine.ring.is_dissolved:
        return stock(trainer, *args, **kwargs)
    with overridden(trainer.accelerator, get_state_dict=lambda *_, **__: engine.view().unfetched_on_host()):
        return stock(trainer, *args, **kwargs)


def _unwrapped(stock: Callable[..., Any], /, model: Any, *args: Any, **kwargs: Any) -> Any:
    """The ring generates where the layers lie, so nothing is gathered."""
    if isinstance(model, RingEngine):
        kwargs["gather_deepspeed3_params"] = False
    return stock(model, *args, **kwargs)


def _gathered_for_vllm(stock: Callable[..., Any], sync: Any, /) -> Iterator[tuple[str, torch.Tensor]]:
    """Collective. TRL gathers one weight at a time under ZeRO-3, and here does so under any config."""
    if hasattr(sync, "_dist") and ring_of(sync.model) is not None:
        with overridden(sync._dist, gather_params=GatheredParameters):
            yield from stock(sync)
    else:
        yield from stock(sync)


def _streamed_for_vllm(stock: Callable[..., Any], sync: Any, /) -> Iterator[tuple[str, torch.Tensor]]:
    """Collective. Before 1.21, TRL would gather the whole model to merge its adapters."""
    if ring_of(sync.model) is None:
        yield from stock(sync)
        return
    if getattr(pieces.base_of(sync.model), "hf_quantizer", None):
        raise ZeroExtError("Sending a quantized model's weights to vLLM from the ring needs TRL 1.21 or later.")
    stream = WeightStream(sync.model, "TRL's sync of the weights to vLLM")
    parts = pieces.model_pieces(stream.model)[0]
    likes = [pair for piece in parts for pair in piece.likes.items() if isinstance(pair[1], torch.nn.Parameter)]
    sent = set({id(like): name for name, like in reversed(likes)}.values())  # a tied one goes once
    for batch in stream.batches([piece for piece in parts if not sent.isdisjoint(piece.likes)], _SYNC_BUCKET):
        yield from ((name, tensor) for name, tensor in batch if name in sent)
