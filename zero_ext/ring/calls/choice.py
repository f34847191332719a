"""Chooses for each pass through a stack whether the activations move or the weights, from measured times."""

import time
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from deepspeed.accelerator import get_accelerator

from zero_ext.budget.planner import ring_costs
from zero_ext.budget.planner.costs import Link
from zero_ext.budget.planner.ring_costs import Move, RingJob
from zero_ext.config.sizes import format_bytes
from zero_ext.ring.calls.messages import Opening
from zero_ext.ring.layers import Stack

_SAMPLES = 6  # of each size. The quickest counts.
_SAVED_OVER_HIDDEN = 16  # about what a layer keeps for its backward pass


class Chooser:
    """``jobs`` has each stack's figures. All ranks hear the same openings, and so choose alike.

    With no ``link``, nothing is timed.
    """

    def __init__(
        self, move: str, jobs: Sequence[RingJob], stages: int, link: Link | None, device: torch.device
    ) -> None:
        self.move = move
        self._jobs = jobs
        self._stages = stages
        self._link = link
        self._on_host = device.type == "cpu"
        self._samples: dict[tuple[int, int], list[float]] = defaultdict(list)  # seconds for each token
        self._unread: list[tuple[list[float], int, Any, Any]] = []
        self.last: tuple[Move, str] | None = None  # for the heaviest stack in training, with the reason

    def seconds_per_token(self, stack: Stack, tokens: int) -> float:
        while self._unread and self._unread[0][3].query():
            samples, count, start, end = self._unread.pop(0)
            samples.append(start.elapsed_time(end) / 1000 / count)
        return min(self._samples[stack.number, tokens.bit_length()], default=0.0)

    def wants_time(self, stack: Stack, tokens: int) -> bool:
        is_known = len(self._samples[stack.number, tokens.bit_length()]) + len(self._unread) >= _SAMPLES
        return self.move == "auto" and self._stages > 1 and self._link is not None and not is_known

    @contextmanager
    def timing(self, stack: Stack, tokens: int) -> Iterator[None]:
        samples, tokens = self._samples[stack.number, tokens.bit_length()], max(tokens, 1)
        start = self._now()
        yield
        if self._on_host:
            samples.append((self._now() - start) / tokens)
        else:
            self._unread.append((samples, tokens, start, self._now()))

    def choose(self, stack: Stack, openings: Sequence[Opening], is_generating: bool) -> Move:
        choice = self._choice(self._jobs[stack.number], openings, is_generating)
        heaviest = max(self._jobs, key=lambda job: job.layers * job.layer_bytes)
        if self._jobs[stack.number] is heaviest and any(opening.trains for opening in openings):
            self.last = choice
        return choice[0]

    def _choice(self, job: RingJob, openings: Sequence[Opening], is_generating: bool) -> tuple[Move, str]:
        if self.move != "auto":
            return "weights" if self.move == "weights" else "activations", "as pipeline.move says"
        if is_generating:
            return "activations", "since the caches stay with the layers"
        if not all(opening.has_room for opening in openings):
            return "activations", "since there is no room for other ranks' layers"
        if any(opening.is_broken_up for opening in openings):
            return "weights", "since the model reads between its layers"
        if self._link is None:
            return "activations", "since torch is set to be deterministic"
        tokens = max(opening.tokens for opening in openings)
        size = max(opening.hidden_bytes for opening in openings)
        if _SAVED_OVER_HIDDEN * size * job.layers < 2 * job.layer_bytes:  # no gain in time is worth such a peak
            return "activations", "since two layers in transit would outweigh the batch's activations"
        trains = any(opening.trains for opening in openings)
        seconds = tokens * max(opening.seconds_per_token for opening in openings)
        move = ring_costs.quicker_move(job, self._stages, size, tokens, trains, self._link, seconds)
        rate = format_bytes(min(self._link.bytes_per_second, 1e15))
        return move, f"which is quicker for {tokens} tokens at {rate}/s"

    def _now(self) -> Any:
        if self._on_host:
            return time.thread_time()  # other processes on the same cores must not make a layer seem slow
        event = get_accelerator().Event(enable_timing=True)
        event.record()
        return event
