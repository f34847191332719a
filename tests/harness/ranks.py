"""Runs a function on real ranks. Each call forks fresh processes from a server that has the imports loaded."""

import contextlib
import contextvars
import functools
import importlib
import inspect
import multiprocessing
import os
import pickle
import shutil
import signal
import sys
import tempfile
import time
import traceback
from datetime import timedelta
from multiprocessing.connection import wait

import pytest

from tests.harness.stand_in import library

CONTEXT = multiprocessing.get_context("forkserver")
CONTEXT.set_forkserver_preload(["tests.harness.preload"])
STAND_IN = contextvars.ContextVar("whether the running test is to use the stand-in accelerator", default=False)


class RankFailure(AssertionError):
    pass


def device():
    """The device of this rank. As in a user's script, it is not the current one until something selects it."""
    import torch
    from deepspeed.accelerator import get_accelerator

    return torch.device(get_accelerator().device_name(int(os.getenv("LOCAL_RANK", 0))))


def run_ranks(world, function, *args, timeout=120, stand_in=False, **kwargs):
    """Call the module-level ``function`` on ``world`` ranks and return their results in rank order.

    With ``stand_in``, they compute on the stand-in accelerator.
    """
    if stand_in := stand_in or STAND_IN.get():
        if not shutil.which("g++") or os.getenv("DS_ACCELERATOR") != "cpu":
            pytest.skip("the stand-in accelerator needs g++, and a run on the CPU")
        library()
    call = pickle.dumps((function.__module__, function.__qualname__, args, kwargs))
    with tempfile.TemporaryDirectory() as folder:
        pipes = [CONTEXT.Pipe() for _ in range(world)]
        processes = [
            CONTEXT.Process(target=_rank_main, args=(rank, world, folder, stand_in, call, pipes[rank][1]))
            for rank in range(world)
        ]
        try:
            for process, (_, theirs) in zip(processes, pipes, strict=True):
                process.start()
                theirs.close()
            return _collect([mine for mine, _ in pipes], timeout)
        finally:
            started = [process for process in processes if process.pid]
            for process in started:
                with contextlib.suppress(ProcessLookupError):  # with its data loaders' workers
                    os.killpg(process.pid, signal.SIGKILL)
                process.kill()
            for rank, process in enumerate(started):
                process.join()
                _show_output(rank, folder)


def on_ranks(*worlds, timeout=120, stand_in=False):
    """Make a test's body run on every rank, once for each world size. Its arguments must pickle."""

    def decorate(function):
        @functools.wraps(function)
        def test(world_size, **kwargs):
            run_ranks(world_size, function, timeout=timeout, stand_in=stand_in, **kwargs)

        extra = inspect.Parameter("world_size", inspect.Parameter.POSITIONAL_OR_KEYWORD)
        test.__signature__ = inspect.Signature([extra, *inspect.signature(function).parameters.values()])
        return pytest.mark.parametrize("world_size", worlds, ids=lambda world: f"{world}ranks")(test)

    return decorate


def _collect(readers, timeout):
    results, failures, waiting = {}, [], set(readers)
    deadline = time.monotonic() + timeout
    while waiting and (ready := wait(waiting, max(deadline - time.monotonic(), 0))):
        for reader in ready:
            waiting.remove(reader)
            rank = readers.index(reader)
            try:
                status, value = pickle.loads(reader.recv_bytes())
            except (EOFError, ConnectionError):
                status, value = "failed", "its process died"
            if status == "skipped":
                pytest.skip(value)
            elif status == "failed":
                failures.append(f"rank {rank}: {value}")
                deadline = min(deadline, time.monotonic() + 1)  # its peers may wait for it for ever
            results[rank] = value
    if waiting:
        failures.append(f"no result from ranks {sorted(map(readers.index, waiting))}")
    if failures:
        raise RankFailure("\n".join(failures))
    return [results[rank] for rank in range(len(readers))]


def _show_output(rank, folder):
    path = os.path.join(folder, f"output{rank}")
    if os.path.exists(path) and os.path.getsize(path):
        with open(path, errors="replace") as output:
            print(f"--- rank {rank}\n{output.read()}")


def _rank_main(rank, world, folder, stand_in, call, pipe):
    os.setpgrp()
    output = os.open(os.path.join(folder, f"output{rank}"), os.O_WRONLY | os.O_CREAT)
    os.dup2(output, 1)
    os.dup2(output, 2)
    os.chdir(folder)
    try:
        if stand_in:
            importlib.import_module("tests.harness.stand_in.device")
        _join_job(rank, world, folder)
        module, name, args, kwargs = pickle.loads(call)
        function = inspect.unwrap(functools.reduce(getattr, name.split("."), importlib.import_module(module)))
        reply = pickle.dumps(("passed", function(*args, **kwargs)))
    except pytest.skip.Exception as skip:
        reply = pickle.dumps(("skipped", str(skip)))
    except BaseException:
        reply = pickle.dumps(("failed", traceback.format_exc()))
    sys.stdout.flush()
    pipe.send_bytes(reply)
    wait([pipe])  # peers may still need this rank's connections


def _join_job(rank, world, folder):
    import deepspeed
    import torch

    gpus = torch.cuda.device_count()
    local_rank = rank % gpus if gpus else rank
    os.environ.update(RANK=str(rank), WORLD_SIZE=str(world), LOCAL_RANK=str(local_rank), LOCAL_SIZE=str(world))
    os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT="0", GLOO_SOCKET_IFNAME="lo", NCCL_SOCKET_IFNAME="lo")
    if 0 < gpus < world:
        # NCCL takes one rank per GPU and host. Posing as separate hosts lets ranks share a GPU, over loopback.
        os.environ.update(NCCL_HOSTID=f"rank{rank}", NCCL_IB_DISABLE="1")
    torch.set_num_threads(1)
    deepspeed.init_distributed(
        init_method=f"file://{folder}/rendezvous", rank=rank, world_size=world, timeout=timedelta(seconds=100)
    )
