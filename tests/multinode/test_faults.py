"""A faulty node ends the job. All of it runs under the real launcher, with ``--no_ssh``, on emulated nodes."""

import json
import queue
import signal
import time
from pathlib import Path

import pytest

from benchmarks.launch.processes import Launchers

SCRIPT = str(Path(__file__).with_name("jobs.py"))
STARTUP_TIMEOUT, TIMEOUT = 2, 5
# For a busy machine to print tracebacks and exit. The time-outs that these replace are 10 minutes or more.
SLACK = 25
TRAINING_JOBS = ("pipeline", "overlap", "zero3", "early_gather")


class Run:
    def __init__(self, cluster, folder, section, cases):
        self.folder, self.cases = folder, cases
        self.commands = cluster.commands([SCRIPT, str(folder), json.dumps(section), *cases])
        self.statuses, self.launcher_statuses, self.seconds = {}, {}, {}

    def follow(self, strike=None):
        """``strike(launchers)`` is called once every case trains on both nodes."""
        training, struck, lines = set(), None, []
        with Launchers(self.commands) as launchers:
            try:
                for node, line, status in launchers.outputs(silence=90):
                    if line is None:
                        self.launcher_statuses[node] = status
                    elif not line.startswith("case {"):
                        lines.append(line)
                    elif "status" in (event := json.loads(line.removeprefix("case "))):
                        key = event["case"], event["rank"]
                        assert struck or not strike, f"{key} ended before the fault:\n{self.log(*key)}"
                        self.statuses[key] = event["status"]
                        self.seconds[key] = struck and time.monotonic() - struck
                    else:
                        training.add((event["case"], event["rank"]))
                        assert strike, f"{event} trains in spite of the fault"
                        if len(training) == 2 * len(self.cases):
                            strike(launchers)
                            struck = time.monotonic()
            except queue.Empty:
                pytest.fail("\n".join([f"The job hangs. Only these ended: {self.statuses}", *lines]))
        print(*lines, self.seconds, sep="\n")

    def log(self, case, rank):
        return (self.folder / f"{case}.{rank}").read_text()

    def assert_failed(self, rank):
        assert self.launcher_statuses[rank] != 0
        for case in self.cases:
            assert self.statuses[case, rank] != 0, self.log(case, rank)
            assert (self.seconds[case, rank] or 0) < TIMEOUT + SLACK, self.log(case, rank)


@pytest.mark.slow
def test_a_node_that_differs_is_named_at_start_up(two_nodes, tmp_path):
    errors = {
        "no_plugin": f"rank 1 did not start it within {STARTUP_TIMEOUT} s",
        "version": "differs on rank 1: version is '0.0.1' on rank 1",
        "section": "differs on rank 1: gather.bucket_size is 4096 on rank 1",
    }
    cases = [f"{job}:{fault}" for job in ("pipeline", "zero3", "early_gather") for fault in errors]
    run = Run(two_nodes, tmp_path, {"startup_timeout": STARTUP_TIMEOUT}, [*cases, "replicas:no_plugin"])
    run.commands[1].variables["ZERO_EXT_DISABLE"] = "1"
    run.follow()
    for rank in (0, 1):
        run.assert_failed(rank)
    for case in run.cases:
        assert "ConfigError" in run.log(case, 0) and errors[case.partition(":")[2]] in run.log(case, 0), case


def training_run(cluster, folder):
    return Run(cluster, folder, {"timeout": TIMEOUT}, [f"{job}:none" for job in TRAINING_JOBS])


@pytest.mark.slow
def test_a_killed_node_ends_the_other(two_nodes, tmp_path):
    run = training_run(two_nodes, tmp_path)
    run.follow(lambda launchers: launchers.signal(1, signal.SIGKILL))
    run.assert_failed(0)


@pytest.mark.slow
def test_a_node_that_is_cut_off_ends_both(two_nodes, tmp_path):
    """Nothing closes the connections, so only the time-out can end the waits, point-to-point ones among them."""
    run = training_run(two_nodes, tmp_path)
    run.follow(lambda _: two_nodes.nodes[1].cut_off())
    for rank in (0, 1):
        run.assert_failed(rank)
        log = run.log("pipeline:none", rank)  # it was waiting either on gloo or on the side channel
        assert f"{TIMEOUT}000ms" in log or f"timed out after {TIMEOUT} s" in log
