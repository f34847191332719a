"""One rank's life: join the job, run a suite, and report."""

import argparse
import gc
import importlib
import logging
import os
import platform
import socket
from collections.abc import Callable, MutableMapping
from datetime import timedelta
from pathlib import Path
from typing import Any

import deepspeed
import psutil
import torch
import torch.distributed as dist

import zero_ext
from benchmarks import Skipped, events
from benchmarks.launch.job import Job
from benchmarks.measure import everyones, on_gpu
from benchmarks.report.tables import table
from benchmarks.suites import SUITES, Row
from zero_ext.comm import accelerator_device, select_device

TIMEOUT = timedelta(minutes=10)
_FROM_SLURM = {
    "RANK": "SLURM_PROCID",
    "WORLD_SIZE": "SLURM_NTASKS",
    "LOCAL_RANK": "SLURM_LOCALID",
    "CROSS_RANK": "SLURM_NODEID",
}


def serve(job: Job) -> None:
    try:
        options = dict(job.options)
        if "accelerator" in options:
            importlib.import_module(options.pop("accelerator"))
        join(job.one_machine, job.emulated)
        if dist.get_rank() == 0:
            events.start()
        events.tell("update", {"setting": setting(job.emulated)})
        try:
            for row in SUITES[job.suite].run(job.quick, options):
                events.tell("rows", row)
            events.tell("update", {"status": "done"})
        except Skipped as reason:
            events.tell("update", {"status": "skipped", "reason": str(reason)})
        dist.barrier()
    except Exception as error:
        events.emit("error", f"Rank {os.getenv('RANK')}: {type(error).__name__}: {str(error)[:500]}")
        raise
    events.emit("finished", dist.get_rank())
    dist.destroy_process_group()


def run_alone(suite: str, run: Callable[[bool], list[Row]]) -> None:
    """For a suite that the user starts with ``deepspeed --module``."""
    parser = argparse.ArgumentParser(description=SUITES[suite].title)
    parser.add_argument("--quick", action="store_true", help="take fewer turns")
    parser.add_argument("--local_rank", type=int, help="set by the launcher")
    quick = parser.parse_args().quick
    join(one_machine=False, emulated=False)
    rows = run(quick)
    if dist.get_rank() == 0:
        print(table(suite, rows), flush=True)
    dist.barrier()


def join(one_machine: bool, emulated: bool) -> None:
    deepspeed.utils.logger.setLevel(logging.ERROR)
    gpus = torch.cuda.device_count() if deepspeed.get_accelerator().device_name() == "cuda" else 0
    place_rank(os.environ, gpus, one_machine, emulated)
    if gpus:
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
    else:
        deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False  # it would need a compiler
    torch.set_num_threads(1)
    deepspeed.init_distributed(timeout=TIMEOUT)
    select_device(None)
    # A GPU's matrix library takes its workspaces at first use, which no contender should pay for.
    torch.nn.Linear(8, 8, device=accelerator_device())(torch.ones(8, 8, device=accelerator_device())).sum().backward()
    gc.freeze()  # DeepSpeed collects garbage many times while it builds an engine


def place_rank(variables: MutableMapping[str, str], gpus: int, one_machine: bool, emulated: bool) -> None:
    """Complete the launcher's variables, and choose this rank's GPU."""
    if "RANK" not in variables and "SLURM_PROCID" in variables:
        variables.update({ours: variables[theirs] for ours, theirs in _FROM_SLURM.items()})
    if not gpus or "RANK" not in variables:  # under MPI, DeepSpeed finds the ranks itself
        variables.setdefault("LOCAL_RANK", variables.get("OMPI_COMM_WORLD_LOCAL_RANK", "0"))
        return
    index = int(variables["RANK" if one_machine else "LOCAL_RANK"])
    neighbours = int(variables.get("WORLD_SIZE" if one_machine else "LOCAL_SIZE", index + 1))
    variables["LOCAL_RANK"] = str(index % gpus)
    # NCCL takes one rank for each GPU of a host, and uses the network only between hosts.
    if neighbours > gpus:
        variables.update(NCCL_HOSTID=f"rank{variables['RANK']}", NCCL_IB_DISABLE="1")
    elif emulated:
        variables.update(NCCL_HOSTID=f"node{variables['CROSS_RANK']}", NCCL_IB_DISABLE="1")


def setting(emulated: bool) -> dict[str, Any]:
    """Where the figures were taken. Collective."""
    gpu = torch.cuda.get_device_properties(accelerator_device()) if on_gpu() else None
    cores = psutil.Process().cpu_affinity() if hasattr(psutil.Process, "cpu_affinity") else range(psutil.cpu_count())
    hardware = f"{_processor()}, {len(cores)} cores, {psutil.virtual_memory().total / 2**30:.0f} GiB"
    host = socket.gethostname()
    ranks = everyones(
        {
            "node": (host, os.getenv("CROSS_RANK")),
            "hardware": f"{gpu.name}; {hardware}" if gpu else hardware,
            "workers": [str(gpu.uuid)] if gpu else [(host, core) for core in cores],
        }
    )
    shared = len({worker for rank in ranks for worker in rank["workers"]}) < len(ranks)
    stand_in = accelerator_device().type not in ("cpu", "cuda")
    return {
        "labels": ["emulated"] * emulated
        + ["simulated"] * stand_in
        + ["shared GPU" if gpu else "shared cores"] * shared,
        "ranks": len(ranks),
        "nodes": len({rank["node"] for rank in ranks}),
        "link": None,
        "device": accelerator_device().type,
        "backend": dist.get_backend(),
        "hardware": sorted({rank["hardware"] for rank in ranks}),
        "versions": {
            "python": platform.python_version(),
            **{package.__name__: str(package.__version__) for package in (torch, deepspeed, zero_ext)},
            **({"cuda": torch.version.cuda, "nccl": ".".join(map(str, torch.cuda.nccl.version()))} if gpu else {}),
        },
    }


def _processor() -> str:
    description = Path("/proc/cpuinfo")
    lines = description.read_text().splitlines() if description.exists() else []
    return next((line.partition(":")[2].strip() for line in lines if line.startswith("model name")), platform.machine())
