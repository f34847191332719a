"""Emulated nodes: network namespaces on one switch, each behind a link with a capped rate."""

import os
import re
import secrets
import shutil
import subprocess
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

from benchmarks import BenchmarkError
from benchmarks.launch.signals import uninterrupted

INTERFACE = "uplink"
MAX_NODES = 250
_UNITS = {"kbit": 10**3, "mbit": 10**6, "gbit": 10**9}
_NEEDS = "Emulated nodes need Linux, root (or CAP_SYS_ADMIN and CAP_NET_ADMIN), and `ip` and `tc` from iproute2"


class Node(NamedTuple):
    name: str
    address: str

    def wrap(self, command: list[str]) -> list[str]:
        return ["ip", "netns", "exec", self.name, *command]

    def cut_off(self) -> None:
        """Drop the node's traffic without a word to either end, as a failed switch would."""
        _run("ip", "-n", self.name.rpartition("-")[0], "link", "set", _port(self), "nomaster")


def bits_per_second(rate: str) -> int:
    match = re.fullmatch(r"([0-9]+(?:\.[0-9]+)?)([kmg]bit)", rate.lower())
    if not match or (bits := int(float(match[1]) * _UNITS[match[2]])) < 1000:
        raise BenchmarkError(f"{rate!r} is not a link rate. Give 1kbit or more, such as 100mbit or 2.5gbit.")
    return bits


@contextmanager
def emulated_nodes(count: int, rate: str | None = None) -> Iterator[list[Node]]:
    """Nothing is added to the machine's own network, and the nodes reach only each other."""
    if not 2 <= count <= MAX_NODES:
        raise BenchmarkError(f"The number of emulated nodes must be from 2 to {MAX_NODES}, and is {count}.")
    bits = None if rate is None else bits_per_second(rate)
    if missing := [tool for tool in ("ip", "tc") if not shutil.which(tool)]:
        raise BenchmarkError(f"{_NEEDS}. Not on PATH: {', '.join(missing)}.")
    switch = f"zero_ext-{os.getpid()}-{secrets.token_hex(2)}"
    nodes = [Node(f"{switch}-{index}", f"10.213.0.{index + 1}") for index in range(count)]
    try:
        _run("ip", "netns", "add", switch)
        _run("ip", "-n", switch, "link", "add", "switch", "up", "type", "bridge")
        for node in nodes:
            _plug_in(node, switch, bits)
        yield nodes
    finally:
        with uninterrupted():
            for name in (switch, *(node.name for node in nodes)):  # some may not have been made yet
                subprocess.run(["ip", "netns", "delete", name], capture_output=True, start_new_session=True)


def _plug_in(node: Node, switch: str, bits: int | None) -> None:
    port = _port(node)
    _run("ip", "netns", "add", node.name)
    _run("ip", "-n", switch, "link", "add", port, "type", "veth", "peer", "name", INTERFACE, "netns", node.name)
    _run("ip", "-n", switch, "link", "set", port, "master", "switch", "up")
    _run("ip", "-n", node.name, "address", "add", f"{node.address}/24", "dev", INTERFACE)
    for device in ("lo", INTERFACE):
        _run("ip", "-n", node.name, "link", "set", device, "up")
    if bits is not None:
        burst = max(2**16, bits // 8 // 250)  # the bucket must last for one tick of the kernel's timer
        cap = ("root", "tbf", "rate", f"{bits}bit", "burst", str(burst), "latency", "100ms")
        for namespace, device in ((node.name, INTERFACE), (switch, port)):  # a queue slows only what it sends
            _run("tc", "-n", namespace, "qdisc", "add", "dev", device, *cap)


def _port(node: Node) -> str:
    return f"port{node.name.rpartition('-')[2]}"


def _run(*command: str) -> None:
    result = subprocess.run(command, capture_output=True, text=True)
    if result.returncode:
        raise BenchmarkError(f"{_NEEDS}. `{' '.join(command)}` failed: {result.stderr.strip()}")
