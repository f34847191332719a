"""Fine-tuning a Llama under ZeRO, under FSDP2, under the ring, and as a pipeline with a range of memory budgets."""

import functools
import importlib.util
from collections.abc import Iterator

import torch.distributed as dist

import zero_ext
from benchmarks import Skipped, events
from benchmarks.fine_tuning import contenders
from benchmarks.fine_tuning.contenders import Contender, Step
from benchmarks.fine_tuning.workload import Shape, Workload
from benchmarks.measure import check_losses, on_gpu, ratio, take_turns, worst
from benchmarks.meters import Footprint
from benchmarks.pipeline import compare
from benchmarks.suites import Row
from zero_ext import comm

FULL = Shape(layers=12, width=384, words=12288, length=512)
# Sharding over a slow link takes far longer, so the same proportions at two thirds of the depth.
ACROSS_NODES = FULL._replace(layers=8, words=8192)
ON_GPU = Shape(layers=12, width=1536, words=49152, length=2048)
QUICK = Shape(layers=6, width=128, words=2048, length=128)
# In multiples of a rank's even share of the weights, their gradients and Adam's state.
BUDGETS = (1.336, 1.53, 1.72)
ZERO_3, ZERO_1_CHECKPOINTED = Contender("stock", 3), Contender("stock", 1, checkpointing=True)
PEERS = (
    ZERO_3,
    Contender("stock", 3, scaled=True),
    Contender("stock", 3, scaled=True, checkpointing=True),
    Contender("stock", 1),
    ZERO_1_CHECKPOINTED,
    Contender("fsdp"),
    Contender("fsdp", checkpointing=True),
)


def run(quick: bool, rounds: int | None = None) -> Iterator[Row]:
    if importlib.util.find_spec("transformers") is None:
        raise Skipped("It needs Transformers. Install the extra: pip install -e '.[bench]'")
    if dist.get_world_size() < 2:
        raise Skipped("A pipeline needs 2 ranks or more.")
    across_nodes = len(set(comm.world("the benchmark").nodes())) > 1
    workload = Workload(QUICK if quick else ON_GPU if on_gpu() else ACROSS_NODES if across_nodes else FULL)
    events.tell("notes", workload.description)

    rows, steps = {}, {}
    for contender in _field(workload, BUDGETS[::2] if across_nodes else BUDGETS):
        events.tell("progress", f"bytes of {contender.name}")
        if (built := _build_and_meter(contender, workload)) is not None:
            steps[contender.name], figures = built
            rows[contender.name] = {"workload": workload.name, **contender.fields(), **figures}
    check_losses({name: row["losses"] for name, row in rows.items()}, compare.TOLERANCE)

    timed = {name: functools.partial(step, workload.batches) for name, step in steps.items()}
    seconds = take_turns(timed, rounds or (2 if quick or across_nodes else 3), workload.name)
    for name, row in rows.items():
        peak_ratio = row["peak_bytes"] / rows[ZERO_3.name]["peak_bytes"]
        beside = ratio("over_checkpointing", seconds[name], seconds[ZERO_1_CHECKPOINTED.name])
        yield {**row, "peak_ratio": peak_ratio, **compare.timing(name, seconds), **beside}


def _field(workload: Workload, multiples: tuple[float, ...]) -> list[Contender]:
    share = 16 * workload.weights / workload.stages
    budgets = [int(float(f"{multiple * share:.2g}")) for multiple in multiples]
    return [*PEERS, Contender("ring"), *(Contender("zero_ext", budget=budget) for budget in (None, *reversed(budgets)))]


def _build_and_meter(contender: Contender, workload: Workload) -> tuple[Step, Row] | None:
    """The peak counts the weights, the gradients and the optimizer's state, which a first, short step creates."""
    footprint, losses = Footprint(), []
    try:
        step = contenders.build(contender, workload)
        losses.append(step(workload.short_batches))
        peak = footprint.peak_of(lambda: losses.append(step(workload.batches)))
    except (zero_ext.ConfigError, Skipped) as refusal:
        events.tell("notes", f"{contender.name} is left out. {refusal}")
        return None
    return step, {"losses": worst(losses), "peak_bytes": worst([peak])[0]}
