"""Runs one suite, and gathers what its ranks report into that suite's part of the results."""

import os
import sys
import time
from datetime import datetime, timezone
from pathlib import Path
from typing import Any

import zero_ext
from benchmarks import ROOT, events
from benchmarks.launch.clusters import Cluster, Emulated, Hosts
from benchmarks.launch.job import Job
from benchmarks.launch.processes import Launchers
from benchmarks.launch.progress import Progress
from benchmarks.suites import SUITES
from zero_ext.errors import ConfigError

# A path, since the launcher drops --module under Slurm.
RANK_SCRIPT = ROOT / "benchmarks" / "launch" / "rank_script.py"
ELSEWHERE = "elsewhere"


def collect(name: str, quick: bool, options: dict[str, Any], cluster: Cluster, log: Path) -> dict[str, Any]:
    """The status is done, skipped or failed; or ``ELSEWHERE`` if all went well but rank 0 was not heard here."""
    start, progress = time.monotonic(), Progress(name, sys.stderr)
    result: dict[str, Any] = {
        "status": None,
        "reason": None,
        "date": datetime.now(timezone.utc).isoformat(timespec="seconds"),
        "quick": quick,
        "options": options,
        "setting": {},
        "notes": [],
        "rows": [],
    }
    progress.show("starting")
    if SUITES[name].ranks:
        emulated = isinstance(cluster, Emulated)
        job = Job(name, quick, options, not isinstance(cluster, Hosts), emulated, os.getenv("CUDA_VISIBLE_DEVICES"))
        _launch(job, cluster, log, result, progress)
        if isinstance(cluster, Emulated) and result["setting"]:
            result["setting"]["link"] = cluster.rate
    else:
        result["setting"] = {"labels": ["simulated"], "versions": {"zero_ext": zero_ext.__version__}}
        try:
            result.update(status="done", rows=list(SUITES[name].run(quick, options)))
        except ConfigError as error:
            result.update(status="failed", reason=str(error))
    result["seconds"] = round(time.monotonic() - start, 1)
    progress.finish(f"{result['status']} after {result['seconds']:.0f} s")
    return result


def _launch(job: Job, cluster: Cluster, log: Path, result: dict[str, Any], progress: Progress) -> None:
    commands = cluster.commands([str(RANK_SCRIPT), job.encode()], SUITES[job.suite].ranks)
    errors, last_line, finished, failed = [], "", False, 0
    with log.open("w", encoding="utf-8", buffering=1) as file, Launchers(commands) as launchers:
        for launcher, line, status in launchers.outputs():
            if line is None:
                if failed := status or 0:
                    break  # the other nodes would wait for this one
            elif event := events.parse(line):
                kind, value = event
                finished |= kind == "finished"
                if kind == "error":
                    errors.append(value)
                elif kind == "progress":
                    progress.show(value)
                elif kind in ("rows", "notes"):
                    result[kind].append(value)
                elif kind == "update":
                    result.update(value)
            elif line:
                last_line = line
                print(f"node {launcher}: {line}" if len(commands) > 1 else line, file=file)
    # The launcher's status is 0 when a signal ends its own child, so the ranks must have said that they finished.
    if failed or errors or not finished:
        cause = errors[0] if errors else f"The launcher ended with status {failed}: {last_line}"
        result.update(status="failed", reason=f"{cause} (see {log.name})")
    elif result["status"] is None:
        result["status"] = ELSEWHERE
