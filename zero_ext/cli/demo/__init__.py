"""Train a small language model on two CPU ranks, on stock DeepSpeed and on the plugin, and compare."""

import argparse
import json
import os
import signal
import socket
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

from tqdm import tqdm

from zero_ext.cli.arguments import count
from zero_ext.config.sizes import format_bytes
from zero_ext.errors import ZeroExtError
from zero_ext.wording import table

MARK = "zero-ext-demo "
RUNS = 4
METERED_STEPS = 2
LEAST_CHARACTERS = 200
MOST_CHARACTERS = 2_000_000


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--text", type=Path, metavar="FILE", help="text to learn (default: Python's documentation)")
    parser.add_argument("--steps", type=count, default=40, metavar="N", help="steps of each run (default: 40)")


def run(args: argparse.Namespace) -> int:
    if args.steps <= METERED_STEPS:
        raise ZeroExtError(f"--steps must be over {METERED_STEPS}: that many steps count bytes, and are not timed.")
    text = _read(args.text) if args.text else _python_documentation()
    print(f"Training on {len(text):,} characters of {args.text or 'the Python documentation'}, on two CPU ranks.")
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "text").write_text(text, encoding="utf-8")
        results = _launch(Path(folder), args.steps)
    size = format_bytes(next(result["size"] for result in results if result["job"] == "ZeRO-3"))
    print(f"\n{_table(results, 'pipeline', 'peak memory', 'held after a step', 'step time')}")
    print(f"\n{_table(results, 'ZeRO-3', 'peak while saving', 'held after saving', 'time to save')}\n")
    print(
        "Memory is the worst rank's tensor bytes, above the weights and the optimizer state. Step time is the median."
    )
    print(f"The ZeRO-3 job saves {size} of weights. Stock gathers them all, and zero_ext streams the same values.")
    return 0


def _table(results: list[dict[str, Any]], job: str, *measures: str) -> str:
    rows: list[tuple[str, ...]] = [("job", "engine", "first loss", "last loss", *measures)]
    for result in results:
        if result["job"] == job:
            losses = (f"{loss:.4f}" for loss in result["losses"])
            memory = map(format_bytes, (result["peak"], result["held"]))
            rows.append((job, result["engine"], *losses, *memory, f"{1e3 * result['seconds']:.0f} ms"))
    return table(rows, text_columns=2)


def _python_documentation() -> str:
    try:
        from pydoc_data.topics import topics
    except ImportError:
        raise ZeroExtError("this Python has no bundled documentation. Name a file with --text.") from None
    return "\n".join(topics.values())


def _read(path: Path) -> str:
    try:
        with path.open(encoding="utf-8-sig", errors="replace") as file:
            text = file.read(MOST_CHARACTERS)
    except OSError as error:
        raise ZeroExtError(f"cannot read {path}: {error.strerror}.") from None
    if "\0" in text:
        raise ZeroExtError(f"{path} is not a text file in UTF-8.")
    if len(text) < LEAST_CHARACTERS:
        raise ZeroExtError(f"{path} has {len(text)} characters, and the demo needs at least {LEAST_CHARACTERS}.")
    return text


def _launch(folder: Path, steps: int) -> list[dict[str, Any]]:
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    # An absent hostfile keeps the launcher from reading a cluster's default one.
    command = [sys.executable, "-m", "deepspeed.launcher.runner", "--hostfile", str(folder / "none")]
    command += ["--num_accelerators", "2", "--master_port", str(port), "--no_local_rank"]
    command += ["--module", "zero_ext.cli.demo.ranks", str(folder / "text"), str(steps)]
    environment = {**os.environ, "DS_ACCELERATOR": "cpu", "CUDA_VISIBLE_DEVICES": "", "OMP_NUM_THREADS": "1"}
    if sys.platform == "linux":
        environment["GLOO_SOCKET_IFNAME"] = "lo"
    pipes: dict[str, Any] = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "errors": "replace"}
    results, log = [], []
    with (
        subprocess.Popen(command, env=environment, start_new_session=True, **pipes) as launcher,
        tqdm(total=RUNS * steps, desc="starting the ranks", unit="step", mininterval=0.5) as progress,
    ):
        try:
            for line in launcher.stdout or ():
                if MARK not in line:
                    log.append(line)
                elif "job" in (event := json.JSONDecoder().raw_decode(line.partition(MARK)[2])[0]):
                    results.append(event)
                else:
                    progress.set_description(event["doing"], refresh=False)
                    progress.update()
        except BaseException:
            os.killpg(launcher.pid, signal.SIGKILL)
            raise
    if launcher.returncode or len(results) != RUNS:
        raise ZeroExtError(f"the ranks failed. Their last output:\n{''.join(log[-40:])}")
    return results
