"""Times entering and leaving a gather: stock DeepSpeed, zero_ext, and FSDP's ``unshard``.

deepspeed --num_accelerators 2 --module benchmarks.gather [--quick]
"""

import argparse
import copy
import gc
import statistics
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any, NamedTuple

import deepspeed
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.profiler import ProfilerActivity, profile

import zero_ext
from zero_ext.control import accelerator_device

Contender = Callable[[], AbstractContextManager[Any]]

# The name in deepspeed.zero is ours if the plugin is active in this process.
STOCK = next(
    kind
    for kind in (deepspeed.zero.GatheredParameters, *object.__subclasses__())
    if kind.__name__ == "GatheredParameters" and kind.__module__.startswith("deepspeed.")
)
PEAK_TARGET = 1.25


class Workload(NamedTuple):
    name: str
    layers: int
    width: int
    bias: bool
    target: float  # stock's time over ours
    rounds: int


WORKLOADS = (
    Workload("300 small", layers=150, width=64, bias=True, target=8, rounds=31),
    Workload("300 large", layers=150, width=512, bias=True, target=1.5, rounds=15),
    Workload("1 small", layers=1, width=64, bias=False, target=0.5, rounds=201),
)


def run(quick: bool) -> list[dict]:
    """One row for each workload, mode and contender. Every rank calls this."""
    rows = []
    for workload in WORKLOADS:
        if quick:
            workload = workload._replace(rounds=max(workload.rounds // 8, 3))
        rows += _measure(workload)
    return rows


def _measure(workload: Workload) -> Iterator[dict]:
    torch.manual_seed(0)
    layers = (nn.Linear(workload.width, workload.width, bias=workload.bias) for _ in range(workload.layers))
    plain = nn.Sequential(*layers).to(accelerator_device())
    zero3 = copy.deepcopy(plain)
    config = {"train_batch_size": dist.get_world_size(), "zero_optimization": {"stage": 3}}
    deepspeed.zero.Init(module=zero3, config_dict_or_path=config)
    params = list(zero3.parameters())
    fsdp = fully_shard(copy.deepcopy(plain), mesh=init_device_mesh(params[0].device.type, (dist.get_world_size(),)))
    gathered_bytes = sum(param.nbytes for param in plain.parameters())

    for mode, modifier in (("read", None), ("write", 0)):
        contenders: dict[str, Contender] = {
            "stock": lambda modifier=modifier: STOCK(params, modifier_rank=modifier),
            "zero_ext": lambda modifier=modifier: zero_ext.GatheredParameters(params, modifier_rank=modifier),
        }
        if mode == "read":  # FSDP has no way to write whole parameters back
            contenders["fsdp"] = lambda: _unsharded(fsdp)
        for name, contender in contenders.items():
            _check_values(name, contender, fsdp if name == "fsdp" else zero3, plain)
        seconds = _take_turns(contenders, workload.rounds)
        for name, contender in contenders.items():
            low, speedup, high = statistics.quantiles(
                [stock / this for stock, this in zip(seconds["stock"], seconds[name], strict=True)], n=4
            )
            peak = _worst([_peak_bytes(contender)])[0]
            row = {
                "workload": workload.name,
                "mode": mode,
                "contender": name,
                "ms": 1e3 * statistics.median(seconds[name]),
                "speedup": speedup,
                "speedup_quartiles": [low, high],
                "gathered_bytes": gathered_bytes,
                "peak_bytes": int(peak),
            }
            if name == "zero_ext":
                row.update(
                    target=workload.target, met=speedup >= workload.target and peak <= PEAK_TARGET * gathered_bytes
                )
            yield row


@contextmanager
def _unsharded(model: Any) -> Iterator[None]:
    model.unshard()
    yield
    model.reshard()


def _check_values(name: str, contender: Contender, model: nn.Module, plain: nn.Module) -> None:
    with contender():
        if not all(map(torch.equal, model.parameters(), plain.parameters())):
            raise RuntimeError(f"{name} read wrong values on rank {dist.get_rank()}")


def _take_turns(contenders: dict[str, Contender], rounds: int) -> dict[str, list[float]]:
    """Each round's time on its slowest rank. The order rotates, so that drift favours nobody."""
    names = list(contenders)
    seconds: dict[str, list[float]] = {name: [] for name in names}
    gc.collect()
    for turn in range(rounds):
        for name in names[turn % len(names) :] + names[: turn % len(names)]:
            dist.barrier()
            _synchronize()
            start = time.perf_counter()
            with contenders[name]():
                pass
            _synchronize()
            seconds[name].append(time.perf_counter() - start)
    return {name: _worst(times) for name, times in seconds.items()}


def _worst(values: list[float]) -> list[float]:
    figures = torch.tensor(values, dtype=torch.float64, device=accelerator_device())
    dist.all_reduce(figures, dist.ReduceOp.MAX)
    return figures.tolist()


def _synchronize() -> None:
    deepspeed.get_accelerator().synchronize()


def _peak_bytes(contender: Contender) -> int:
    accelerator = deepspeed.get_accelerator()
    if accelerator_device().type != "cpu":
        accelerator.reset_peak_memory_stats()
        before = accelerator.memory_allocated()
        with contender():
            pass
        return accelerator.max_memory_allocated() - before
    with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as profiler, contender():
        pass
    live = peak = 0
    for event in sorted(profiler.profiler.kineto_results.events(), key=lambda event: event.start_ns()):
        if event.name() == "[memory]":
            live += event.nbytes()
            peak = max(peak, live)
    return peak


def table(rows: list[dict]) -> str:
    lines = [
        "| Parameters | Mode | Contender | Time (ms) | Stock / this (quartiles) | Peak / gathered | Target |",
        "|---|---|---|---|---|---|---|",
    ]
    for row in rows:
        low, high = row["speedup_quartiles"]
        ratio = "" if row["contender"] == "stock" else f"{row['speedup']:.2f} ({low:.2f}-{high:.2f})"
        target = f"{row['target']:g}: {'met' if row['met'] else 'missed'}" if "target" in row else ""
        peak = f"{row['peak_bytes'] / row['gathered_bytes']:.2f}"
        cells = (row["workload"], row["mode"], row["contender"], f"{row['ms']:.2f}", ratio, peak, target)
        lines.append(f"| {' | '.join(cells)} |")
    return "\n".join(lines)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--quick", action="store_true", help="take fewer turns")
    parser.add_argument("--local_rank", type=int, help=argparse.SUPPRESS)
    quick = parser.parse_args().quick
    deepspeed.init_distributed()
    rows = run(quick)
    if dist.get_rank() == 0:
        print(table(rows), flush=True)
    dist.barrier()


if __name__ == "__main__":
    main()
