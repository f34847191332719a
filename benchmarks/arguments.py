"""The command line."""

import argparse
from collections.abc import Callable
from pathlib import Path

from benchmarks.suites import SUITES
from zero_ext.plan.schedules import SCHEDULES

SUITE_OPTIONS = ("rounds", "micro_batches", "schedules", "model", "steps", "accelerator")


def _at_least(lowest: int) -> Callable[[str], int]:
    def parse(text: str) -> int:
        if not text.isdecimal() or int(text) < lowest:
            raise argparse.ArgumentTypeError(f"give a whole number, {lowest} or more, not {text!r}")
        return int(text)

    return parse


def _parser() -> argparse.ArgumentParser:
    listing = [
        f"  {name:14}{suite.title}{'' if suite.by_default else ' (only if named)'}" for name, suite in SUITES.items()
    ]
    parser = argparse.ArgumentParser(
        prog="python -m benchmarks",
        description="Runs stock DeepSpeed, PyTorch and zero_ext on the same work, on GPUs if there are any.",
        epilog="\n".join(["suites:", *listing, "", "With --hostfile, all that follows -- goes to the launcher."]),
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    add = parser.add_argument
    add("--suite", nargs="+", action="extend", choices=SUITES, metavar="NAME", help="the suites to run")
    add("--quick", action="store_true", help="smaller models and fewer rounds")
    add("--out", type=Path, default=Path("out/benchmarks"), metavar="DIR", help="default: %(default)s")

    add = parser.add_argument_group("where to run").add_argument
    add("--ranks", type=_at_least(1), metavar="N", help="ranks on each node")
    add("--hostfile", type=Path, metavar="FILE", help="run on these nodes, through the deepspeed launcher")
    add("--emulate-nodes", type=_at_least(2), metavar="N", help="run on N network namespaces; needs root and iproute2")
    add("--link", metavar="RATE", help="cap each emulated node's link, such as 100mbit")
    add("--accelerator", metavar="MODULE", help="a module that each rank imports first, to get a stand-in for a GPU")

    add = parser.add_argument_group("what to run").add_argument
    add("--rounds", type=_at_least(2), metavar="N", help="timed turns for each pipeline contender")
    add("--micro-batches", type=_at_least(1), metavar="N", help="micro-batches in a pipeline step")
    add("--schedules", nargs="+", choices=SCHEDULES, metavar="NAME", help=f"of {', '.join(SCHEDULES)}")
    add("--model", metavar="NAME", help="a causal language model on the Hugging Face hub, or a folder with one")
    add("--steps", type=_at_least(3), metavar="N", help="steps in each soak run")
    return parser


def parse(words: list[str]) -> argparse.Namespace:
    """Refuses any setting that would have no effect."""
    parser = _parser()
    cut = words.index("--") if "--" in words else len(words)
    given = parser.parse_args(words[:cut])
    given.launcher_flags = words[cut + 1 :]
    given.suite = list(dict.fromkeys(given.suite or (name for name, suite in SUITES.items() if suite.by_default)))
    if given.hostfile and given.emulate_nodes:
        parser.error("--hostfile and --emulate-nodes each say where to run. Give one of them.")
    if given.link is not None and not given.emulate_nodes:
        parser.error("--link caps emulated links, so it needs --emulate-nodes.")
    if given.launcher_flags and not given.hostfile:
        parser.error("flags for the launcher, after --, need --hostfile.")
    users = {option: [name for name, suite in SUITES.items() if option in suite.options] for option in SUITE_OPTIONS}
    for option in ("ranks", "hostfile", "emulate_nodes"):
        users[option] = [name for name, suite in SUITES.items() if suite.ranks]
    for option, names in users.items():
        if getattr(given, option) is not None and not set(names) & set(given.suite):
            parser.error(f"--{option.replace('_', '-')} applies only to these suites: {', '.join(names)}.")
    return given
