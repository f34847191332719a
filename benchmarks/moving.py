"""The ring's ways to move, beside the scaled ZeRO-3, on short rows and on long ones."""

import functools
import importlib.util
from collections.abc import Callable, Iterator

import torch.distributed as dist

from benchmarks import Skipped, events
from benchmarks.fine_tuning import contenders
from benchmarks.fine_tuning.contenders import Contender
from benchmarks.fine_tuning.workload import Shape, Workload
from benchmarks.measure import bytes_sent, check_losses, on_gpu, ratio, take_turns, worst
from benchmarks.meters import Footprint
from benchmarks.pipeline import compare
from benchmarks.suites import Row

# With the longest row of the long ones.
FULL = Shape(layers=12, width=192, words=1024, length=1024)
ON_GPU = Shape(layers=24, width=1536, words=32768, length=4096)
QUICK = Shape(layers=12, width=64, words=256, length=256)
LONG_OVER_SHORT = 16
WARM_UP_STEPS = 1  # in which "auto" measures the link and the layers

SCALED = Contender("stock", 3, scaled=True)
RING = SCALED._replace(engine="ring")
FIXED_WAYS = (RING._replace(move="activations"), RING._replace(move="weights"))
AUTO = RING._replace(stages="auto")
WITH_REPLICAS = RING._replace(stages=2)


def run(quick: bool, rounds: int | None = None) -> Iterator[Row]:
    if importlib.util.find_spec("transformers") is None:
        raise Skipped("It needs Transformers. Install the extra: pip install -e '.[bench]'")
    ranks = dist.get_world_size()
    if ranks < 2:
        raise Skipped("Nothing moves on one rank.")
    field = [SCALED, *FIXED_WAYS, AUTO]
    if ranks > 2 and ranks % 2 == 0:
        field.append(WITH_REPLICAS)
    else:
        events.tell("notes", "Two stages with replicas are left out. They need an even number of ranks, from 4.")
    shape = QUICK if quick else ON_GPU if on_gpu() else FULL
    for length in (shape.length // LONG_OVER_SHORT, shape.length):
        workload = Workload(shape._replace(length=length))
        events.tell("notes", workload.description)
        yield from _compare(field, workload, rounds or (2 if quick else 5))
        contenders.destroy_engines()


def _compare(field: list[Contender], workload: Workload, rounds: int) -> Iterator[Row]:
    title = f"{workload.name}, rows up to {workload.shape.length}"
    rows = {}
    steps = {}
    for contender in field:
        events.tell("progress", f"bytes of {contender.name}, {title}")
        rows[contender.name], steps[contender.name] = _build_and_meter(contender, workload)
    check_losses({name: row["losses"] for name, row in rows.items()}, 10 * compare.TOLERANCE)

    seconds = take_turns(steps, rounds, title)
    better = min((seconds[way.name] for way in FIXED_WAYS), key=sum)
    for name, row in rows.items():
        ratios = {
            f"{kind}_ratio": row[f"{kind}_bytes"] / rows[SCALED.name][f"{kind}_bytes"] for kind in ("peak", "sent")
        }
        times = compare.timing(name, seconds)
        if name == AUTO.name:
            times |= ratio("over_better_way", seconds[name], better)
        yield {"workload": title, **row, **ratios, **times}


def _build_and_meter(contender: Contender, workload: Workload) -> tuple[Row, Callable[[], float]]:
    footprint = Footprint()
    step = functools.partial(contenders.build(contender, workload), workload.batches)
    losses = [step() for _ in range(WARM_UP_STEPS)]
    sent = bytes_sent(lambda: losses.append(step()))  # with no meter on, since one slows the layers that "auto" times
    peak = footprint.peak_of(step)
    return {**contender.fields(), "losses": worst(losses), "peak_bytes": worst([peak])[0], "sent_bytes": sent}, step
