"""Summarise the leak watch's files, and write them as one HTML page."""

import argparse
from pathlib import Path

from zero_ext.errors import ZeroExtError


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "place",
        metavar="DIR",
        type=Path,
        nargs="?",
        default=Path("zero_ext_report"),
        help="the watch's report_dir, or one rank's file (default: %(default)s)",
    )
    parser.add_argument("-o", "--output", metavar="FILE", type=Path, help="the page (default: DIR/report.html)")
    parser.add_argument("--run", metavar="N", type=int, dest="run_number", help="from 1 (default: the latest run)")


def run(args: argparse.Namespace) -> int:
    from zero_ext.memory.report.page import render_page
    from zero_ext.memory.report.reader import read_runs
    from zero_ext.memory.report.summary import render_summary

    runs = read_runs(args.place)
    number = len(runs) if args.run_number is None else args.run_number
    if not 1 <= number <= len(runs):
        raise ZeroExtError(f"there is no run {number}: {args.place} holds runs 1 to {len(runs)}.")
    chosen = runs[number - 1]
    if len(runs) > 1:
        chosen.notes.append(f"This is run {number} of {len(runs)}. Choose another with --run.")
    output = args.output or (args.place if args.place.is_dir() else args.place.parent) / "report.html"
    if output.suffix == ".jsonl" or output.resolve() == args.place.resolve():
        raise ZeroExtError(f"the page would overwrite {output}. Name an HTML file with --output.")
    print(render_summary(chosen))
    try:
        output.write_text(render_page(chosen), encoding="utf-8")
    except OSError as error:
        raise ZeroExtError(f"cannot write {output}: {error.strerror}. Choose another place with --output.") from None
    print(f"\nPage: {output}")
    return 0
