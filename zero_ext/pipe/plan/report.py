"""A plan in words: its table, and why a budget cannot be met."""

import itertools
import math
from collections.abc import Sequence

from zero_ext.pipe.plan.search import USABLE, Job, Plan


def size_text(size: float) -> str:
    """Rounded up, and in a form that the config takes."""
    unit, name = next((pair for pair in ((1e9, "GB"), (1e6, "MB")) if size >= pair[0]), (1e3, "kB"))
    digits = 1 if size >= 100 * unit else 2
    return f"{math.ceil(size / unit * 10**digits - 1e-6) / 10**digits:g} {name}"


def plan_table(plan: Plan, job: Job, partition: Sequence[int]) -> str:
    bounds = (0, *itertools.accumulate(partition))
    rows: list[tuple[str, ...]] = [("rank", "layers", "recomputed", "resident", "peak", "budget")]
    for rank, own in enumerate(plan.ranks):
        layers = " + ".join(_span(bounds[stage], bounds[stage + 1]) for stage in plan.placement.stages_of(rank))
        recomputed = " + ".join(str(len(choice.recomputed)) for choice in own.choices)
        rows.append((str(rank), layers, recomputed, *map(size_text, (own.resident, own.peak, job.budgets[rank]))))
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return "\n".join("  ".join(map(str.rjust, row, widths)) for row in rows)


def _span(start: int, stop: int) -> str:
    return "none" if start == stop else str(start) if stop == start + 1 else f"{start}-{stop - 1}"


def mode_text(plan: Plan) -> str:
    return f"schedule {plan.mode.schedule}" + (f", reduce {plan.mode.reduce}" if plan.mode.reduce else "")


def smallest_budget(plan: Plan, job: Job) -> str:
    needs = [rank.peak / USABLE for rank in plan.ranks]
    return size_text(max(needs)) if len(set(job.budgets)) == 1 else f"[{', '.join(map(size_text, needs))}]"


def refusal(plan: Plan, job: Job, remedies: Sequence[str] = ()) -> str:
    """``plan`` is the one that comes closest."""
    rank = max(range(len(plan.ranks)), key=lambda rank: plan.ranks[rank].load)
    worst, training = plan.ranks[rank], job.training
    helps = ["more stages", *remedies]
    if worst.resident < job.budgets[rank] * USABLE:
        helps.insert(0, "smaller or shorter micro-batches")
    if training.replicas > 1 and training.zero_stage < 3:
        helps.append(f"ZeRO-{training.zero_stage + 1}")
    if training.zero_stage and training.bucket * training.weight_bytes > worst.peak / 20:
        helps.append("a smaller zero_optimization.reduce_bucket_size")
    if training.optimizer.temporaries or training.optimizer.temporaries_per_tensor:
        helps.append("a fused optimizer")
    helps.append("fewer trainable weights, as with LoRA")
    return (
        f"zero_ext.pipeline.memory_budget cannot be met. The smallest budget that can is {smallest_budget(plan, job)}. "
        f"Pipeline rank {rank} may use {size_text(job.budgets[rank])} and would peak at {size_text(worst.peak)}, of "
        f"which {size_text(worst.resident)} is weights and optimizer state. What would help: {'; '.join(helps)}."
    )
