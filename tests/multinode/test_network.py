"""Emulated nodes: the cap on their links, and that nothing of them is left."""

import json
import signal
import subprocess
import sys
import time

import psutil
import pytest

from benchmarks import BenchmarkError
from benchmarks.launch import network
from tests.harness import ROOT


def namespaces_of(pid):
    listing = subprocess.run(["ip", "netns", "list"], capture_output=True, text=True, check=True).stdout
    return [line.split()[0] for line in listing.splitlines() if line.startswith(f"zero_ext-{pid}-")]


@pytest.mark.slow
def test_both_directions_of_every_link_are_capped(two_nodes):
    rates = []
    for namespace in namespaces_of(psutil.Process().pid):
        queues = json.loads(subprocess.check_output(["tc", "-n", namespace, "-json", "qdisc"]))
        rates += [8 * queue["options"]["rate"] for queue in queues if queue["kind"] == "tbf"]
    assert rates == [10**9] * 4


def test_a_set_up_that_fails_half_way_leaves_nothing(two_nodes, monkeypatch):
    before = namespaces_of(psutil.Process().pid)
    monkeypatch.setattr(network, "INTERFACE", "a-name-too-long-for-an-interface")
    with pytest.raises(BenchmarkError, match="failed"), network.emulated_nodes(3):
        pass
    assert namespaces_of(psutil.Process().pid) == before


@pytest.mark.slow
@pytest.mark.parametrize("stop", [signal.SIGINT, signal.SIGTERM])
def test_an_interrupted_run_leaves_no_namespace_and_no_process(two_nodes, tmp_path, stop):
    command = [sys.executable, "-m", "benchmarks", "--suite", "speed", "--emulate-nodes", "2", "--out", tmp_path]
    # A background job inherits an ignored SIGINT.
    inherited = signal.signal(signal.SIGINT, signal.default_int_handler)
    process = psutil.Popen(command, cwd=ROOT, stderr=subprocess.PIPE, text=True)
    signal.signal(signal.SIGINT, inherited)
    assert "starting" in process.stderr.readline()
    while len(children := process.children()) < 2:
        assert process.poll() is None
        time.sleep(0.02)
    assert len(namespaces_of(process.pid)) == 3
    process.send_signal(stop)
    assert "interrupted" in process.communicate(timeout=60)[1]
    assert process.returncode == 130
    assert not namespaces_of(process.pid)
    assert not any(child.is_running() for child in children)


def test_a_machine_that_cannot_emulate_is_told_what_it_needs(tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", str(tmp_path))
    with pytest.raises(BenchmarkError, match=r"iproute2\. Not on PATH: ip, tc"), network.emulated_nodes(2):
        pass
    for tool in ("ip", "tc"):  # as they answer a user who is not root
        (tmp_path / tool).write_text("#!/bin/sh\necho Permission denied >&2\nexit 1\n")
        (tmp_path / tool).chmod(0o755)
    with pytest.raises(BenchmarkError, match=r"need Linux, root .* Permission denied"), network.emulated_nodes(2):
        pass


def test_rates():
    assert [network.bits_per_second(rate) for rate in ("100mbit", "2.5Gbit", "64kbit")] == [10**8, 25 * 10**8, 64_000]
    for rate in ("100", "fast", "0mbit", "-1mbit", "1mbit burst 1", ""):
        with pytest.raises(BenchmarkError, match="not a link rate"):
            network.bits_per_second(rate)
