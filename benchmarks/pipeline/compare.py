"""Puts contenders through one workload, for their memory or for their speed."""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from benchmarks import events
from benchmarks.measure import check_losses, ratio, spread, take_turns, worst
from benchmarks.meters import metered, reset_peak, settle
from benchmarks.pipeline.contenders import Contender, Step, build, build_limit
from benchmarks.pipeline.workloads import Workload
from benchmarks.suites import Row

Build = Callable[..., Step]  # as contenders.build, for a workload of any kind that has a name
LIMIT = "limit"
# The second loss shows whether the first update was right.
CHECKED_STEPS = 2
TOLERANCE = 2e-4


def loss_of(step: Step) -> float:
    """On this rank. ``worst`` then picks the loss from a rank that knows it."""
    loss = step()
    return -math.inf if loss is None else loss.item()


def memory(workload: Any, field: Sequence[Contender], count: int, build: Build = build) -> list[Row]:
    """Bytes beyond the built engine's, in the second step, on the worst rank. One engine lives at a time."""
    rows = []
    for contender in field:
        events.tell("progress", f"{workload.name}, bytes of {contender.name}")
        step = build(contender, workload, count, loads_data=True)
        with metered() as meter:
            losses = []
            for _ in range(CHECKED_STEPS):
                reset_peak(meter)
                losses.append(loss_of(step))
                settle()
            figures = meter.peak, meter.live
        del step
        peak, held = worst(figures)
        rows.append({**_heading(workload, contender, count), "losses": worst(losses)})
        rows[-1].update(peak_bytes=peak, held_bytes=held, peak_ratio=peak / rows[0].get("peak_bytes", peak))
    check_losses({row["contender"]: row["losses"] for row in rows}, TOLERANCE)
    return rows


def speed(
    workload: Any, field: Sequence[Contender], count: int, rounds: int, with_limit: bool, build: Build = build
) -> list[Row]:
    steps, losses = {}, {}
    for contender in field:
        events.tell("progress", f"{workload.name}, losses of {contender.name}")
        step = steps[contender.name] = build(contender, workload, count, loads_data=False)
        losses[contender.name] = worst([loss_of(step) for _ in range(CHECKED_STEPS)])
    check_losses(losses, TOLERANCE)
    if with_limit:
        steps[LIMIT] = build_limit(workload, count)
        steps[LIMIT]()
        field = [*field, Contender(LIMIT, "")]
    seconds = take_turns(steps, rounds, workload.name)
    return [
        {**_heading(workload, contender, count), "contender": name, "losses": losses.get(name), **timing(name, seconds)}
        for contender, name in zip(field, steps, strict=True)
    ]


def timing(name: str, seconds: Mapping[str, Sequence[float]]) -> Row:
    """The fields for one contender's times, beside the first contender's and the limit's."""
    own, first = seconds[name], next(iter(seconds.values()))
    return {
        "rounds": len(own),
        **spread("ms", [1e3 * each for each in own]),
        **ratio("time_ratio", own, first),
        **(ratio("over_limit", own, seconds[LIMIT]) if LIMIT in seconds else {}),
    }


def _heading(workload: Workload, contender: Contender, count: int) -> Row:
    return {"workload": workload.name, **contender.fields(), "micro_batches": count}
