"""Runs tests on other releases than the installed ones: ``python -m tests.releases [--on REQUIREMENT] [PYTEST ARGS]``.

By default, the tests marked ``quick`` run on the oldest DeepSpeed, and those marked ``hf_releases`` run beside them on
the oldest Transformers, PEFT and TRL.
"""

import argparse
import os
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor

from zero_ext import hf

OLDEST = {
    "quick": ["deepspeed==0.18.9"],
    "hf_releases": [f"{name}=={release}" for name, release in hf.OLDEST.items()],
}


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
    parser.add_argument("--on", action="append", help="a release to run all the tests on, such as deepspeed==0.20.3")
    args, rest = parser.parse_known_args()
    runs = [(args.on, rest)] if args.on else [(each, ["-m", marker, *rest]) for marker, each in OLDEST.items()]
    with ThreadPoolExecutor() as pool:
        outcomes = list(pool.map(lambda run: passes_on(*run), runs))
    failed = [" ".join(requirements) for (requirements, _), passed in zip(runs, outcomes, strict=True) if not passed]
    sys.exit(f"Failed on {', '.join(failed)}" if failed else 0)
