"""The ways to run a model on the given ranks, and what each would cost."""

import argparse
import bisect
import functools
from typing import Any, NamedTuple

import torch
import transformers
from torch import nn

from zero_ext.budget.estimate import BatchShape, Precision, estimate
from zero_ext.budget.planner import data_parallel
from zero_ext.budget.planner.costs import Choice, Link, nominal_device
from zero_ext.budget.planner.layouts import Layout, Layouts
from zero_ext.budget.planner.partition import ModelCost, can_cut
from zero_ext.budget.planner.search import Job
from zero_ext.budget.planner.state import Training
from zero_ext.config.settings import PipelineSettings
from zero_ext.errors import ConfigError
from zero_ext.hf.budget import architecture_of
from zero_ext.hf.replay.anatomy import Anatomy

POOLED, RING, ZERO_3 = "pipeline", "ring", "stock ZeRO-3"

_MICRO_BATCHES_PER_RANK = 4
_LARGEST_BUCKET = 50_000_000
_LATENCY = 2e-5
# From 64 tokens to two million, in steps of 3 to 6%.
_LENGTHS = sorted({(16 + step) << power for power in range(2, 17) for step in range(17)})


class Way(NamedTuple):
    kind: str
    stages: int


class Answer(NamedTuple):
    way: Way
    tokens: int
    job: Job
    peak: float
    fits: bool
    seconds: float
    sent: float
    choices: list[Choice]
    layout: Layout | None = None


class Planner:
    def __init__(self, args: argparse.Namespace) -> None:
        self._args, self._width = args, 4 if args.dtype == "fp32" else 2
        model = _empty_model(args.model)
        self.weights = sum(weight.numel() for weight in model.parameters())
        layers = Anatomy(model).layers
        if args.lora:
            _add_lora(model, layers, args.lora)
        self.trained = sum(weight.numel() for weight in model.parameters() if weight.requires_grad)
        self.architecture = architecture_of(model, layers)
        self._cost_at = functools.cache(self._estimate)

    def ways(self) -> list[Way]:
        args, layers = self._args, len(self.architecture.layers)
        depths = [args.stages] if args.stages else [n for n in range(1, args.ranks + 1) if not args.ranks % n]
        can_pool = [n for n in depths if args.stages or can_cut(self._cost_at(_LENGTHS[0]), n)]
        rings = [n for n in depths if n <= layers and (n > 1 or n == max(depths))]
        if args.reference and not rings:
            raise ConfigError(f"a ring of {args.stages} ranks needs as many layers, and the model has {layers}.")
        pooled = [] if args.reference else [Way(POOLED, n) for n in can_pool]
        return [*pooled, *(Way(RING, n) for n in rings), Way(ZERO_3, 1)]

    def at(self, way: Way, tokens: int, leanest: bool = False) -> Answer:
        """With ``leanest``, a pipeline is cut for memory alone, which is found sooner."""
        args, cost, job = self._args, self._cost_at(tokens), self._job(way)
        if way.kind != POOLED:
            script = data_parallel.Script(cost, args.reference, args.reference and not args.lora)
            outlook = data_parallel.under_ring if way.kind == RING else data_parallel.under_zero_3
            *figures, choice = outlook(script, job)
            return Answer._make((way, tokens, job, *figures, [choice], None))
        layouts = Layouts(cost, cost, PipelineSettings(), job)
        plan = (layout := layouts.leanest() if leanest else layouts.best()).plan
        choices = [choice for rank in plan.ranks for choice in rank.choices]
        return Answer(way, tokens, job, max(plan.peaks), plan.fits, plan.seconds, plan.sent, choices, layout)

    def longest(self, way: Way) -> Answer:
        """For the longest row that fits or, if none does, for a short one."""
        if not (shortest := self.at(way, _LENGTHS[0], leanest=True)).fits:
            return shortest
        too_long = bisect.bisect_left(_LENGTHS, True, 1, key=lambda tokens: not self.at(way, tokens, True).fits)
        return self.at(way, _LENGTHS[too_long - 1], leanest=True)

    def _estimate(self, tokens: int) -> ModelCost:
        args = self._args
        batch, precision = (
            BatchShape(tokens * args.micro_batch_size, tokens),
            Precision(self._width, self._width, args.bits),
        )
        return estimate(self.architecture, batch, precision, nominal_device(args.device))

    def _job(self, way: Way) -> Job:
        args, replicas = self._args, self._args.ranks // way.stages
        in_step = args.batch_size // args.micro_batch_size if args.batch_size else _MICRO_BATCHES_PER_RANK * args.ranks
        training = Training(
            int(replicas > 1 or args.offload_optimizer or way.kind == RING) if args.zero is None else args.zero,
            replicas,
            self._width,
            self._width,
            args.dtype == "bf16",
            bucket=min(self.architecture.width**2 or _LARGEST_BUCKET, _LARGEST_BUCKET),
            offloads_optimizer=args.offload_optimizer,
            on_host=args.device == "cpu",
        )
        count = max(in_step // (replicas if way.kind == POOLED else args.ranks), 1)
        return Job(training, count, (args.memory,) * way.stages, Link(args.link, _LATENCY))


def _empty_model(name: str) -> Any:
    try:
        config = transformers.AutoConfig.from_pretrained(name, trust_remote_code=False)
        multimodal = type(config) in transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING
        kind = transformers.AutoModelForImageTextToText if multimodal else transformers.AutoModelForCausalLM
        with torch.device("meta"):
            return kind.from_config(config)
    except (OSError, ValueError, TypeError) as error:
        raise ConfigError(f"cannot build a language model from {name!r}: {str(error).splitlines()[0]}") from None


def _add_lora(model: nn.Module, layers: nn.Module, rank: int) -> None:
    """Only the shapes, under PEFT's names. PEFT itself would take longer than all the planning."""
    model.requires_grad_(False)
    for name, module in list(layers.named_modules()):
        if isinstance(module, nn.Linear | transformers.pytorch_utils.Conv1D):
            outputs, inputs = module.weight.shape[:: 1 if isinstance(module, nn.Linear) else -1]
            down, up = nn.Linear(inputs, rank, False, "meta"), nn.Linear(rank, outputs, False, "meta")
            layers.set_submodule(name, nn.ModuleDict({"base_layer": module, "lora_A": down, "lora_B": up}))
