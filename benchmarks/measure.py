"""Timing, and the checks that come before it. Every rank calls these together, and all get the same answer."""

import gc
import math
import statistics
import time
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeVar

import psutil
import torch.distributed as dist
from deepspeed.accelerator import get_accelerator

from benchmarks import BenchmarkError, events
from zero_ext.comm import accelerator_device

Value = TypeVar("Value")


def on_gpu() -> bool:
    return accelerator_device().type == "cuda"


def everyones(value: Value) -> list[Value]:
    values: list[Any] = [None] * dist.get_world_size()
    dist.all_gather_object(values, value)
    return values


def worst(figures: Sequence[Value]) -> list[Value]:
    """The highest of each figure over the ranks."""
    return [max(column) for column in zip(*everyones(list(figures)), strict=True)]


def bytes_sent(action: Callable[[], Any]) -> int:
    """Through all network interfaces of the busiest node, so nothing else should use them meanwhile."""
    dist.barrier()
    before = psutil.net_io_counters().bytes_sent
    dist.barrier()
    action()
    dist.barrier()
    return worst([psutil.net_io_counters().bytes_sent - before])[0]


def rotated(names: Sequence[Value], turn: int) -> list[Value]:
    """Each round starts with another contender, so that drift favours nobody."""
    return [*names[turn % len(names) :], *names[: turn % len(names)]]


def take_turns(actions: Mapping[str, Callable[[], Any]], rounds: int, doing: str) -> dict[str, list[float]]:
    """The seconds that each action took in each round, on its slowest rank."""
    seconds: dict[str, list[float]] = {name: [] for name in actions}
    gc.collect()
    for turn in range(rounds):
        if turn % math.ceil(rounds / 20) == 0:  # the command shares the cores, so it is seldom woken
            events.tell("progress", f"{doing}, round {turn + 1} of {rounds}")
        for name in rotated(list(actions), turn):
            dist.barrier()
            get_accelerator().synchronize()
            start = time.perf_counter()
            actions[name]()
            get_accelerator().synchronize()
            seconds[name].append(time.perf_counter() - start)
    return {name: worst(times) for name, times in seconds.items()}


def spread(name: str, values: Sequence[float]) -> dict[str, Any]:
    """A row's fields for the median and the quartiles."""
    low, middle, high = statistics.quantiles(values, n=4, method="inclusive")
    return {name: middle, f"{name}_quartiles": [low, high]}


def ratio(name: str, above: Sequence[float], below: Sequence[float]) -> dict[str, Any]:
    """Paired by round, which cancels what slows both alike."""
    return spread(name, [one / other for one, other in zip(above, below, strict=True)])


def check_losses(losses: Mapping[str, Sequence[float]], tolerance: float) -> None:
    """A contender that does other work than the first one has no speed to report."""
    (first, expected), *_ = losses.items()
    for name, found in losses.items():
        if not all(math.isclose(one, other, rel_tol=tolerance) for one, other in zip(found, expected, strict=True)):
            raise BenchmarkError(f"The losses disagree: {name} gives {list(found)}, and {first} {list(expected)}.")
