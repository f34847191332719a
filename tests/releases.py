"""Runs the tests against each supported DeepSpeed release: ``python -m tests.releases [--older] [PYTEST ARGS]``."""

import argparse
import os
import subprocess
import sys
import tempfile

RELEASES = ("0.18.9", "0.19.9", "0.20.3")


def passes_on(release, pytest_arguments):
    """The release goes in front of the installed one, which supplies its dependencies."""
    print(f"DeepSpeed {release}", flush=True)
    with tempfile.TemporaryDirectory() as folder:
        install = ["pip", "install", "--quiet", "--no-deps", "--target", folder, f"deepspeed=={release}"]
        subprocess.run([sys.executable, "-m", *install], check=True)
        path = os.pathsep.join(filter(None, [folder, os.environ.get("PYTHONPATH")]))
        command = [sys.executable, "-m", "pytest", *pytest_arguments]
        return subprocess.run(command, env={**os.environ, "PYTHONPATH": path}).returncode == 0


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("--older", action="store_true", help="leave out the newest release")
    args, rest = parser.parse_known_args()
    failed = [release for release in (RELEASES[:-1] if args.older else RELEASES) if not passes_on(release, rest)]
    sys.exit(f"Failed on DeepSpeed {', '.join(failed)}" if failed else 0)
