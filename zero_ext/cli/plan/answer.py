"""Prints the comparison of the ways, and the configs for the best of ours."""

import argparse
import json
from typing import Any

from zero_ext.budget.planner import report, search
from zero_ext.cli.plan.ways import POOLED, RING, ZERO_3, Answer, Planner
from zero_ext.wording import table


def show(args: argparse.Namespace, planner: Planner) -> int:
    answers = [planner.at(way, args.tokens) if args.tokens else planner.longest(way) for way in planner.ways()]
    print(f"{args.model}: {_training(args, planner)}")
    print("These are estimates. Under a memory budget, training measures the layers and plans again.\n")
    print(_comparison(answers, by_time=bool(args.tokens)), end="\n\n")
    *ours, stock = answers
    if not (fitting := [answer for answer in ours if answer.fits]):
        print(f"It does not fit. {_refusal(min(ours, key=lambda answer: answer.peak))}")
        if stock.fits:
            print("Stock ZeRO-3 does fit, so leave zero_ext.pipeline.stages out.")
        return 1
    if not args.tokens:
        tokens, limit = max(answer.tokens for answer in fitting), planner.architecture.longest_row
        beyond = f" The model has only {limit:,} positions, and what follows is for those." * (0 < limit < tokens)
        print(f"Rows of {tokens:,} tokens fit.{beyond}\n")
        tokens = min(tokens, limit or tokens)
        fitting = [planner.at(each.way, tokens) for each in fitting if each.tokens >= tokens]
    elif stock.fits and stock.seconds < min(answer.seconds for answer in fitting):
        print("Stock ZeRO-3 fits too, and would be faster here.\n")
    if rings := [answer for answer in fitting if answer.way.kind == RING]:
        _show_ring(args, min(rings, key=lambda answer: answer.seconds))
    if pooled := {answer.layout.plan: answer for answer in fitting if answer.layout}:
        _show_pipeline(args, pooled[search.best(pooled)])
    return 0


def _training(args: argparse.Namespace, planner: Planner) -> str:
    weights = f"{planner.weights / 1e9:.2f} billion weights"
    weights += f", the linear layers in {args.bits} bits" if args.bits else ""
    trained = f"LoRA of rank {args.lora} trains {planner.trained / 1e6:.1f} million" if args.lora else "All are trained"
    return f"{weights}. {trained} in {args.dtype} with a fused Adam."


def _comparison(answers: list[Answer], by_time: bool) -> str:
    fastest = min((answer.seconds for answer in answers if answer.fits), default=0)
    last = "relative step time" if by_time else "longest row"
    rows = [("way", "saves memory by", "stages", "replicas", "peak", "fits", "sent in a step", last)]
    for answer in answers:
        name = f"{POOLED}, {answer.layout.plan.mode.schedule}" if answer.layout else answer.way.kind
        figure = "-" if not answer.fits else f"{answer.seconds / fastest:.2f}" if by_time else f"{answer.tokens:,}"
        ranks = "-" if answer.way.kind == ZERO_3 else str(answer.way.stages), str(answer.job.training.replicas)
        sizes = report.size_text(answer.peak), "yes" if answer.fits else "no", report.size_text(answer.sent)
        rows.append((name, _savings(answer), *ranks, *sizes, figure))
    return table(rows, text_columns=2)


def _savings(answer: Answer) -> str:
    fields = {"recomputed": "recomputing", "is_tiled": "tiles", "is_offloaded": "offload"}
    used = (word for field, word in fields.items() if any(getattr(choice, field) for choice in answer.choices))
    return ", ".join(used) or "-"


def _refusal(closest: Answer) -> str:
    if closest.layout:
        return report.refusal(closest.layout.plan, closest.job)
    return report.refusal_of_peaks([closest.peak] * closest.way.stages, closest.job.budgets, " by a ring")


def _show_ring(args: argparse.Namespace, answer: Answer) -> None:
    print(f"It fits under the ring, which any script takes by its config alone, with {answer.way.stages} stages.")
    _show_for_trainer(args, config_of(args, answer, schedule="ring"), answer.job.num_micro_batches)


def _show_pipeline(args: argparse.Namespace, answer: Answer) -> None:
    """A Trainer deals micro-batches to every rank, and a pipeline pools them, so its accumulation is smaller."""
    assert answer.layout is not None
    (plan, partition), job, rows = answer.layout, answer.job, args.micro_batch_size
    print(f"It fits with our Trainer or train_batch, best on {answer.way.stages} stages, {report.mode_text(plan)}:\n")
    print(report.plan_table(plan, job, partition), end="\n\n")
    config = config_of(args, answer, schedule=plan.mode.schedule, partition=partition)
    planned = rows * job.num_micro_batches * job.training.replicas
    steps = max(job.num_micro_batches // answer.way.stages, 1)
    print(f"In a loop of your own, this config gives {planned} sequences a step:\n\n{json.dumps(config)}\n")
    if (dealt := rows * steps * args.ranks) != planned:
        print(f"A Trainer gets {dealt} sequences a step, since its batch is a multiple of {rows * args.ranks}.")
    _show_for_trainer(args, config, steps)


def _show_for_trainer(args: argparse.Namespace, config: dict[str, Any], steps: int) -> None:
    rows, precision = args.micro_batch_size, "" if args.dtype == "fp32" else f", {args.dtype}=True"
    print(f"For a Trainer, pass per_device_train_batch_size={rows}, gradient_accumulation_steps={steps}{precision}.")
    automatic = dict.fromkeys(("train_micro_batch_size_per_gpu", "gradient_accumulation_steps"), "auto")
    print(f"Its config is:\n\n{json.dumps(config | automatic)}\n")


def config_of(args: argparse.Namespace, answer: Answer, **pipeline: Any) -> dict[str, Any]:
    training = answer.job.training
    offload = {"offload_optimizer": {"device": "cpu", "pin_memory": True}} if args.offload_optimizer else {}
    return {
        "train_micro_batch_size_per_gpu": args.micro_batch_size,
        "gradient_accumulation_steps": answer.job.num_micro_batches,
        **({} if args.dtype == "fp32" else {args.dtype: {"enabled": True}}),
        "zero_optimization": {"stage": training.zero_stage, "reduce_bucket_size": training.bucket, **offload},
        "zero_ext": {"pipeline": {"stages": answer.way.stages, "memory_budget": args.memory, **pipeline}},
    }
