"""The places where Accelerate and TRL go by the config's ZeRO stage, and must treat a ring's engine differently."""

import sys
from collections.abc import Callable, Iterator
from typing import Any

import torch

from zero_ext.errors import ZeroExtError
from zero_ext.gather import spread
from zero_ext.hf import pieces
from zero_ext.hf.ring.engine import RingEngine
from zero_ext.hf.ring.view import AdapterView
from zero_ext.hf.weights import WeightStream
from zero_ext.patching import Patches, overridden
from zero_ext.pipe.checkpoint.whole_model import state_on_rank_0

_SYNC_BUCKET = 256 * 2**20


def adapt(patches: Patches) -> None:
    if accelerate := sys.modules.get("accelerate"):
        patches.wrap(accelerate.Accelerator, "get_state_dict", _state_dict)
    if trainer := sys.modules.get("transformers.trainer"):
        patches.wrap(trainer.Trainer, "save_model", _save_model)
    if (trl := sys.modules.get("trl.models.utils")) and hasattr(trl, "_unwrap_model_for_generation"):
        patches.wrap(trl, "_unwrap_model_for_generation", _unwrapped)
    sync = getattr(sys.modules.get("trl.generation.vllm_generation"), "VLLMGeneration", None)
    if hasattr(sync, "_iter_named_params"):
        patches.wrap(sync, "_iter_named_params", _weights_for_vllm)
    for name in ("trl.generation.vllm_client", "trl.extras.vllm_client"):
        if client := getattr(sys.modules.get(name), "VLLMClient", None):
            patches.wrap(client, "update_named_param", _only_if_present)


def _state_dict(stock: Callable[..., Any], accelerator: Any, /, model: Any, *args: Any, **kwargs: Any) -> Any:
    """All the weights on rank 0, as under ZeRO-3."""
    if not isinstance(model, RingEngine):
        return stock(accelerator, model, *args, **kwargs)
    return model._zero3_consolidated_16bit_state_dict()


def _save_model(stock: Callable[..., Any], trainer: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Below ZeRO-3 the Trainer asks for all the weights even to save an adapter, and rank 0 may have no room."""
    engine = getattr(trainer, "deepspeed", None)
    if not (isinstance(engine, RingEngine) and pieces.has_adapters(engine.module)):
        return stock(trainer, *args, **kwargs)
    view = AdapterView(engine.core)
    with overridden(trainer.accelerator, get_state_dict=lambda *_, **__: state_on_rank_0(view, False)):
        return stock(trainer, *args, **kwargs)


def _unwrapped(stock: Callable[..., Any], /, model: Any, *args: Any, **kwargs: Any) -> Any:
    """The ring generates where the layers lie, so nothing is gathered."""
    if isinstance(model, RingEngine):
        kwargs["gather_deepspeed3_params"] = False
    return stock(model, *args, **kwargs)


def _weights_for_vllm(stock: Callable[..., Any], sync: Any, /) -> Iterator[tuple[str, torch.Tensor]]:
    """Collective. The base model's parameters with the adapters merged, whatever ZeRO stage the config names."""
    keepers: Any = spread.by_keeper(sync.model.parameters())[0]
    if not keepers:
        yield from stock(sync)
        return
    if getattr(pieces.base_of(sync.model), "hf_quantizer", None):
        raise ZeroExtError("The ring cannot send a quantized model's weights to vLLM. Generate without use_vllm.")
    stream = WeightStream(next(iter(keepers)).core, "TRL's sync of the weights to vLLM")
    parts = pieces.model_pieces(stream.model)[0]
    likes = [pair for piece in parts for pair in piece.likes.items() if isinstance(pair[1], torch.nn.Parameter)]
    sent = set({id(like): name for name, like in reversed(likes)}.values())  # a tied one goes once
    for batch in stream.batches([piece for piece in parts if not sent.isdisjoint(piece.likes)], _SYNC_BUCKET):
        yield from ((name, tensor) for name, tensor in batch if name in sent)


def _only_if_present(stock: Callable[..., Any], client: Any, /, name: str, weights: torch.Tensor) -> Any:
    """For the trainers that have a sync of their own, which gathers only if the config names ZeRO-3."""
    if weights.is_meta:
        raise ZeroExtError(
            f"{name} lies on another rank of the ring, and this trainer has not gathered it for vLLM. "
            "Set zero_optimization.stage to 3, under which it does."
        )
    return stock(client, name, weights)
