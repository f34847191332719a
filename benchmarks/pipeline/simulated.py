"""The schedules on more ranks than there are: equal stages, free transfers, and a backward pass of two forwards."""

from collections.abc import Iterator, Sequence

from benchmarks.suites import Row
from zero_ext.plan.schedules import SCHEDULES, placement_for
from zero_ext.plan.simulator import simulate

RANKS = 64


def run(quick: bool, micro_batches: int | None = None, schedules: Sequence[str] | None = None) -> Iterator[Row]:
    for count in [micro_batches] if micro_batches else [128] if quick else [128, 512]:
        for name in schedules or SCHEDULES:
            figures = simulate(name, placement_for(name, RANKS), count)
            yield {
                "schedule": name,
                "ranks": RANKS,
                "micro_batches": count,
                "over_limit": figures.over_limit,
                "bubble": figures.bubble,
                "peak_activations": figures.peak_activations,
            }
