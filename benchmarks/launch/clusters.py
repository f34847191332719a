"""The launcher's command lines for each place where ranks can run."""

import argparse
import os
import socket
import sys
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

from benchmarks import BenchmarkError
from benchmarks.launch.network import INTERFACE, Node, emulated_nodes
from benchmarks.launch.processes import Command

LAUNCHER = [sys.executable, "-m", "deepspeed.launcher.runner"]


def _variables(interface: str) -> dict[str, str]:
    return {"OMP_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": interface, "NCCL_SOCKET_IFNAME": interface}


class Local(NamedTuple):
    ranks: int | None = None

    def commands(self, script: Sequence[str], usual_ranks: int) -> list[Command]:
        with socket.socket() as probe:
            probe.bind(("127.0.0.1", 0))
            port = probe.getsockname()[1]
        # With no hostfile named, the launcher would use a cluster's default one.
        flags = ["--hostfile", os.devnull, "--num_accelerators", str(self.ranks or usual_ranks)]
        return [Command([*LAUNCHER, *flags, "--master_port", str(port), *script], _variables("lo"))]


class Hosts(NamedTuple):
    """Real nodes. ``flags`` go to the launcher as they are."""

    hostfile: Path
    flags: Sequence[str] = ()
    ranks: int | None = None

    def commands(self, script: Sequence[str], usual_ranks: int = 0) -> list[Command]:
        parser = argparse.ArgumentParser(add_help=False)
        parser.add_argument("--master_addr", default=self.first_host())
        parser.add_argument("--master_port", default="29500")
        master = parser.parse_known_args(self.flags)[0]
        # Slurm's ranks learn of the master from these alone.
        variables = {"OMP_NUM_THREADS": "1", "MASTER_ADDR": master.master_addr, "MASTER_PORT": master.master_port}
        slots = ["--num_accelerators", str(self.ranks)] if self.ranks else []
        return [Command([*LAUNCHER, "--hostfile", str(self.hostfile), *slots, *self.flags, *script], variables)]

    def first_host(self) -> str:
        """Also a check: given a file that it cannot find, the launcher runs on this machine alone."""
        try:
            lines = self.hostfile.read_text().splitlines()
        except (OSError, UnicodeError) as error:
            raise BenchmarkError(f"The hostfile {self.hostfile} cannot be read: {error}") from None
        hosts = [line.split()[0] for line in lines if line.strip() and not line.lstrip().startswith("#")]
        if not hosts:
            raise BenchmarkError(f"The hostfile {self.hostfile} names no host. Give a line `HOST slots=N` for each.")
        return hosts[0]


class Emulated(NamedTuple):
    nodes: list[Node]
    hostfile: Path
    rate: str | None

    def flags(self, node_rank: int) -> list[str]:
        return ["--no_ssh", "--node_rank", str(node_rank), "--master_addr", self.nodes[0].address]

    def commands(self, script: Sequence[str], usual_ranks: int = 0) -> list[Command]:
        commands = []
        for node_rank, node in enumerate(self.nodes):
            (command,) = Hosts(self.hostfile, self.flags(node_rank)).commands(script)
            commands.append(Command(node.wrap(command.arguments), _variables(INTERFACE)))
        return commands


Cluster = Local | Hosts | Emulated


@contextmanager
def emulated(count: int, rate: str | None = None, ranks: int | None = None) -> Iterator[Emulated]:
    with emulated_nodes(count, rate) as nodes, tempfile.TemporaryDirectory() as folder:
        hostfile = Path(folder, "hostfile")
        hostfile.write_text("".join(f"{node.address} slots={ranks or 1}\n" for node in nodes))
        yield Emulated(nodes, hostfile, rate)
