"""Weights that stream from host memory, beside ZeRO-3's offload at the same peak and a ring that holds them all."""

import functools
import gc
import importlib.util
from collections.abc import Callable, Iterator
from typing import Any

import torch
import torch.distributed as dist
from deepspeed.accelerator import get_accelerator
from torch.utils._python_dispatch import TorchDispatchMode

import zero_ext
from benchmarks import Skipped, events
from benchmarks.fine_tuning import contenders
from benchmarks.fine_tuning.contenders import Contender
from benchmarks.fine_tuning.workload import Shape, Workload
from benchmarks.measure import check_losses, on_gpu, take_turns, worst
from benchmarks.meters import settle
from benchmarks.pipeline import compare
from benchmarks.suites import Row
from zero_ext.comm import accelerator_device

FULL = Shape(layers=24, width=256, words=4096, length=256)
ON_GPU = Shape(layers=24, width=2048, words=32768, length=8192)
QUICK = Shape(layers=12, width=128, words=1024, length=128)
LOSS_TOLERANCE = 1e-2  # in bf16
# The job whose time is simulated where there is no GPU.
WEIGHTS = 8e9
TOKENS = 8192
FLOPS = 400e12
HOST_LINK = 20e9

RESIDENT = Contender("ring", 3, scaled=True, checkpointing=True, bf16=True)
OFFLOADED = RESIDENT._replace(engine="stock", offload=True)


class HostCopies(TorchDispatchMode):
    """Counts the bytes that are copied between the host and the device, and those of them that the host waits for."""

    def __init__(self) -> None:
        super().__init__()
        self.uploaded = self.downloaded = self.blocking = 0

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        result = func(*args, **kwargs)
        if func is torch.ops.aten.copy_.default:
            self._count(args[1], result, non_blocking=any(args[2:]) or kwargs.get("non_blocking", False))
        elif func is torch.ops.aten._to_copy.default:
            self._count(args[0], result, non_blocking=kwargs.get("non_blocking", False))
        return result

    def _count(self, source: Any, copy: torch.Tensor, non_blocking: bool) -> None:
        if not isinstance(source, torch.Tensor) or source.is_meta or copy.is_meta or source.is_cpu == copy.is_cpu:
            return
        if source.is_cpu:
            self.uploaded += copy.nbytes
        else:
            self.downloaded += source.nbytes
        if not non_blocking:
            self.blocking += copy.nbytes if source.is_cpu else source.nbytes


def run(quick: bool, rounds: int | None = None) -> Iterator[Row]:
    if importlib.util.find_spec("peft") is None:
        raise Skipped("It needs PEFT. Install the extra: pip install -e '.[bench]'")
    if accelerator_device().type == "cpu":
        raise Skipped("CPU ranks have no other memory. Without a GPU, name a stand-in with --accelerator.")
    workload = Workload(QUICK if quick else ON_GPU if on_gpu() else FULL)
    events.tell("notes", workload.description.replace("fp32", "bf16"))
    if not on_gpu():
        events.tell(
            "notes",
            f"No time was measured. The simulated one is for a micro-batch of {TOKENS} tokens in a model of "
            f"{WEIGHTS:.0e} weights that copies the same multiples of its size, at {FLOPS / 1e12:g} TFLOP/s and "
            f"{HOST_LINK / 1e9:g} GB/s. A copy that does not block is hidden behind the computing. Transfers between "
            "ranks and the update take no time.",
        )
    for lora in (True, False):
        yield from _compare(workload, lora, rounds or (2 if quick else 5))
        contenders.destroy_engines()


def _compare(workload: Workload, lora: bool, rounds: int) -> Iterator[Row]:
    title = f"{'LoRA' if lora else 'all weights'}, {workload.name}"
    rows: dict[str, Row] = {}
    steps = {}

    def add(contender: Contender) -> None:
        events.tell("progress", f"bytes of {contender.name}, {title}")
        try:
            rows[contender.name], steps[contender.name] = _build_and_meter(contender._replace(lora=lora), workload)
        except zero_ext.ConfigError as refusal:
            events.tell("notes", f"{contender.name} is left out. {refusal}")

    add(OFFLOADED)
    add(RESIDENT._replace(budget=rows[OFFLOADED.name]["peak_bytes"]))
    add(RESIDENT)
    check_losses({name: row["losses"] for name, row in rows.items()}, LOSS_TOLERANCE)

    seconds = take_turns(steps, rounds, title) if on_gpu() else {}
    for name, row in rows.items():
        times = compare.timing(name, seconds) if seconds else {"simulated_ms": _simulated_ms(row, workload)}
        yield {"workload": title, **row, "peak_ratio": row["peak_bytes"] / rows[OFFLOADED.name]["peak_bytes"], **times}


def _build_and_meter(contender: Contender, workload: Workload) -> tuple[Row, Callable[[], float]]:
    """The figures are those of the third step, by which a budget has settled on its plan."""
    earlier = _settled_device_bytes()
    step = functools.partial(contenders.build(contender, workload), workload.batches)
    losses = [step(), step()]
    _settled_device_bytes()
    get_accelerator().reset_peak_memory_stats()
    with HostCopies() as copies:
        step()
    figures = {
        "peak_bytes": get_accelerator().memory_stats()["active_bytes.all.peak"] - earlier,
        "uploaded_bytes": copies.uploaded,
        "downloaded_bytes": copies.downloaded,
        "blocking_bytes": copies.blocking,
    }
    highest = dict(zip(figures, worst(list(figures.values())), strict=True))
    return {**contender.fields(), "losses": worst(losses), **highest}, step


def _settled_device_bytes() -> int:
    gc.collect()
    settle()
    torch.empty(1, device=accelerator_device())  # only an allocation makes the allocator look at the streams
    return get_accelerator().memory_stats()["active_bytes.all.current"]


def _simulated_ms(row: Row, workload: Workload) -> float:
    passes = 3 if row["lora"] else 4  # forward, again, backward to the input, and backward to the weights
    computing = 2 * passes * WEIGHTS * TOKENS / FLOPS
    micro_batches = len(workload.batches) // dist.get_world_size()
    seconds_per_byte = WEIGHTS / workload.weights / micro_batches / HOST_LINK
    hidden = row["uploaded_bytes"] + row["downloaded_bytes"] - row["blocking_bytes"]
    return 1e3 * (max(computing, hidden * seconds_per_byte) + row["blocking_bytes"] * seconds_per_byte)
