"""``generate`` under the ring. Each rank runs Transformers' own loop, and serves its layers until all have finished."""

import functools
import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from typing import Any, NoReturn

import torch
from deepspeed.accelerator import get_accelerator
from torch import nn

from zero_ext.errors import ZeroExtError
from zero_ext.hf.ring.generation_budget import GenerationBudget
from zero_ext.patching import overridden
from zero_ext.ring.calls.rounds import State
from zero_ext.ring.ring import Ring

_PROMPTS = ("inputs", "input_ids", "inputs_embeds", "input_features")
_ROPE_BY_LENGTH = ("dynamic", "longrope")  # with no cache, these rotate the earlier tokens anew
_MOVING_CACHES = ("offloaded", "quantized", "paged")
_SHARE_OF_FREE_MEMORY = 0.5  # the caches need the rest


def generate(
    ring: Ring, model: Any, budget: GenerationBudget | None, stock: Callable[..., Any], /, *args: Any, **kwargs: Any
) -> Any:
    if ring.is_whole:
        return _generate_own(model, stock, args, kwargs)
    conductor = ring.conductor
    if conductor.state is not State.IDLE:  # within a call of a module around the model, or of generate itself
        with torch.no_grad():
            return _generate_own(model, stock, args, kwargs)
    has_budget = budget is not None and conductor.budget is not None
    with overridden(model.generation_config, use_cache=True) if _gains_a_cache(model) else nullcontext():
        run = functools.partial(_generate, ring, model, stock)
        room = budget.check(_prompts_in(args, kwargs), kwargs, run) if budget and has_budget else None
        with _layers_staying(ring, room):
            return run(*args, **kwargs)


def refuse_batching(*_: Any, **__: Any) -> NoReturn:
    raise ZeroExtError(
        "generate_batch and continuous batching run the model on a thread of their own, with a paged cache, which the "
        "ring cannot serve. Call generate with a padded batch. In TRL, switch use_transformers_paged off."
    )


def _generate(ring: Ring, model: Any, stock: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    with torch.no_grad(), ring.conductor.forward({}, is_generating=True):
        return _generate_own(model, stock, args, kwargs)


@contextmanager
def _layers_staying(ring: Ring, room: float | None) -> Iterator[None]:
    """Collective. Layers that an owner has to bring stay from token to token, where there is room."""
    supply = ring.supply
    if not supply.is_sharded and (room is None or not supply.moves_own_layers):
        yield
        return
    if room is None and ring.has_reuse_limits:
        room = ring.own_room
    elif room is None:
        room = max(ring.own_room, get_accelerator().available_memory() * _SHARE_OF_FREE_MEMORY)
    with ring.conductor.between_calls("generate"):
        least = -ring.conductor.parts.rounds.world.max(-math.floor(min(room, 2**62)))[0]
    supply.keep_own(least)
    try:
        yield
    finally:
        supply.keep_own(ring.own_room)


def _gains_a_cache(model: Any) -> bool:
    """A model that was loaded with ``use_cache=False``, for training, would send its whole rows for every token.

    The call's own ``use_cache`` still wins. So does the model's, wherever a cache could change the tokens.
    """
    text = model.config.get_text_config(decoder=True)
    if model.generation_config.use_cache is not False or getattr(type(text), "use_cache", None) is not True:
        return False
    drops = any(
        type(rate) is float and rate > 0 and ("drop" in name or isinstance(part, nn.Dropout) or "noise" in name)
        for part in model.modules()
        if part.training
        for name, rate in vars(part).items()
    )
    return not drops and not any(kind in str(getattr(text, "rope_parameters", "")) for kind in _ROPE_BY_LENGTH)


def _generate_own(model: Any, stock: Callable[..., Any], args: tuple, kwargs: dict[str, Any]) -> Any:
    config = kwargs.get("generation_config") or model.generation_config
    kind = kwargs.get("cache_implementation", config.cache_implementation) or ""
    if kind.startswith(_MOVING_CACHES):
        raise ZeroExtError(f"cache_implementation={kind!r} does not work under the ring. Use the default cache.")
    if (prompts := _prompts_in(args, kwargs)) is not None and not len(prompts):
        return torch.empty((0, prompts.shape[1]), dtype=torch.long, device=prompts.device)
    # A rank that has finished only serves, where ZeRO-3 has it run dummy passes. A wave cannot be compiled.
    is_static = kind or getattr(kwargs.get("past_key_values"), "is_compileable", False)
    return stock(*args, **{**kwargs, "synced_gpus": False, **({"disable_compile": True} if is_static else {})})


def _prompts_in(args: tuple, kwargs: dict[str, Any]) -> Any:
    return next((value for value in (*args[:1], *map(kwargs.get, _PROMPTS)) if value is not None), None)
