"""Compare the pipeline schedules for your ranks and micro-batches, and draw their timelines."""

import argparse
import shutil

from zero_ext.cli.text import count, table
from zero_ext.config.settings import parse_name
from zero_ext.errors import ConfigError
from zero_ext.pipe.plan.lowering import TICKS
from zero_ext.pipe.plan.program import PlanOptions, proven_program
from zero_ext.pipe.plan.schedules import SCHEDULES, Placement, placement_for
from zero_ext.pipe.plan.simulator import Figures, simulate

# Planning takes time in proportion to the forward passes, and to the square of the ranks.
MAX_RANKS, MAX_FORWARD_PASSES = 256, 2**18
LEGEND = (
    "One character is one stage's forward pass. F forward, BB backward, I input backward, W weight backward, . idle.\n"
    "Lower case is a rank's second stage (and its fourth, and so on)."
)


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("names", nargs="*", metavar="SCHEDULE", help="schedules to show (default: all)")
    parser.add_argument("--ranks", type=count, default=4, metavar="N", help="ranks in one pipeline (default: 4)")
    parser.add_argument("--micro-batches", type=count, metavar="N", help="per step (default: twice the ranks)")
    parser.add_argument("--stages-per-rank", type=count, default=2, metavar="N", help="for interleaved (default: 2)")


def run(args: argparse.Namespace) -> int:
    try:
        names = [parse_name(name, SCHEDULES) for name in args.names] or list(SCHEDULES)
    except ValueError as error:
        raise ConfigError(f"unknown schedule in {' '.join(args.names)}: {error}.") from None
    if args.stages_per_rank < 2:
        raise ConfigError("interleaving needs --stages-per-rank 2 or more.")
    micro_batches = args.micro_batches or 2 * args.ranks
    if args.ranks > MAX_RANKS or args.ranks * args.stages_per_rank * micro_batches > MAX_FORWARD_PASSES:
        raise ConfigError(
            f"it simulates at most {MAX_RANKS} ranks and {MAX_FORWARD_PASSES:,} forward passes (ranks x stages "
            "per rank x micro-batches). --ranks counts the ranks of one pipeline, without its data-parallel replicas."
        )
    print(f"Simulated: {args.ranks} ranks, {micro_batches} micro-batches, equal stages, free transfers.\n")

    fitting, refusals = {}, []
    for name in names:
        placement = placement_for(name, args.ranks, args.stages_per_rank)
        try:
            fitting[name] = placement, simulate(name, placement, micro_batches)
        except ConfigError as error:
            refusals.append(str(error))
    rows = [("schedule", "step / ideal", "bubble", "peak activations", "transfers")]
    for name, (placement, figures) in fitting.items():
        proven_program(name, placement, micro_batches, 0, PlanOptions())
        costs = f"{figures.over_limit:.3f}", f"{figures.bubble:.1%}", f"{figures.peak_activations:g}"
        rows.append((name, *costs, str(_transfers(placement))))
    if fitting:
        print(table(rows))
        print("\nActivations are the worst rank's, in micro-batches. Transfers are per micro-batch.")
        print("Each plan is checked free of deadlock.")
    print("".join(f"\n{refusal}" for refusal in refusals))
    width = shutil.get_terminal_size((120, 24)).columns
    for name, (_, figures) in fitting.items():
        print(f"{name}\n{timeline(figures, width)}\n")
    if fitting:
        print(LEGEND)
    return int(not fitting)


def _transfers(placement: Placement) -> int:
    return 2 * sum(placement.rank_of(stage) != placement.rank_of(stage + 1) for stage in range(placement.stages - 1))


def timeline(figures: Figures, width: int) -> str:
    """A row for each rank. One that is wider than ``width`` loses its middle, where the pattern only repeats."""
    lines = []
    for rank, starts in enumerate(figures.starts):
        stages = sorted({action.stage for _, action in starts})
        cells = ["."] * figures.ticks
        for tick, (kind, stage, _) in starts:
            cells[tick : tick + TICKS[kind]] = (kind.value.lower() if stages.index(stage) % 2 else kind.value) * TICKS[
                kind
            ]
        label, row = f"  rank {rank:<{len(str(len(figures.starts) - 1))}} ", "".join(cells)
        half = max((width - len(label) - 3) // 2, 10)
        lines.append(label + (row if len(row) <= 2 * half + 3 else f"{row[:half]} ~ {row[-half:]}"))
    return "\n".join(lines)
