"""Runs tests on other releases than the installed ones: ``python -m tests.releases [--older | --hf] [PYTEST ARGS]``.

By default it runs them on each supported DeepSpeed release. The releases run side by side.
"""

import argparse
import os
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor

from zero_ext import hf

RELEASES = ("0.18.9", "0.19.9", "0.20.4")
OLDEST_HF = [f"{name}=={release}" for name, release in hf.OLDEST.items()]


def passes_on(requirements, pytest_arguments):
    """The releases go in front of the installed ones, which supply their dependencies."""
    with tempfile.TemporaryDirectory() as folder:
        install = ["pip", "install", "--quiet", "--no-deps", "--no-compile", "--target", folder, *requirements]
        subprocess.run([sys.executable, "-m", *install], check=True)
        path = os.pathsep.join(filter(None, [folder, os.environ.get("PYTHONPATH")]))
        command = [sys.executable, "-m", "pytest", "--basetemp", os.path.join(folder, "tmp"), *pytest_arguments]
        env = {**os.environ, "PYTHONPATH": path}
        result = subprocess.run(command, env=env, text=True, stdout=subprocess.PIPE, stderr=subprocess.STDOUT)
    print(f"{' '.join(requirements)}\n{result.stdout}", flush=True)
    return result.returncode == 0


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    add = parser.add_mutually_exclusive_group().add_argument
    add("--older", action="store_true", help="leave out the newest DeepSpeed release")
    add("--hf", action="store_true", help="run the tests marked hf_releases on the oldest Transformers, PEFT and TRL")
    args, rest = parser.parse_known_args()
    if args.hf:
        sets, rest = [OLDEST_HF], ["-m", "hf_releases", *rest]
    else:
        sets = [(f"deepspeed=={release}",) for release in (RELEASES[:-1] if args.older else RELEASES)]
    with ThreadPoolExecutor() as pool:
        outcomes = list(pool.map(passes_on, sets, [rest] * len(sets)))
    failed = [" ".join(requirements) for requirements, passed in zip(sets, outcomes, strict=True) if not passed]
    sys.exit(f"Failed on {', '.join(failed)}" if failed else 0)
