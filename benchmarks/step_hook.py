"""What the step hook costs and saves, on a ZeRO-3 run with varying lengths.

    deepspeed --num_accelerators 2 --module benchmarks.step_hook [--quick]

In each round the contenders take turns. A turn builds a fresh engine on empty caches and trains it
on the same batches, so that one contender's clears cannot help or hurt another.
"""

import contextlib
import gc
import io
import random
import statistics
import tempfile
import time
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
import torch.nn.functional as F
from deepspeed.accelerator import get_accelerator
from torch import nn

import zero_ext
from benchmarks import events
from benchmarks.launch.rank import run_alone
from benchmarks.measure import check_losses, on_gpu, ratio, rotated, spread, worst
from benchmarks.suites import Row
from zero_ext.comm import accelerator_device
from zero_ext.memory import allocators
from zero_ext.memory.host import resident_bytes
from zero_ext.memory.steps import observer_of

VOCABULARY, DEPTH = 256, 6
WARM_UP_STEPS, TIMED_STEPS = 3, 10
BASELINE, EXPANDABLE = "never", "expandable_segments"


class Model(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.embedding = nn.Embedding(VOCABULARY, width)
        self.layers = nn.ModuleList(nn.Linear(width, width) for _ in range(DEPTH))
        self.head = nn.Linear(width, VOCABULARY)

    def forward(self, tokens: torch.Tensor) -> torch.Tensor:
        hidden = self.embedding(tokens)
        for layer in self.layers:
            hidden = hidden + F.gelu(layer(F.layer_norm(hidden, hidden.shape[-1:])))
        return F.cross_entropy(self.head(hidden), tokens.roll(1))


class Turn(NamedTuple):
    losses: list[float]
    seconds: float
    hook_seconds: float
    held_bytes: float
    clears: int


def contenders(report_dir: str) -> dict[str, dict[str, Any]]:
    return {
        BASELINE: {"cache": False},
        "every step": {"cache": {"every": 1}},
        "pressure": {},
        "pressure and watch": {"watch": {"enabled": True, "report_dir": report_dir}},
        **({EXPANDABLE: {"cache": False}} if on_gpu() else {}),
    }


@contextlib.contextmanager
def expandable_segments() -> Iterator[None]:
    """Users set PYTORCH_ALLOC_CONF. Only these private calls can switch it within one process."""
    configure = (
        getattr(torch._C, "_accelerator_setAllocatorSettings", None) or torch.cuda.memory._set_allocator_settings
    )
    configure("expandable_segments:True")
    try:
        yield
    finally:
        configure("expandable_segments:False")


def build(section: dict[str, Any]) -> Any:
    torch.manual_seed(0)
    model = Model(512 if on_gpu() else 192)
    config = {
        "train_micro_batch_size_per_gpu": 1,
        "optimizer": {"type": "Adam", "params": {"lr": 1e-4, "torch_adam": True}},
        "zero_optimization": {"stage": 3, "reduce_bucket_size": 2_000_000},
        "zero_ext": section,
    }
    with contextlib.redirect_stdout(io.StringIO()):
        return zero_ext.initialize(model=model, model_parameters=model.parameters(), config=config)[0]


def batches() -> list[torch.Tensor]:
    longest = 131_072 if on_gpu() else 6144
    lengths, generator = random.Random(0), torch.Generator().manual_seed(dist.get_rank())
    sizes = [lengths.randint(longest // 16, longest) for _ in range(WARM_UP_STEPS + TIMED_STEPS)]
    return [torch.randint(VOCABULARY, (size,), generator=generator).to(accelerator_device()) for size in sizes]


def time_the_hook(engine: Any) -> list[float]:
    """Noise between turns hides a cost of 1%, so the time within the hook is taken as well."""
    hook, seconds = observer_of(engine), []
    stepped = hook.stepped

    def timed(engine: Any) -> None:
        start = time.perf_counter()
        stepped(engine)
        seconds.append(time.perf_counter() - start)

    hook.stepped = timed
    return seconds


def take_turn(section: dict[str, Any], data: list[torch.Tensor]) -> Turn:
    gc.collect()  # the last turn's engine
    for allocator in allocators.present():
        allocator.clear()
    engine = build(section)
    hook_seconds, losses, held, start = time_the_hook(engine), [], [], 0.0
    for number, tokens in enumerate(data):
        if number == WARM_UP_STEPS:
            dist.barrier()
            get_accelerator().synchronize()
            start = time.perf_counter()
        loss = engine(tokens)
        engine.backward(loss)
        engine.step()
        losses.append(loss.detach())
        held.append(torch.cuda.memory_reserved() if on_gpu() else resident_bytes())
    get_accelerator().synchronize()
    seconds = time.perf_counter() - start
    mine = Turn(
        [loss.item() for loss in losses],
        seconds,
        sum(hook_seconds[WARM_UP_STEPS:]),
        statistics.mean(held[WARM_UP_STEPS:]),
        zero_ext.memory_stats(engine)["cache_clears"],
    )
    return Turn(*worst(mine))


def play_round(sections: dict[str, dict[str, Any]], data: list[torch.Tensor], number: int) -> dict[str, Turn]:
    turns = {}
    for name in rotated(list(sections), number):
        events.tell("progress", f"round {number + 1}, {name}")
        with expandable_segments() if name == EXPANDABLE else contextlib.nullcontext():
            turns[name] = take_turn(sections[name], data)
    return turns


def summarise(name: str, rounds: list[dict[str, Turn]]) -> Row:
    turns = [turns[name] for turns in rounds]
    return {
        "contender": name,
        "rounds": len(rounds),
        **spread("ms", [1e3 * turn.seconds / TIMED_STEPS for turn in turns]),
        **ratio("time_ratio", [turn.seconds for turn in turns], [turns[BASELINE].seconds for turns in rounds]),
        "hook_share": sum(turn.hook_seconds for turn in turns) / sum(turn.seconds for turn in turns),
        "held_bytes": statistics.median(turn.held_bytes for turn in turns),
        "held_ratio": statistics.median(turns[name].held_bytes / turns[BASELINE].held_bytes for turns in rounds),
        "clears_per_step": statistics.mean(turn.clears for turn in turns) / (WARM_UP_STEPS + TIMED_STEPS),
    }


def run(quick: bool) -> list[Row]:
    """Call on every rank. All return the same rows, one for each contender."""
    budget = 0 if quick else 30 if on_gpu() else 70
    with tempfile.TemporaryDirectory() as report_dir:
        sections, data = contenders(report_dir), batches()
        check_losses({name: turn.losses for name, turn in play_round(sections, data, 0).items()}, tolerance=1e-3)
        rounds: list[dict[str, Turn]] = []
        # The turns' own times are the same on all ranks, so all stop together.
        while len(rounds) < 2 or (len(rounds) < 12 and spent(rounds) < budget):
            rounds.append(play_round(sections, data, len(rounds)))
    return [summarise(name, rounds) for name in sections]


def spent(rounds: list[dict[str, Turn]]) -> float:
    """Seconds, with an allowance for each turn's untimed part."""
    return sum(turn.seconds * (1 + WARM_UP_STEPS / TIMED_STEPS) + 0.5 for turns in rounds for turn in turns.values())


if __name__ == "__main__":
    run_alone("step_hook", run)
