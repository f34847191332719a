"""Each kind of install brings the start-up hook and the command, and uninstalling takes them away."""

import os
import shutil
import subprocess
import sys
import sysconfig

import pytest

from tests.harness import ROOT

HOOKED = "import sys; print(sum(type(finder).__name__ == 'ZeroExtFinder' for finder in sys.meta_path))"


def run(*command, cwd, **env):
    result = subprocess.run(list(map(str, command)), cwd=cwd, env={**os.environ, **env}, text=True, capture_output=True)
    assert result.returncode == 0, result.stdout + result.stderr
    return result


@pytest.fixture
def source(tmp_path):
    folder = tmp_path / "source"
    shutil.copytree(ROOT / "zero_ext", folder / "zero_ext", ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("setup.py", "pyproject.toml", "README.md"):
        shutil.copy(ROOT / name, folder)
    return folder


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["wheel", "git", "editable"])
def test_install_and_uninstall(kind, source, tmp_path):
    run(sys.executable, "-m", "venv", "--without-pip", "venv", cwd=tmp_path)
    python = tmp_path / "venv" / "bin" / "python"
    site = next((tmp_path / "venv").glob("lib/python*/site-packages"))
    # The new environment borrows this one's packages, though not its .pth files.
    (site / "borrowed.pth").write_text(sysconfig.get_path("purelib"))
    pip, offline = [python, "-m", "pip"], ["--no-deps", "--no-build-isolation", "--no-index"]
    target = ["-e", source]
    if kind == "wheel":
        run(*pip, "wheel", *offline, source, cwd=tmp_path)
        target = list(tmp_path.glob("*.whl"))
    elif kind == "git":
        author = ["-c", "user.name=test", "-c", "user.email=test@example.invalid"]
        for command in (["init"], ["add", "."], [*author, "commit", "-m", "Source"]):
            run("git", *command, cwd=source)
        target = [f"git+{source.as_uri()}"]
    run(*pip, "install", "--ignore-installed", *offline, *target, cwd=tmp_path)

    assert run(python, "-c", HOOKED, cwd=tmp_path).stdout == "1\n"
    loaded = run(python, "-c", "import sys; print(*sys.modules)", cwd=tmp_path).stdout.split()
    assert not {"torch", "deepspeed", "zero_ext"} & set(loaded)
    assert "zbv" in run(python.with_name("zero-ext"), "schedule", cwd=tmp_path).stdout

    # A stand-in for a DeepSpeed that the plugin cannot attach to. Importing it must still work.
    (tmp_path / "deepspeed.py").write_text("")
    assert "zero_ext cannot start" in run(python, "-c", "import deepspeed", cwd=tmp_path).stderr
    assert run(python, "-c", "import deepspeed", cwd=tmp_path, ZERO_EXT_DISABLE="1").stderr == ""

    run(*pip, "uninstall", "--yes", "zero_ext", cwd=tmp_path)
    assert run(python, "-c", HOOKED, cwd=tmp_path).stdout == "0\n"
    assert [path.name for path in site.glob("*.pth")] == ["borrowed.pth"]
