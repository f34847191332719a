"""A plan in words: its table, and why a budget cannot be met."""

import itertools
import json
import math
from collections.abc import Sequence

from zero_ext.budget.planner.search import USABLE, Budgets, Job, Plan
from zero_ext.wording import table


def _unit_of(size: float) -> tuple[int, str]:
    return next((pair for pair in ((10**9, "GB"), (10**6, "MB")) if size >= pair[0]), (10**3, "kB"))


def _rounded_up(size: float) -> int:
    unit = _unit_of(size)[0]
    step = unit // (10 if size >= 100 * unit else 100)
    return math.ceil(size / step) * step


def size_text(size: float) -> str:
    """Rounded up, and in a form that the config takes."""
    unit, name = _unit_of(size)
    return f"{_rounded_up(size) / unit:.10g} {name}"


def plan_table(plan: Plan, job: Job, partition: Sequence[int]) -> str:
    bounds = (0, *itertools.accumulate(partition))
    rows: list[tuple[str, ...]] = [("rank", "layers", "recomputed", "tiled", "offloaded", "resident", "peak", "budget")]
    for rank, own in enumerate(plan.ranks):
        layers = " + ".join(_span(bounds[stage], bounds[stage + 1]) for stage in plan.placement.stages_of(rank))
        recomputed = " + ".join(str(len(choice.recomputed)) for choice in own.choices)
        tiled = " + ".join("yes" if choice.is_tiled else "no" for choice in own.choices)
        offloaded = " + ".join("yes" if choice.is_offloaded else "no" for choice in own.choices)
        sizes = map(size_text, (own.resident, own.peak, job.budgets[rank]))
        rows.append((str(rank), layers, recomputed, tiled, offloaded, *sizes))
    return table(rows, text_columns=0)


def _span(start: int, stop: int) -> str:
    return "none" if start == stop else str(start) if stop == start + 1 else f"{start}-{stop - 1}"


def mode_text(plan: Plan) -> str:
    return f"schedule {plan.mode.schedule}" + (f", reduce {plan.mode.reduce}" if plan.mode.reduce else "")


def budgets_for(peaks: Sequence[float], like: Budgets) -> Budgets:
    """The least that a user can write for these peaks: one size for all, unless those in ``like`` differ."""
    needs = [_rounded_up(peak / USABLE + 1) for peak in peaks]
    return (max(needs),) * len(needs) if len(set(like)) == 1 else tuple(needs)


def budgets_text(budgets: Budgets) -> str:
    return size_text(budgets[0]) if len(set(budgets)) == 1 else json.dumps([*map(size_text, budgets)])


def _cannot_be_met(enough: Budgets, where: str = "") -> str:
    return (
        f"zero_ext.pipeline.memory_budget cannot be met{where}. The smallest budget that can is {budgets_text(enough)}."
    )


def refusal(plan: Plan, job: Job, remedies: Sequence[str] = (), enough: Budgets = ()) -> str:
    """``plan`` is the one that comes closest. ``enough`` is the budget to name, if it is not what that plan needs."""
    rank = max(range(len(plan.ranks)), key=lambda rank: plan.ranks[rank].load)
    worst, training = plan.ranks[rank], job.training
    helps = ["more stages", *remedies]
    if worst.resident < job.budgets[rank] * USABLE:
        helps.insert(0, "smaller or shorter micro-batches")
    if (training.replicas > 1 or training.offloads_optimizer) and training.zero_stage < 3:
        helps.append(f"ZeRO-{training.zero_stage + 1}")
    if training.zero_stage and training.bucket * training.buckets * training.weight_bytes > worst.peak / 20:
        helps.append("a smaller zero_optimization.reduce_bucket_size")
    if not training.offloads_optimizer and (
        training.optimizer.temporaries or training.optimizer.temporaries_per_tensor
    ):
        helps.append("a fused optimizer")
    helps.append("fewer trainable weights, as with LoRA")
    return (
        f"{_cannot_be_met(enough or budgets_for(plan.peaks, job.budgets))} "
        f"Pipeline rank {rank} may use {size_text(job.budgets[rank])} and would peak at {size_text(worst.peak)}, of "
        f"which {size_text(worst.resident)} is weights and optimizer state. What would help: {'; '.join(helps)}."
    )


def refusal_of_peaks(peaks: Sequence[float], budgets: Budgets, where: str, enough: Budgets = ()) -> str:
    rank = max(range(len(peaks)), key=lambda rank: peaks[rank] / budgets[rank])
    return (
        f"{_cannot_be_met(enough or budgets_for(peaks, budgets), where)} Pipeline rank {rank} may use "
        f"{size_text(budgets[rank])} and needs {size_text(peaks[rank])}."
    )


def refusal_of_evaluation(peaks: Sequence[float], budgets: Budgets, enough: Budgets) -> str:
    return (
        f"{refusal_of_peaks(peaks, budgets, ' in this evaluation', enough)} What would help: smaller or shorter "
        "batches, as with per_device_eval_batch_size; the loss alone, since return_logits and compute_metrics need "
        "whole logits."
    )
