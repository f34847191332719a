"""The command, around launchers that only play a part. tests/multinode runs it on the real one."""

import json
import os
import shlex
import sys
from contextlib import nullcontext

import pytest

from benchmarks import events
from benchmarks.__main__ import main
from benchmarks.launch import clusters
from benchmarks.launch.job import Job
from benchmarks.launch.network import Node
from benchmarks.launch.rank import place_rank
from tests.harness import ROOT

SETTING = {"labels": [], "ranks": 8, "nodes": 1, "link": None, "device": "cpu", "backend": "gloo"}
SETTING |= {"hardware": ["a CPU"], "versions": {"torch": "2"}}
ROW = {"workload": "w", "contender": "zero_ext v_half", "schedule": "v_half", "peak_bytes": 9e6, "peak_ratio": 0.9}
STARTED, DONE = ("update", {"setting": SETTING}), [("update", {"status": "done"}), ("finished", 0)]


@pytest.fixture
def launcher(monkeypatch):
    def play(*messages, status=0):
        code = f"from benchmarks import events\nfor m in {messages!r}: events.emit(*m)\nraise SystemExit({status})"
        monkeypatch.setattr(clusters, "LAUNCHER", [sys.executable, "-c", code])

    return play


def run(folder, *words):
    status = main(["--out", str(folder), *words])
    return status, json.loads((folder / "results.json").read_text())


def test_a_run_writes_results_a_table_and_a_plot_and_keeps_earlier_suites(launcher, tmp_path, capsys):
    assert run(tmp_path, "--suite", "simulated", "--schedules", "1f1b", "--micro-batches", "64")[0] == 0
    launcher(STARTED, ("progress", "half way"), ("rows", ROW), *DONE)
    status, results = run(tmp_path, "--suite", "depth")
    assert (status, results["format"], results["version"]) == (0, "zero_ext-benchmarks", 2)
    assert results["suites"]["simulated"]["rows"][0]["over_limit"] == pytest.approx((64 + 63) / 64)
    assert results["suites"]["depth"]["rows"] == [ROW]
    for text in (tmp_path / "results.md").read_text(), capsys.readouterr().out:
        assert "Schedules on 64 ranks (simulated)" in text and "| 9.0 " in text and "a CPU" in text
    assert {path.name for path in tmp_path.glob("*.png")} == {"simulated.png", "depth.png"}


@pytest.mark.parametrize(
    ("messages", "exit_status", "reason"),
    [
        ([STARTED, ("error", "Rank 1: <b>no|good</b>")], 1, "Rank 1: <b>no|good</b>"),
        ([], 3, "ended with status 3"),
        ([STARTED, ("rows", ROW)], 0, "ended with status 0"),
    ],
)
def test_a_failed_suite_is_named_and_loses_no_other(launcher, tmp_path, messages, exit_status, reason):
    launcher(*messages, status=exit_status)
    status, results = run(tmp_path, "--suite", "depth", "simulated", "--schedules", "1f1b", "--micro-batches", "2")
    assert status == 1
    assert [suite["status"] for suite in results["suites"].values()] == ["failed", "done"]
    assert reason in results["suites"]["depth"]["reason"]
    assert "<b>" not in (tmp_path / "results.md").read_text()


def test_results_of_version_1_are_kept(tmp_path):
    earlier = {"status": "done", "reason": None, "quick": False, "setting": SETTING, "notes": [], "rows": [ROW]}
    earlier["targets"] = [{"what": "a peak", "figure": 0.9, "at_most": 0.7, "met": False}]
    stored = {"format": "zero_ext-benchmarks", "version": 1, "suites": {"depth": earlier}}
    (tmp_path / "results.json").write_text(json.dumps(stored))
    status, results = run(tmp_path, "--suite", "simulated", "--schedules", "1f1b", "--micro-batches", "2")
    assert status == 0 and results["suites"]["depth"]["rows"] == [ROW]


def test_a_skipped_suite_is_no_failure(launcher, tmp_path):
    launcher(STARTED, ("update", {"status": "skipped", "reason": "The model x/y cannot be loaded"}), ("finished", 0))
    assert run(tmp_path, "--suite", "hugging_face")[0] == 0
    assert "**Skipped.** The model x/y" in (tmp_path / "results.md").read_text()


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        ("--suite nothing", "invalid choice"),
        ("--link 100mbit", "needs --emulate-nodes"),
        ("--emulate-nodes 1", "2 or more"),
        ("--emulate-nodes 2 --link fast", "not a link rate"),
        ("--emulate-nodes 2 --hostfile hosts", "Give one of them"),
        ("--hostfile missing", "hostfile missing cannot be read"),
        ("--hostfile empty", "names no host"),
        ("-- --no_ssh", "need --hostfile"),
        ("--steps 10", "only to these suites: soak"),
        ("--suite simulated --ranks 4", "--ranks applies only"),
        ("--rounds 1", "2 or more"),
        ("--out taken", "does not hold benchmark results"),
        ("--out empty", "File exists"),
    ],
)
def test_bad_input_is_refused_with_its_cause(words, cause, launcher, tmp_path, monkeypatch, capsys):
    launcher(status=1)
    monkeypatch.chdir(tmp_path)
    (tmp_path / "empty").write_text("# nobody\n")
    (tmp_path / "taken").mkdir()
    (tmp_path / "taken" / "results.json").write_text("[1]")
    with pytest.raises(SystemExit) as stop:
        sys.exit(main(words.split()))
    assert stop.value.code == 2 and cause in capsys.readouterr().err


def test_emulated_results_are_labelled_with_their_link(launcher, tmp_path, monkeypatch):
    (tmp_path / "hosts").write_text("a slots=1\n")
    cluster = clusters.Emulated([Node("a", "127.0.0.1")], tmp_path / "hosts", "100mbit")
    monkeypatch.setattr(Node, "wrap", lambda self, command: command)
    monkeypatch.setattr(clusters, "emulated", lambda *_: nullcontext(cluster))
    launcher(("update", {"setting": {**SETTING, "labels": ["emulated"], "nodes": 2}}), *DONE)
    run(tmp_path, "--suite", "depth", "--emulate-nodes", "2", "--link", "100mbit")
    assert "(emulated)\n\n8 CPU ranks on 2 nodes with 100mbit links" in (tmp_path / "results.md").read_text()


@pytest.mark.parametrize("name", ["pdsh", "slurm"])
def test_the_launchers_command_carries_the_job_as_plain_text(name, tmp_path):
    """The command is built by DeepSpeed's own code, and never run."""
    from deepspeed.launcher import multinode_runner, runner

    (tmp_path / "hosts").write_text("one slots=2\ntwo slots=2\n")
    job = Job("hugging_face", True, {"model": "a b; $(c) 'd'"}, one_machine=False)
    hosts = clusters.Hosts(tmp_path / "hosts", ["--launcher", name, "--master_port=29900"])
    (command,) = hosts.commands(["rank_script.py", job.encode()])
    assert (command.variables["MASTER_ADDR"], command.variables["MASTER_PORT"]) == ("one", "29900")

    given = runner.parse_args(command.arguments[len(clusters.LAUNCHER) :])
    pool = runner.fetch_hostfile(given.hostfile)
    slots = runner.parse_inclusion_exclusion(pool, "", "")
    assert (given.launcher, list(slots)) == (name, ["one", "two"])
    if name == "pdsh":
        words = shlex.split(" ".join(multinode_runner.PDSHRunner(given, "world").get_cmd({}, slots)[0]))
    else:
        words = multinode_runner.SlurmRunner(given, "world", pool).get_cmd({}, slots)
    assert words[-2] == "rank_script.py" and Job.decode(words[-1]) == job


def test_a_local_run_ignores_a_clusters_default_hostfile():
    arguments = clusters.Local().commands(["script"], 4)[0].arguments
    assert f"--hostfile {os.devnull} --num_accelerators 4" in " ".join(arguments)


def test_an_event_is_found_behind_a_hosts_name(capfd):
    events.emit("rows", {"a": 1})
    assert events.parse("node7: " + capfd.readouterr().out.strip()) == ("rows", {"a": 1})
    assert events.parse("an ordinary line") is None


@pytest.mark.parametrize(
    ("gpus", "one_machine", "emulated", "device", "host"),
    [(1, True, False, "0", "rank3"), (4, True, True, "3", "node1"), (2, False, False, "1", None)],
)
def test_ranks_share_a_gpu_only_when_they_must(gpus, one_machine, emulated, device, host):
    variables = {"RANK": "3", "WORLD_SIZE": "4", "LOCAL_RANK": "1", "LOCAL_SIZE": "2", "CROSS_RANK": "1"}
    place_rank(variables, gpus, one_machine, emulated)
    assert (variables["LOCAL_RANK"], variables.get("NCCL_HOSTID")) == (device, host)


def test_slurms_tasks_become_ranks():
    variables = {"SLURM_PROCID": "5", "SLURM_NTASKS": "8", "SLURM_LOCALID": "1", "SLURM_NODEID": "1"}
    place_rank(variables, 4, one_machine=False, emulated=False)
    assert [variables[name] for name in ("RANK", "WORLD_SIZE", "LOCAL_RANK")] == ["5", "8", "1"]
    assert "NCCL_HOSTID" not in variables


def test_every_command_in_the_manual_parses():
    from benchmarks.arguments import parse

    lines = (ROOT / "benchmarks" / "README.md").read_text().splitlines()
    commands = [shlex.split(line, comments=True)[3:] for line in lines if line.startswith("python -m benchmarks")]
    assert len(commands) > 5 and all(parse(words).suite for words in commands)
