"""Say whether a Transformers model will fit, and how, from its config alone."""

import argparse

from zero_ext.cli.arguments import count, size
from zero_ext.errors import ConfigError


def configure(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("model", metavar="MODEL", help="a name on the Hub, a folder, or a config.json")
    add("--ranks", type=count, required=True, metavar="N", help="GPUs in the job")
    add("--memory", type=size, required=True, metavar="SIZE", help="tensor bytes that a rank may use, such as 22GiB")
    add("--tokens", type=count, metavar="T", help="tokens in one sequence (default: find the most that fit)")
    add(
        "--lora",
        type=count,
        metavar="RANK",
        help="train LoRA adapters on all linear layers and experts, and nothing else",
    )
    add("--freeze-experts", action="store_true", help="with --lora: give the experts no adapters")
    add("--bits", type=int, choices=[4, 8], help="quantize the frozen linear layers and experts with bitsandbytes")
    add("--host-memory", type=size, metavar="SIZE", help="host memory for each rank (default: as much as it takes)")
    add("--offload-optimizer", action="store_true", help="keep the optimizer's state in host memory")
    add("--reference", action="store_true", help="the loss reads logits and calls a reference model, as DPO's does")
    add("--micro-batch-size", type=count, default=1, metavar="N", help="sequences in a micro-batch (default: 1)")
    add("--batch-size", type=count, metavar="N", help="sequences in a step (default: 4 micro-batches for each rank)")
    add(
        "--stages",
        type=count,
        metavar="N",
        help="ranks in a ring or pipeline (default: each divisor of --ranks)",
    )
    add("--zero", type=int, choices=range(4), help="ZeRO stage across replicas (default: the better one)")
    add("--dtype", choices=["bf16", "fp16", "fp32"], default="bf16", help="(default: bf16)")
    add("--device", choices=["gpu", "cpu"], default="gpu", help="what the ranks compute on (default: gpu)")
    add("--link", type=size, default="12.5GB", metavar="SIZE", help="bytes a second between ranks (default: 12.5GB)")
    add("--host-link", type=size, default="20GB", metavar="SIZE", help="bytes a second from the host (default: 20GB)")
    add("--tflops", type=count, metavar="N", help="TFLOP/s that a rank sustains (default: 400 on a GPU)")


def run(args: argparse.Namespace) -> int:
    from zero_ext import hf

    if args.stages and args.ranks % args.stages:
        raise ConfigError(f"--stages {args.stages} does not divide --ranks {args.ranks}.")
    if args.bits and not args.lora:
        raise ConfigError("quantized weights cannot be trained. Give --lora RANK together with --bits.")
    if args.freeze_experts and not args.lora:
        raise ConfigError("--freeze-experts leaves the experts out of LoRA. Give --lora RANK too.")
    if args.offload_optimizer and (args.zero == 0 or args.device == "cpu"):
        raise ConfigError("--offload-optimizer needs a GPU, and a ZeRO stage of 1 or more.")
    hf.require("zero-ext plan")
    from zero_ext.cli.plan import answer
    from zero_ext.cli.plan.ways import Planner

    return answer.show(Planner(args))
