"""Runs a script under the real ``deepspeed`` launcher."""

import os
import signal
import socket
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parents[2]


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def launch(*arguments, ranks=2, env=None, cwd=None, timeout=240, check=True):
    """``deepspeed ARGUMENTS`` on loopback. The result's ``stdout`` holds both output streams."""
    command = [sys.executable, "-m", "deepspeed.launcher.runner", "--num_accelerators", str(ranks)]
    command += ["--master_addr", "127.0.0.1", "--master_port", str(free_port()), *map(str, arguments)]
    env = {**os.environ, "GLOO_SOCKET_IFNAME": "lo", **(env or {})}
    process = subprocess.Popen(
        command, env=env, cwd=cwd, text=True, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, start_new_session=True
    )
    try:
        output = process.communicate(timeout=timeout)[0]
    except subprocess.TimeoutExpired:
        os.killpg(process.pid, signal.SIGKILL)
        raise AssertionError(f"no end after {timeout} s:\n{process.communicate()[0]}") from None
    assert not check or process.returncode == 0, output
    return subprocess.CompletedProcess(command, process.returncode, output)
