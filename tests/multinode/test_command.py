"""The benchmark command from end to end, as a user runs it on each node of a cluster that has no ssh."""

import json
import sys

import pytest

from benchmarks.launch.network import INTERFACE
from benchmarks.launch.processes import Command, Launchers
from tests.pipe.trial import require_exact_stock


@pytest.mark.slow
def test_results_reach_the_first_node_without_a_shared_folder(two_nodes, tmp_path):
    require_exact_stock()
    commands = []
    for index, node in enumerate(two_nodes.nodes):
        words = [sys.executable, "-m", "benchmarks", "--suite", "speed", "--quick", "--schedules", "zb1p"]
        words += ["--rounds", "2", "--micro-batches", "2", "--out", str(tmp_path / f"node {index}")]
        words += ["--hostfile", str(two_nodes.hostfile), "--", *two_nodes.flags(index)]
        commands.append(Command(node.wrap(words), {"GLOO_SOCKET_IFNAME": INTERFACE}))
    with Launchers(commands) as launchers:
        outputs = list(launchers.outputs(silence=200))
    printed = ["\n".join(output.line or "" for output in outputs if output.launcher == index) for index in (0, 1)]
    assert [output.status for output in outputs if output.line is None] == [0, 0], printed

    result = json.loads((tmp_path / "node 0" / "results.json").read_text())["suites"]["speed"]
    assert (result["status"], result["setting"]["nodes"], result["setting"]["ranks"]) == ("done", 2, 2)
    assert {"python", "torch", "deepspeed", "zero_ext"} <= set(result["setting"]["versions"])
    assert [row["contender"] for row in result["rows"]] == ["stock 1f1b", "zero_ext zb1p, overlap", "limit"]
    assert "zero_ext zb1p, overlap" in printed[0] and (tmp_path / "node 0" / "speed.png").exists()
    assert "on the node of rank 0" in printed[1] and not (tmp_path / "node 1" / "results.json").exists()
