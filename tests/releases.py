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

# The oldest Transformers refuses the newest of these. LLaMA-Factory 0.9.5 installs this Accelerate with it.
BESIDE_OLDEST_HF = "accelerate==1.11.0 tokenizers==0.22.2 kernels<0.13 huggingface_hub<2 httpx<1 httpcore certifi"
OLDEST = {
    "quick": ["deepspeed==0.18.9"],
    "hf_releases": [f"{name}=={release}" for name, release in hf.OLDEST.items()] + BESIDE_OLDEST_HF.split(),
}


def passes_on(requirements, pytest_arguments):
    """The releases go in front of the installed ones, which supply their dependencies."""
    with tempfile.TemporaryDirectory() as temporary:
        folder = os.path.join(temporary, "site-packages")  # by which the plugin tells libraries from a user's code
        install = ["pip", "install", "--quiet", "--no-deps", "--no-compile", "--target", folder, *requirements]
        subprocess.run([sys.executable, "-m", *install], check=True)
        path = os.pathsep.join(filter(None, [folder, os.environ.get("PYTHONPATH")]))
        # The installed hub client names a pytest plugin that its older releases lack.
        options = ["-p", "no:huggingface_hub", "--basetemp", os.path.join(temporary, "tmp")]
        command = [sys.executable, "-m", "pytest", *options, *pytest_arguments]
        # Older releases of kernels put local classes into every model, which then cannot be pickled.
        env = {**os.environ, "PYTHONPATH": path, "USE_HUB_KERNELS": "0"}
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
