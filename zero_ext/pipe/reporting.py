"""What a step tells the user: DeepSpeed's log line and monitor, and the statistics of each stage."""

import json
import resource
from typing import Any

import torch
import torch.distributed as dist
from deepspeed.accelerator import get_accelerator

from zero_ext import comm
from zero_ext.errors import ZeroExtError
from zero_ext.pipe.protocol import SteppingEngine
from zero_ext.pipe.runtime.clock import Activity

_KINDS = {
    "busy": (Activity.FORWARD, Activity.BACKWARD, Activity.INPUT_BACKWARD, Activity.WEIGHT_BACKWARD),
    "fetch": (Activity.FETCH,),
    "waiting": (Activity.WAIT, Activity.PREPARATION),
    "transfer": (Activity.TRANSFER,),
    "reduction": (Activity.GATHER, Activity.REDUCTION),
    "optimizer": (Activity.OPTIMIZER,),
}
_TRANSFER_TIMERS = ["pipe_send_output", "pipe_send_grad", "pipe_recv_input", "pipe_recv_grad"]


def pipeline_stats(engine: SteppingEngine) -> list[dict[str, Any]]:
    """Collective. A dict for each stage, with the times of the last training step.

    Of a stage's replicas, the busiest gives the figures, since the others wait for it. In a ring, all that a rank
    does counts as one stage.
    """
    ring_rows = getattr(type(engine), "stage_rows", None)
    if not (ring_rows or (hasattr(engine, "stages") and hasattr(engine, "clock"))):
        raise ZeroExtError(
            f"pipeline_stats takes zero_ext's pipeline engine, not a {type(engine).__name__}. "
            "That is the first result of initialize(), or a Trainer's model_wrapped."
        )
    rows = _gathered((ring_rows or _own_rows)(engine), comm.world("pipeline_stats"))
    busiest = {row["stage"]: row for row in sorted(rows, key=lambda row: row["busy_seconds"])}
    return [busiest[stage] for stage in sorted(busiest)]


def _gathered(rows: list[dict[str, Any]], group: comm.Group) -> list[dict[str, Any]]:
    return [row for message in group.all_gather(json.dumps(rows).encode()) for row in json.loads(message)]


def _own_rows(engine: SteppingEngine) -> list[dict[str, Any]]:
    seconds = engine.clock.seconds()
    rows = []
    for stage in engine.stages:
        own = [(activity, spent) for (activity, index), spent in seconds.items() if index == stage.index]
        rows.append(row_of(stage.index, list(stage.layers), own, sum(seconds.values()), engine.device))
    return rows


def row_of(
    stage: int, layers: list[int], seconds: list[tuple[Activity, float]], total: float, device: torch.device
) -> dict[str, Any]:
    """``total`` is the rank's whole step."""
    row: dict[str, Any] = {"stage": stage, "rank": dist.get_rank(), "layers": layers}
    for kind, activities in _KINDS.items():
        row[f"{kind}_seconds"] = float(sum(spent for activity, spent in seconds if activity in activities))
    return {**row, "busy_share": row["busy_seconds"] / total if total else 0.0, "peak_bytes": _peak_bytes(device)}


def _peak_bytes(device: torch.device) -> int:
    """Active bytes include the buffers that NCCL still holds. On a CPU, the process's peak has to serve."""
    if device.type == "cpu":
        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
    accelerator = get_accelerator()
    return (accelerator.memory_stats() or {}).get("active_bytes.all.peak") or accelerator.max_memory_allocated()


def after_training(engine: SteppingEngine) -> None:
    every = engine.steps_per_print()
    if every and engine.global_steps % every == 0:
        _print_step(engine, every)
    if engine.monitor.enabled:
        _write_step(engine)


def _print_step(engine: SteppingEngine, steps: int) -> None:
    timer = engine.timers("train_batch")
    # Older releases have no elapsed_total, and their elapsed gives the total.
    seconds = getattr(timer, "elapsed_total", timer.elapsed)(reset=True) / 1000 / steps
    if engine.global_rank == 0:
        losses = {"loss": engine.agg_train_loss, **(engine.agg_additional_losses or {})}
        shown = " ".join(f"{name}: {loss.item():0.4f}" for name, loss in losses.items())
        speed = f"iter time (s): {seconds:0.3f} samples/sec: {engine.train_batch_size() / seconds:0.3f}"
        print(f"steps: {engine.global_steps} {shown} {speed}")
    if engine.wall_clock_breakdown():
        engine.timers.log(_TRANSFER_TIMERS)


def _write_step(engine: SteppingEngine) -> None:
    """The monitor writes on rank 0, so the busy shares are those of its pipeline."""
    if 0 not in engine.grid.pp_group:
        return
    rows = _gathered(_own_rows(engine), comm.group(engine.grid.pp_group, "the monitor's figures"))
    if engine.global_rank == 0:
        figures = {"Train/Samples/train_loss": engine.agg_train_loss.item()}
        if (gradient_norm := engine.get_global_grad_norm()) is not None:
            figures["Pipeline/grad_norm"] = float(gradient_norm)
        figures.update((f"Pipeline/busy_share_stage_{row['stage']}", row["busy_share"]) for row in rows)
        _write(engine, figures)


def after_evaluation(engine: SteppingEngine, loss: Any) -> None:
    if engine.global_rank == 0 and engine.monitor.enabled and isinstance(loss, torch.Tensor):
        _write(engine, {"Train/Samples/eval_loss": loss.mean().item()})


def _write(engine: SteppingEngine, figures: dict[str, float]) -> None:
    engine.summary_events = [(name, value, engine.global_samples) for name, value in figures.items()]
    engine.monitor.write_events(engine.summary_events)
