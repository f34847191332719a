"""Times entering and leaving a gather: stock DeepSpeed, zero_ext, and FSDP's ``unshard``.

deepspeed --num_accelerators 2 --module benchmarks.gather [--quick]
"""

import copy
import functools
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any, NamedTuple

import deepspeed
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

import zero_ext
from benchmarks import BenchmarkError
from benchmarks.launch.rank import run_alone
from benchmarks.measure import ratio, spread, take_turns, worst
from benchmarks.meters import allocator_peak
from benchmarks.report import tables
from benchmarks.suites import Row
from zero_ext.comm import accelerator_device

Contender = Callable[[], AbstractContextManager[Any]]

# The name in deepspeed.zero is ours if the plugin is active in this process.
STOCK = next(
    kind
    for kind in (deepspeed.zero.GatheredParameters, *object.__subclasses__())
    if kind.__name__ == "GatheredParameters" and kind.__module__.startswith("deepspeed.")
)


class Workload(NamedTuple):
    name: str
    layers: int
    width: int
    bias: bool
    rounds: int


WORKLOADS = (
    Workload("300 small", layers=150, width=64, bias=True, rounds=31),
    Workload("300 large", layers=150, width=512, bias=True, rounds=15),
    Workload("1 small", layers=1, width=64, bias=False, rounds=201),
)


def run(quick: bool) -> list[Row]:
    """One row for each workload, mode and contender. Every rank calls this."""
    rows = []
    for workload in WORKLOADS:
        if quick:
            workload = workload._replace(rounds=max(workload.rounds // 8, 3))
        rows += _measure(workload)
    return rows


def _measure(workload: Workload) -> Iterator[Row]:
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
        actions = {name: functools.partial(_enter_and_leave, contender) for name, contender in contenders.items()}
        seconds = take_turns(actions, workload.rounds, f"{workload.name}, {mode}")
        for name, action in actions.items():
            (peak,) = worst([allocator_peak(action)])
            yield {
                "workload": workload.name,
                "mode": mode,
                "contender": name,
                "rounds": workload.rounds,
                **spread("ms", [1e3 * each for each in seconds[name]]),
                **ratio("speedup", seconds["stock"], seconds[name]),
                "gathered_bytes": gathered_bytes,
                "peak_bytes": peak,
                "peak_ratio": peak / gathered_bytes,
            }


@contextmanager
def _unsharded(model: Any) -> Iterator[None]:
    model.unshard()
    yield
    model.reshard()


def _check_values(name: str, contender: Contender, model: nn.Module, plain: nn.Module) -> None:
    with contender():
        if not all(map(torch.equal, model.parameters(), plain.parameters())):
            raise BenchmarkError(f"{name} read wrong values on rank {dist.get_rank()}")


def _enter_and_leave(contender: Contender) -> None:
    with contender():
        pass


def table(rows: list[Row]) -> str:
    return tables.table("gather", rows)


if __name__ == "__main__":
    run_alone("gather", run)
