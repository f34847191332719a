"""``generate`` under the ring. Each rank runs Transformers' own loop, and serves its layers until all have finished."""

import functools
from collections.abc import Callable
from contextlib import nullcontext
from typing import Any

import torch
from torch import nn
from transformers import cache_utils

from zero_ext import comm
from zero_ext.errors import ZeroExtError
from zero_ext.hf.replay.values import Arguments
from zero_ext.hf.ring.calls import Dropped, Ring
from zero_ext.hf.ring.stacks import Stack
from zero_ext.patching import overridden
from zero_ext.pipe.runtime import failure
from zero_ext.pipe.runtime.clock import Activity
from zero_ext.pipe.runtime.failure import Failure

_PROMPTS = ("inputs", "input_ids", "inputs_embeds")
_ROPE_BY_LENGTH = ("dynamic", "longrope")  # with no cache, these rotate the earlier tokens anew
_MOVING_CACHES = ("offloaded", "quantized")


def generate(ring: Ring, model: Any, stock: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    if ring.generation is not None:  # some ways of decoding call generate again
        return stock(*args, **kwargs)
    ring.agree("generate")
    with overridden(model.generation_config, use_cache=True) if _gains_a_cache(model) else nullcontext():
        if ring.generation_budget is not None:
            trial = functools.partial(_generate, ring, model, stock, False)
            ring.generation_budget.check(_prompts_in(args, kwargs), kwargs, trial, ring.world)
        return _generate(ring, model, stock, True, *args, **kwargs)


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


def _generate(ring: Ring, model: Any, stock: Callable[..., Any], may_keep: bool, /, *args: Any, **kwargs: Any) -> Any:
    generation = ring.generation = _Generation(ring)
    result = None
    try:
        with torch.no_grad(), ring.core.clock.unless_training():
            try:
                result = _generate_own(model, stock, args, kwargs)
            except comm.CommError:
                raise
            except Dropped:
                pass
            except (Exception, KeyboardInterrupt) as error:
                generation.fail(error)
            generation.serve_the_others(keeps_cache=may_keep and _has_cache(result, kwargs))
    finally:
        ring.generation = None
    return result


def _generate_own(model: Any, stock: Callable[..., Any], args: tuple, kwargs: dict[str, Any]) -> Any:
    config = kwargs.get("generation_config") or model.generation_config
    kind = kwargs.get("cache_implementation", config.cache_implementation) or ""
    if kind.startswith(_MOVING_CACHES) or kind == "paged":
        raise ZeroExtError(f"cache_implementation={kind!r} does not work under the ring. Use the default cache.")
    if (prompts := _prompts_in(args, kwargs)) is not None and not len(prompts):
        return torch.empty((0, prompts.shape[1]), dtype=torch.long, device=prompts.device)
    # A rank that has finished only serves, where ZeRO-3 has it run dummy passes. A request cannot be compiled.
    return stock(*args, **{**kwargs, "synced_gpus": False, **({"disable_compile": True} if kind else {})})


def _prompts_in(args: tuple, kwargs: dict[str, Any]) -> Any:
    return next((value for value in (*args[:1], *map(kwargs.get, _PROMPTS)) if value is not None), None)


def _has_cache(*values: Any) -> bool:
    return any(isinstance(item, cache_utils.Cache) for item in Arguments(values).objects)


class _Generation:
    """A vote before each wave says which stack it passes, whether any rank still needs one, and whether one failed."""

    def __init__(self, ring: Ring) -> None:
        self._ring, self._mark = ring, ring.store.mark()
        self._own_ring: comm.Group = ring.core.wiring.pipeline
        # Under ZeRO-3 the replicas gather each layer together.
        ranks = ring.world.ranks if ring.core.zero_optimization_partition_weights() else self._own_ring.ranks
        self._voters = comm.group(ranks, "generate under the ring")
        self._failure: Failure | None = None
        self._urgency = 0

    def fail(self, error: BaseException) -> None:
        self._failure = self._failure or Failure.noted(error, self._ring.core.clock)

    def wait_for_turn(self, stack: Stack) -> None:
        while (chosen := self._vote(stack)) is not stack:
            if chosen is None:
                raise Dropped
            self._serve(chosen)

    def end_wave(self, error: BaseException | None = None) -> None:
        self._failure = self._ring.drain(error)
        if self._failure is not None:
            raise Dropped

    def serve_the_others(self, keeps_cache: bool) -> None:
        while not self._urgency and (chosen := self._vote(None)) is not None:
            self._serve(chosen)
        if self._urgency:
            self._ring.store.clear()
            raise failure.error_for_this_rank(self._urgency, self._failure, self._voters)
        keeping = self._own_ring.all_gather(b"yes" * keeps_cache)
        self._ring.store.release_since(self._mark, [caller for caller, keeps in enumerate(keeping) if not keeps])

    def _vote(self, wanted: Stack | None) -> Stack | None:
        """An encoder goes before a decoder. None after a failure, or when no rank wants a wave."""
        stacks = self._ring.stacks
        priority = 0 if wanted is None else len(stacks) - stacks.index(wanted)
        self._urgency, priority = self._voters.max(failure.urgency(self._failure), priority)
        return stacks[-priority] if priority and not self._urgency else None

    def _serve(self, stack: Stack) -> None:
        self._ring.begin_wave(stack.numbers, self._ring.new_server().forward, Activity.FORWARD)
        self._failure = self._ring.drain()
