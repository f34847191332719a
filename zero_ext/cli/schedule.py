"""Compare the pipeline schedules for your ranks and micro-batches, and draw their timelines."""

import argparse
import shutil
import string

from zero_ext.cli.arguments import count
from zero_ext.config.settings import parse_name
from zero_ext.errors import ConfigError
from zero_ext.plan.lowering import TICKS
from zero_ext.plan.program import PlanOptions, proven_program
from zero_ext.plan.ring import simulate_wave
from zero_ext.plan.schedules import RING, SCHEDULES, Placement, placement_for
from zero_ext.plan.simulator import Figures, simulate
from zero_ext.wording import table

# Planning takes time in proportion to the forward passes, and to the square of the ranks.
MAX_RANKS, MAX_FORWARD_PASSES = 256, 2**18
_HEADINGS = "schedule", "step / ideal", "bubble", "peak activations", "transfers"
LEGEND = (
    "One character is one stage's forward pass. F forward, BB backward, I input backward, W weight backward, . idle.\n"
    "Lower case is a rank's second stage (and its fourth, and so on)."
)


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("names", nargs="*", metavar="SCHEDULE", help="schedules to show (default: all but ring)")
    parser.add_argument("--ranks", type=count, default=4, metavar="N", help="ranks in one pipeline (default: 4)")
    parser.add_argument("--micro-batches", type=count, metavar="N", help="per step (default: twice the ranks)")
    parser.add_argument(
        "--stages-per-rank",
        type=count,
        default=2,
        metavar="N",
        help="for interleaved, and the ring's layers (default: 2)",
    )


def run(args: argparse.Namespace) -> int:
    try:
        names = [parse_name(name, [*SCHEDULES, RING]) for name in args.names] or list(SCHEDULES)
    except ValueError as error:
        raise ConfigError(f"unknown schedule in {' '.join(args.names)}: {error}.") from None
    if args.stages_per_rank < 2 and names != [RING]:
        raise ConfigError("interleaving needs --stages-per-rank 2 or more.")
    if args.micro_batches and names == [RING]:
        raise ConfigError("a wave of the ring has one micro-batch for each rank. Leave --micro-batches out.")
    micro_batches = args.micro_batches or 2 * args.ranks
    most = max(micro_batches, 2 * args.ranks * (RING in names))
    if args.ranks > MAX_RANKS or args.ranks * args.stages_per_rank * most > MAX_FORWARD_PASSES:
        raise ConfigError(
            f"it simulates at most {MAX_RANKS} ranks and {MAX_FORWARD_PASSES:,} forward passes (ranks x stages "
            "per rank x micro-batches). --ranks counts the ranks of one pipeline, without its data-parallel replicas."
        )
    if RING in names:
        _print_ring(args.ranks, args.ranks * args.stages_per_rank)
        if not (names := [name for name in names if name != RING]):
            return 0
        print()
    print(f"Simulated: {args.ranks} ranks, {micro_batches} micro-batches, equal stages, free transfers.\n")

    fitting, refusals = {}, []
    for name in names:
        placement = placement_for(name, args.ranks, args.stages_per_rank)
        try:
            fitting[name] = placement, simulate(name, placement, micro_batches)
        except ConfigError as error:
            refusals.append(str(error))
    rows = [_HEADINGS]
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


def _print_ring(ranks: int, layers: int) -> None:
    callers, time, transfers = simulate_wave(ranks, layers)
    print(f"Simulated: the ring with activations moving, {ranks} ranks, {layers} equal layers, free transfers.\n")
    costs = f"{time / layers:.3f}", f"{1 - layers / time:.1%}", str(ranks), f"{2 * transfers / ranks:g}"
    print(table([_HEADINGS, (RING, *costs)]))
    print("\nActivations are in micro-batches. Transfers are per micro-batch.\n")
    rows = [["."] * time for _ in callers]
    for row, mine in zip(rows, callers, strict=True):
        for tick, caller in mine.items():
            row[tick] = string.ascii_lowercase[caller % 26]
    print(f"{RING}\n{_drawn(rows, shutil.get_terminal_size((120, 24)).columns)}\n")
    print("One character is one layer's forward pass: a for rank 0's micro-batch, b for rank 1's, and so on. . idle.")
    print("The backward wave goes through the layers in reverse.")


def timeline(figures: Figures, width: int) -> str:
    rows = [["."] * figures.ticks for _ in figures.starts]
    for row, starts in zip(rows, figures.starts, strict=True):
        stages = sorted({action.stage for _, action in starts})
        for tick, (kind, stage, _) in starts:
            letter = kind.value.lower() if stages.index(stage) % 2 else kind.value
            row[tick : tick + TICKS[kind]] = letter * TICKS[kind]
    return _drawn(rows, width)


def _drawn(rows: list[list[str]], width: int) -> str:
    """A row for each rank. One that is wider than ``width`` loses its middle, where the pattern only repeats."""
    lines = []
    for rank, row in enumerate(map("".join, rows)):
        label = f"  rank {rank:<{len(str(len(rows) - 1))}} "
        half = max((width - len(label) - 3) // 2, 10)
        lines.append(label + (row if len(row) <= 2 * half + 3 else f"{row[:half]} ~ {row[-half:]}"))
    return "\n".join(lines)
