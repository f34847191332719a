"""For a job that does not fit: tries changes to it, one at a time, and names those that work."""

import argparse
import math
from collections.abc import Iterator
from typing import Any

from zero_ext.budget.planner import report
from zero_ext.cli.plan.ways import RING, Answer, Planner

_LORA_RANK = 16
_MORE_RANKS = 2, 4, 8, 16


def remedies(planner: Planner, failed: list[Answer]) -> Iterator[str]:
    """Each is the options that make the job fit under the ring. ``failed`` has the answers for the job as it is."""
    args, tokens = planner.args, failed[0].tokens
    rings = [answer for answer in failed if answer.way.kind == RING]

    def fits(**changes: Any) -> bool:
        other = Planner(argparse.Namespace(**vars(args) | changes))
        return any(other.at(way, tokens).fits for way in other.ways() if way.kind == RING)

    if rings:
        memory = int(report.budgets_for([min(answer.peak for answer in rings)], (args.memory,))[0])
        if memory > args.memory and fits(memory=memory):
            yield f"--memory {_size(memory)}"
        on_device = [answer for answer in rings if answer.peak <= args.memory]
        host_memory = min((answer.on_host.size for answer in on_device), default=0)
        if host_memory and fits(host_memory=math.ceil(host_memory)):
            yield f"--host-memory {_size(host_memory)}"
    if args.micro_batch_size > 1 and fits(micro_batch_size=1):
        yield "--micro-batch-size 1"
    longest = [planner.longest(answer.way) for answer in rings] if args.tokens else []
    if shorter := [answer.tokens for answer in longest if answer.fits]:
        yield f"--tokens {max(shorter)}"
    if args.stages and fits(stages=None):
        yield "no --stages"
    if args.zero not in (None, 3) and fits(zero=3):
        yield "--zero 3"
    if not args.lora and fits(lora=_LORA_RANK):
        yield f"--lora {_LORA_RANK}"
    elif args.bits != 4 and fits(lora=args.lora or _LORA_RANK, bits=4):
        yield f"--lora {args.lora or _LORA_RANK} --bits 4"
    for factor in _MORE_RANKS:
        if fits(ranks=args.ranks * factor, stages=None):
            yield f"--ranks {args.ranks * factor}" + " and no --stages" * bool(args.stages)
            break


def _size(size: float) -> str:
    return report.size_text(size).replace(" ", "")
