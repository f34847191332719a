"""The ZERO_EXT environment variable, from the launcher's shell to the engine."""

import json
import os
import subprocess

import deepspeed
import pytest
from deepspeed.launcher import multinode_runner, runner

from tests.activation.test_ways_in import BASE, is_active, started
from tests.harness import on_ranks
from zero_ext import ConfigError, activation
from zero_ext.config.settings import Settings, parse_section
from zero_ext.config.source import effective_settings, settings_in

SECTION = {"cache": {"every": 7, "gc_every": 3}, "watch": {"report_dir": "a b;$(touch x)'\"`"}}


def test_its_values(monkeypatch):
    meanings = {"": None, " 1 ": True, "true": True, "0": False, "{}": True, json.dumps(SECTION): SECTION}
    for text, section in meanings.items():
        monkeypatch.setenv("ZERO_EXT", text)
        assert settings_in({}) == (None if section is None else parse_section(section))
        assert effective_settings({"zero_ext": {}}) == Settings()
    mistakes = {"2": "give an object", "maybe": "give 1, or", "{cache": "give 1, or", '{"cach": 1}': "Did you mean"}
    for text, message in mistakes.items():
        monkeypatch.setenv("ZERO_EXT", text)
        with pytest.raises(ConfigError, match=f"(?s)variable ZERO_EXT=.*{message}"):
            effective_settings({})


@on_ranks(1)
def test_it_switches_an_unchanged_script_on():
    activation.arm()
    os.environ["ZERO_EXT"] = '{"cache": {"every": 7}}'
    assert started(config={**BASE, "zero_ext": False}) == [] and not is_active()
    assert started(deepspeed.initialize, config=BASE) == ["zero_ext 0.2.0 active: gather, cache (every 7 steps)"]


@pytest.mark.quick
@on_ranks(1)
def test_every_multi_node_runner_passes_it_on():
    """The launcher's own code builds each command. A mock takes it in place of pdsh, mpirun or srun."""
    activation.arm()
    os.environ["ZERO_EXT"] = json.dumps(SECTION)
    with open("hosts", "w") as hosts, open(".deepspeed_env", "w") as left_by_accelerate:
        hosts.write("127.0.0.1 slots=1\n127.0.0.2 slots=1\n")
        left_by_accelerate.write("ZERO_EXT=0\n")

    def command_of(launcher):
        def take(command, **_):
            raise SystemExit(command)

        with pytest.MonkeyPatch.context() as patch, pytest.raises(SystemExit) as taken:
            for kind in multinode_runner.MultiNodeRunner.__subclasses__():
                patch.setattr(kind, "backend_exists", lambda self: True)
            patch.setattr(subprocess, "Popen", take)
            runner.main(["-H", "hosts", "--no_ssh_check", "--master_addr", "127.0.0.1", "--launcher", launcher, "x.py"])
        return taken.value.code

    exports = next(word for word in command_of("pdsh") if "export ZERO_EXT=" in word)
    shell = subprocess.run(["sh", "-c", f"{exports} printenv ZERO_EXT"], env={}, text=True, capture_output=True)
    value = shell.stdout.strip()
    assert f"ZERO_EXT={value}" in command_of("openmpi") and f"ZERO_EXT={value}" in command_of("mpich")
    assert any(f"ZERO_EXT={value}" in word.split(",") for word in command_of("slurm"))
    os.environ["ZERO_EXT"] = value
    assert settings_in({}) == parse_section(SECTION)
