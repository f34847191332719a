"""``python -m benchmarks``: runs each suite as a job of its own, so that one's failure loses no other's results."""

import argparse
import sys
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path
from typing import Any

from benchmarks import BenchmarkError, arguments, report
from benchmarks.launch import clusters
from benchmarks.launch.collect import ELSEWHERE, collect
from benchmarks.launch.signals import interruptible
from benchmarks.report.tables import section
from benchmarks.suites import SUITES


def main(words: list[str]) -> int:
    given = arguments.parse(words)
    try:
        suites = report.load(given.out)
        with interruptible(), _cluster(given) as cluster:
            failed = _run(given, cluster, suites)
    except (BenchmarkError, OSError) as error:
        print(f"benchmarks: {error}", file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        print(f"\nbenchmarks: interrupted. The suites that finished are in {given.out}.", file=sys.stderr)
        return 130
    if suites:
        _plot(given.out, suites)
    print(f"The results are in {given.out}{'' if suites else ' on the node of rank 0'}.")
    if failed:
        print(f"benchmarks: failed: {', '.join(failed)}", file=sys.stderr)
    return 1 if failed else 0


def _cluster(given: argparse.Namespace) -> AbstractContextManager[clusters.Cluster]:
    if given.emulate_nodes:
        return clusters.emulated(given.emulate_nodes, given.link, given.ranks)
    if given.hostfile:
        hosts = clusters.Hosts(given.hostfile, given.launcher_flags, given.ranks)
        hosts.first_host()
        return nullcontext(hosts)
    return nullcontext(clusters.Local(given.ranks))


def _run(given: argparse.Namespace, cluster: clusters.Cluster, suites: dict[str, Any]) -> list[str]:
    """Adds to ``suites``, and returns the names of those that failed."""
    given.out.mkdir(parents=True, exist_ok=True)
    failed = []
    for name in given.suite:
        options = {key: value for key in SUITES[name].options if (value := getattr(given, key)) is not None}
        result = collect(name, given.quick, options, cluster, given.out / f"{name}.log")
        if result["status"] == ELSEWHERE:
            continue
        suites[name] = result
        report.save(given.out, suites)
        print(f"\n{section(name, suites[name])}\n", flush=True)
        failed += [name] * (result["status"] == "failed")
    return failed


def _plot(folder: Path, suites: dict[str, Any]) -> None:
    try:
        from benchmarks.report import plots
    except ImportError as error:
        print(f"benchmarks: no plots ({error}). Install the extra: pip install -e '.[bench]'", file=sys.stderr)
    else:
        plots.draw(folder, suites)


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
