"""Refuses a call of ``generate`` that would exceed the memory budget, from a trial on one row of the longest prompt."""

import bisect
import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from transformers import cache_utils

from zero_ext.budget.meter import ByteMeter
from zero_ext.budget.planner.search import USABLE
from zero_ext.budget.snapshot import leaving_no_trace
from zero_ext.ring.budget import RingBudget
from zero_ext.ring.calls.cached import Kept
from zero_ext.ring.calls.values import reachable
from zero_ext.ring.ledger import ledger
from zero_ext.tensors import size_of

_DEFAULT_NEW_TOKENS = 20  # Transformers'
_FP32 = 4
_COPIES_OF_SCORES = 10  # sampling sorts them, with 64-bit indices, and sums their softmax


class _Job(NamedTuple):
    """One rank's call. Beams and returned sequences turn each prompt into ``copies`` rows."""

    prompts: int
    copies: int
    prefill: int  # the tokens of a row that one call takes at most
    total: int  # and those that are in the cache at the end
    kept_scores: int  # how many sets of scores a row returns


class _Trial(NamedTuple):
    """This rank's bytes for one row of ``length`` tokens."""

    length: int
    brought: float  # of the layers that are on their way, however many rows there are
    work: float  # at the prefill's peak, besides the caches
    fixed: float  # of what does not grow, such as a recurrent state or an encoder's keys
    growing: list[tuple[float, float]]  # for each of its layers: the bytes of a token, and how many tokens it keeps


class GenerationBudget:
    def __init__(self, budget: RingBudget, model: Any) -> None:
        self._budget, self._model = budget, model
        self._trials: dict[bool, _Trial] = {}  # by the model's mode
        text = self._model.config.get_text_config(decoder=True)
        heads = getattr(text, "num_attention_heads", None) or 1
        self._groups = heads / (getattr(text, "num_key_value_heads", None) or heads)
        self._scores = _FP32 * getattr(text, "vocab_size", 0)

    def check(self, prompts: Any, options: dict[str, Any], generate: Callable[..., Any]) -> float:
        """Collective over the job. Returns the bytes to spare. ``generate`` runs a call through the ring, unchecked."""
        conductor = self._budget.ring.conductor
        world = conductor.parts.rounds.world
        if prompts is not None and prompts.is_floating_point() and self._model.config.is_encoder_decoder:
            return 0.0  # such as sound, for which no row of tokens can stand
        with conductor.between_calls("generate"):
            own = self._job(prompts, options)
        jobs = [_Job(*job) for job in self._budget.exchange(tuple(own))]
        ledger.end_pass_if_over()
        ledger.set_room(0)  # of calls whose backward pass comes after this one
        for account in ledger.accounts:
            account.keep_layers(0)
        trial = self._trial(world.max(own.prefill)[0], len(jobs), generate)
        held = ledger.held() + (ledger.current.rise if ledger.current is not None else 0)

        def peak(most_prompts: int) -> float:
            return held + self._rise(trial, jobs, own, most_prompts)

        sizes = range(1, world.max(own.prompts)[0] + 1)
        fitting = -world.max(-bisect.bisect_right(sizes, self._budget.usable, key=peak))[0]
        advice = "Shorten the prompts or lower max_new_tokens, since not even one prompt on each rank would fit."
        if fitting:
            advice = f"With these lengths, a batch size of {fitting} on each rank would fit."
        self._budget.check(peak(len(sizes)), " by this call of generate", advice, USABLE)
        return self._budget.usable - peak(len(sizes))

    def _job(self, prompts: Any, options: dict[str, Any]) -> _Job:
        configs = options.get("generation_config"), self._model.generation_config

        def option(name: str, default: Any) -> Any:
            given = options.get(name), *(getattr(config, name, None) for config in configs)
            return next((value for value in given if value is not None), default)

        count, length = (1, 1) if prompts is None else prompts.shape[:2]
        start = 1 if self._model.config.is_encoder_decoder else length
        new = max(option("max_new_tokens", option("max_length", start + _DEFAULT_NEW_TOKENS) - start), 1)
        kept = option("return_dict_in_generate", False) * (option("output_scores", 0) + option("output_logits", 0))
        copies = max(option("num_beams", 1), option("num_return_sequences", 1))
        if option("use_cache", True):
            return _Job(count, copies, length if count else 1, start + new, kept * new)
        return _Job(count, copies, max(length, start + new) if count else 1, 0, kept * new)

    def _trial(self, length: int, callers: int, generate: Callable[..., Any]) -> _Trial:
        """One trial serves for prompts down to half its length."""
        model, grid = self._model, self._budget.ring.grid
        if (known := self._trials.get(model.training)) and known.length / 2 <= length <= known.length:
            return known
        mask = torch.ones(1, length, dtype=torch.long, device=grid.device)
        mask[0, 0] = length == 1  # padding takes the kernel that needs the most
        plain = {"do_sample": False, "num_beams": 1, "num_return_sequences": 1, "max_new_tokens": 1, "use_cache": True}
        run = functools.partial(generate, torch.ones_like(mask), attention_mask=mask, return_dict_in_generate=True)
        with leaving_no_trace(model):
            if not self._trials:  # a layer's first call is on its caller, with the cache
                run(**plain)
            self._budget.before_metering()
            meter = self._budget.new_meter()
            try:
                result = run(**plain)
            finally:
                if isinstance(meter, ByteMeter):
                    meter.stop()
        brought = self._budget.unmetered()
        peak = meter.peak if isinstance(meter, ByteMeter) else meter.peak - brought

        def own_bytes(value: Any) -> float:
            """For each caller. What stays with the caller is there once."""
            tensors = reachable(value)[0]
            kept = [t for t in tensors if isinstance(t, Kept) and t.handle and t.handle.owner == grid.stage]
            return size_of(kept) + size_of([tensor for tensor in tensors if not isinstance(tensor, Kept)]) / callers

        caches = [item for item in dict(result).values() if isinstance(item, cache_utils.Cache)]
        fixed, growing = (whole := own_bytes(caches)), []
        for layer in getattr(getattr(caches[0], "self_attention_cache", caches[0]), "layers", ()) if caches else ():
            if size := own_bytes([getattr(layer, "keys", None), getattr(layer, "values", None)]):
                growing.append((size / layer.keys.shape[-2], getattr(layer, "sliding_window", None) or math.inf))
                fixed -= size
        trial = self._trials[model.training] = _Trial(length, brought, max(peak - callers * whole, 0), fixed, growing)
        return trial

    def _rise(self, trial: _Trial, jobs: list[_Job], own: _Job, most_prompts: int) -> float:
        """The higher of two moments: the prefill, and the last token."""

        def rows(job: _Job) -> int:
            return min(job.prompts, most_prompts) * job.copies

        def layers(job: _Job, tokens: int) -> list[float]:
            return [rows(job) * size * min(tokens, window) for size, window in trial.growing]

        prefill = max(rows(job) * job.prefill / trial.length for job in jobs) * trial.work
        prefill += sum(sum(layers(job, min(job.prefill, job.total))) for job in jobs)
        # A layer's cache is copied to grow, and repeated for its query heads.
        widest = [max(layers(job, job.total), default=0) for job in jobs]
        last = sum(sum(layers(job, job.total)) for job in jobs) + (self._groups + 1) * max(widest)
        last += max(map(rows, jobs)) * trial.work / trial.length + rows(own) * own.kept_scores * self._scores
        always = trial.brought + sum(map(rows, jobs)) * trial.fixed + rows(own) * _COPIES_OF_SCORES * self._scores
        return max(prefill, last) + always
