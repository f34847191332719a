"""Checks, before a step, that all ranks were asked for the same step. Otherwise they would wait for each other."""

import json
import zlib
from typing import Any, NamedTuple

from zero_ext.errors import ZeroExtError


class StepRequest(NamedTuple):
    call: str
    num_micro_batches: int
    schedule: str | None = None
    reduce_output: str | None = None
    shares_loss: bool = True

    def digest(self) -> int:
        return zlib.crc32(repr(self).encode())


def explain_difference(
    world: Any, mine: StepRequest, replica: int, replicas_are_independent: bool
) -> ZeroExtError | None:
    """Collective. Independent replicas may evaluate different numbers of micro-batches."""
    answers = [json.loads(answer) for answer in world.all_gather(json.dumps([replica, mine]).encode())]
    first_of: dict[int, int] = {}
    for rank, (its_replica, request) in enumerate(answers):
        for index, field in enumerate(StepRequest._fields):
            may_differ = field == "num_micro_batches" and replicas_are_independent and request[0] == "eval_batch"
            other = first_of.setdefault(its_replica, rank) if may_differ else 0
            if request[index] != (theirs := answers[other][1][index]):
                differs = (
                    f"rank {other} called {theirs} and rank {rank} called {request[index]}"
                    if field == "call"
                    else f"{field} is {theirs!r} on rank {other} and {request[index]!r} on rank {rank}"
                )
                return ZeroExtError(
                    f"The ranks disagree on the next step: {differs}. Every rank must make the same call, with the "
                    "same arguments and batch size. No step was taken."
                )
    return None
