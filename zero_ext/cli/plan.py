"""Say whether a Transformers model will fit, and how, from its config alone."""

import argparse
import json
from typing import Any

from zero_ext.cli.text import count, size, table
from zero_ext.config import PipelineSettings
from zero_ext.errors import ConfigError
from zero_ext.pipe.budget.planner import report, search
from zero_ext.pipe.budget.planner.costs import Link
from zero_ext.pipe.budget.planner.layouts import Layouts
from zero_ext.pipe.budget.planner.partition import ModelCost, Partition, can_cut
from zero_ext.pipe.budget.planner.search import Job, Plan
from zero_ext.pipe.budget.planner.state import Training

_MICRO_BATCHES_PER_RANK = 4
_BUCKET = 50_000_000
_LATENCY = 2e-5


def configure(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("model", metavar="MODEL", help="a name on the Hub, a folder, or a config.json")
    add("--ranks", type=count, required=True, metavar="N", help="GPUs in the job")
    add("--memory", type=size, required=True, metavar="SIZE", help="tensor bytes that a rank may use, such as 22GiB")
    add("--tokens", type=count, required=True, metavar="T", help="tokens in one sequence")
    add("--micro-batch-size", type=count, default=1, metavar="N", help="sequences in a micro-batch (default: 1)")
    add("--batch-size", type=count, metavar="N", help="sequences in a step (default: 4 micro-batches for each rank)")
    add("--stages", type=count, metavar="N", help="ranks in one pipeline (default: each number that divides --ranks)")
    add("--zero", type=int, choices=range(4), help="ZeRO stage across replicas (default: 1, or 0 with no replicas)")
    add("--dtype", choices=["bf16", "fp16", "fp32"], default="bf16", help="(default: bf16)")
    add(
        "--link",
        type=size,
        default=12_500_000_000,
        metavar="SIZE",
        help="bytes a second between nodes (default: 12.5GB)",
    )


def run(args: argparse.Namespace) -> int:
    if args.stages and args.ranks % args.stages:
        raise ConfigError(f"--stages {args.stages} does not divide --ranks {args.ranks}.")
    width = 4 if args.dtype == "fp32" else 2
    cost, parameters = _cost_of(args, width)
    depths = (
        [args.stages]
        if args.stages
        else [n for n in range(1, args.ranks + 1) if not args.ranks % n and can_cut(cost, n)]
    )
    answers = {stages: _answer(args, cost, stages, width) for stages in depths}
    print(f"{args.model}: {parameters / 1e9:.2f} billion weights, all trained in {args.dtype} with a fused Adam.")
    print("These are estimates. Under a memory budget, training measures the layers and plans again.")
    print("They are for train_batch and zero_ext.hf.Trainer. This command cannot plan the ring of other scripts.\n")
    fastest = min(plan.seconds for plan, _, _ in answers.values())
    rows = [("stages", "replicas", "schedule", "peak", "fits", "relative step time")]
    for stages, (plan, _, job) in answers.items():
        peak, fits = report.size_text(max(plan.peaks)), "yes" if plan.fits else "no"
        seconds = f"{plan.seconds / fastest:.2f}" if plan.fits else "-"
        rows.append((str(stages), str(job.training.replicas), plan.mode.schedule, peak, fits, seconds))
    print(table(rows, text_columns=0), end="\n\n")

    best = search.best(plan for plan, _, _ in answers.values())
    _, partition, job = answers[best.placement.ranks]
    if not best.fits:
        print(f"It does not fit. {report.refusal(best, job)}")
        return 1
    print(f"It fits, and is fastest with {best.placement.ranks} stages, {report.mode_text(best)}:\n")
    print(report.plan_table(best, job, partition), end="\n\n")
    _print_configs(args, _config(args, best, partition, job), job)
    return 0


def _print_configs(args: argparse.Namespace, config: dict[str, Any], job: Job) -> None:
    """A Trainer deals micro-batches to every rank, and a pipeline pools them, so its accumulation is smaller."""
    rows, stages = args.micro_batch_size, len(job.budgets)
    planned, steps = rows * job.num_micro_batches * job.training.replicas, max(job.num_micro_batches // stages, 1)
    print(f"In a loop of your own, this config gives {planned} sequences a step:\n\n{json.dumps(config)}\n")
    precision = "" if args.dtype == "fp32" else f", {args.dtype}=True"
    print(f"For a Trainer, pass per_device_train_batch_size={rows}, gradient_accumulation_steps={steps}{precision}.")
    if (dealt := rows * steps * args.ranks) != planned:
        print(f"That gives {dealt} sequences a step, since a Trainer's batch is a multiple of {rows * args.ranks}.")
    automatic = dict.fromkeys(("train_micro_batch_size_per_gpu", "gradient_accumulation_steps"), "auto")
    print(f"Its config is:\n\n{json.dumps(config | automatic)}")


def _cost_of(args: argparse.Namespace, width: int) -> tuple[ModelCost, int]:
    from zero_ext import hf

    hf.require("zero-ext plan")
    from zero_ext.hf.budget import architecture_of
    from zero_ext.hf.split.anatomy import Anatomy
    from zero_ext.pipe.budget.estimate import GPU, Batch, Precision, estimate

    model, batch = _empty_model(args.model), Batch(args.tokens * args.micro_batch_size, args.tokens)
    cost = estimate(architecture_of(model, Anatomy(model).layers), batch, Precision(width, width), GPU)
    return cost, sum(parameter.numel() for parameter in model.parameters())


def _empty_model(name: str) -> Any:
    import torch
    import transformers

    try:
        config = transformers.AutoConfig.from_pretrained(name, trust_remote_code=False)
        multimodal = type(config) in transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING
        kind = transformers.AutoModelForImageTextToText if multimodal else transformers.AutoModelForCausalLM
        with torch.device("meta"):
            return kind.from_config(config)
    except (OSError, ValueError, TypeError) as error:
        raise ConfigError(f"cannot build a language model from {name!r}: {str(error).splitlines()[0]}") from None


def _answer(args: argparse.Namespace, cost: ModelCost, stages: int, width: int) -> tuple[Plan, Partition, Job]:
    replicas = args.ranks // stages
    micro_batches = (
        args.batch_size // args.micro_batch_size if args.batch_size else _MICRO_BATCHES_PER_RANK * args.ranks
    )
    zero = int(replicas > 1) if args.zero is None else args.zero
    training = Training(zero, replicas, width, width, args.dtype == "bf16", bucket=_BUCKET)
    job = Job(training, max(micro_batches // replicas, 1), (args.memory,) * stages, Link(args.link, _LATENCY))
    return *Layouts(cost, cost, PipelineSettings(), job).best(), job


def _config(args: argparse.Namespace, plan: Plan, partition: Partition, job: Job) -> dict[str, Any]:
    pipeline = {"stages": plan.placement.ranks, "memory_budget": args.memory, "schedule": plan.mode.schedule}
    return {
        "train_micro_batch_size_per_gpu": args.micro_batch_size,
        "gradient_accumulation_steps": job.num_micro_batches,
        **({} if args.dtype == "fp32" else {args.dtype: {"enabled": True}}),
        "zero_optimization": {"stage": job.training.zero_stage, "reduce_bucket_size": _BUCKET},
        "zero_ext": {"pipeline": {**pipeline, "partition": partition}},
    }
